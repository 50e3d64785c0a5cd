"""Where Ray defines its jobs client, and where some programs import it from."""
