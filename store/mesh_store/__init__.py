"""The object store daemon: one shared-memory arena beside each node manager."""
