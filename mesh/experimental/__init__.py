"""What Ray keeps under `ray.experimental` and programs commonly use."""

__all__: list[str] = []
