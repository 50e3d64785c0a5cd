"""What `ray.util` has beyond `mesh.util`."""
