"""The mathematics of each tool, on arrays."""
