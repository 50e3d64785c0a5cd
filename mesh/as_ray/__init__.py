"""Importing this makes `import ray` give mesh, in this process and in those that it starts.

It is the one import in mesh that hooks anything, and it must come before anything imports Ray.
`mesh as-ray PROGRAM` does the same from outside.
"""

from mesh.as_ray import _redirect

__all__: list[str] = []

_redirect.install()
