"""The GCS, the node manager and the worker pool, and the shell that every daemon shares."""
