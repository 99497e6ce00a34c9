"""The methods as configurable objects, such as ``Moran(n_neighbors=12)``, and what a new method is built from."""

from svgenes._model.section import Genes, Section, UntestableSectionError
from svgenes._types import Block, Columns
from svgenes.methods._base import Info, Method, ShuffledStatistic, status_where
from svgenes.methods._registry import all_methods, register

__all__ = [
    "Block",
    "Columns",
    "Genes",
    "Info",
    "Method",
    "Section",
    "ShuffledStatistic",
    "UntestableSectionError",
    "all_methods",
    "register",
    "status_where",
]


def __getattr__(name: str) -> type[Method]:
    if name[0].isupper():
        for method in all_methods():
            if method.__name__ == name:
                return method
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *(method.__name__ for method in all_methods())]
