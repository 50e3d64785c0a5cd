"""The optional web daemon: a page for people, and HTTP routes for tools."""
