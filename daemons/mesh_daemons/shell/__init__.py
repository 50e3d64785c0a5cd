"""What every daemon shares: the loop around its state machine, its sockets, logs and CLI."""
