"""Checks of arguments, and messages for names that do not exist."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from math import inf, isfinite
from numbers import Integral, Real
from typing import Any


def suggest(name: object, valid: Iterable[object]) -> str:
    """A sentence with the valid names nearest to ``name``, or with the first few if none is near."""
    names = [str(item) for item in valid if item is not None]
    by_lower_case = {item.lower(): item for item in names}
    if near := get_close_matches(str(name).lower(), by_lower_case, n=3):
        return f"Did you mean {' or '.join(repr(by_lower_case[item]) for item in near)}?"
    if not names:
        return "There are none."
    return f"Available: {', '.join(map(repr, names[:40]))}{', ...' if len(names) > 40 else ''}."


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Refuse an argument that is none of ``choices``."""
    if value not in tuple(choices):
        raise ValueError(f"{name}={value!r} is not valid. {suggest(value, choices)}")


def require_number(name: str, value: Any, *, above: float = 0, at_most: float = inf, whole: bool = False) -> None:
    """Refuse an argument that is no number in the range."""
    is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not (is_number and isfinite(value) and above < value <= at_most):
        limits = [f" above {above:g}"] * isfinite(above) + [f" at most {at_most:g}"] * isfinite(at_most)
        raise ValueError(f"{name} must be a {'whole ' * whole}number{' and'.join(limits)}, not {value!r}.")
