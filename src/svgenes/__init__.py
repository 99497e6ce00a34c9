"""Spatially variable genes for AnnData and SpatialData."""

import lazy_loader

__version__ = "0.2.0"

# Lazy, so that matplotlib, scanpy, squidpy and spatialdata load only when a call needs them.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
