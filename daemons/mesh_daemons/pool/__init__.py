"""The worker pool: forks workers, builds their environments, and carries their output."""
