"""The node manager. `docs/architecture.md` lists its parts, lowest first, and what each owns."""
