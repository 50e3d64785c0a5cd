"""The paths at which Ray keeps its framework-free trainer."""

__all__: list[str] = []
