"""From an AnnData or a SpatialData to plain arrays."""
