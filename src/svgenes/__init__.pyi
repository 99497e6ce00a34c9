from . import benchmark, datasets, get, io, methods, pl, tl

__version__: str
__all__ = ["benchmark", "datasets", "get", "io", "methods", "pl", "tl"]
