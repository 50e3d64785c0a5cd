"""What mesh's processes say to each other: messages, their encoding, links, keys and ids.

Nothing here is for users. It is all that the daemons import from the SDK's package.
"""
