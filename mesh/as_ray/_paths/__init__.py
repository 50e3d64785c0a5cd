"""Ray's paths that mesh has no use for itself, laid out as they are under `ray`.

Most are undocumented, but libraries with a Ray back end import them.
"""
