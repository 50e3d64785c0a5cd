"""The paths at which Ray keeps its framework-free trainer."""
