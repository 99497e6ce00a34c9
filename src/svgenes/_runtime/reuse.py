"""Doing once what each read of a call would do again, as when a consensus runs several methods."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import Context, ContextVar
from typing import Any, TypeVar

import numpy as np

Result = TypeVar("Result")

_latest: ContextVar[dict[str, tuple[Sequence[object], Any]]] = ContextVar("latest")


@contextmanager
def reusing(context: Context) -> Iterator[None]:
    """Let code that runs in ``context`` keep results with :func:`reused`, until exit."""
    context.run(_latest.set, {})
    latest = context[_latest]
    try:
        yield
    finally:
        latest.clear()


def reused(name: str, given: Sequence[object], make: Callable[[], Result]) -> Result:
    """Return ``make()``, or what it last gave under this name if it was ``given`` the same objects or equal arrays."""
    latest = _latest.get({})
    before, result = latest.pop(name, ((), None))
    if len(before) != len(given) or not all(map(_is_same, before, given)):
        del before, result  # Its memory is free for the new one.
        result = make()
    latest[name] = given, result
    return result


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (isinstance(first, np.ndarray | str) and np.array_equal(first, second))
