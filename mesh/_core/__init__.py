"""The thin process: what a driver or worker needs to talk to its node, and nothing that decides."""
