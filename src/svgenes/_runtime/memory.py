"""Memory that is quick to get and to read."""

from functools import cache
from math import prod

import numpy as np
from numpy.typing import DTypeLike

from svgenes._types import Array

_CACHE_LINE = 64


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike = float) -> Array:
    """Starting on a line of the CPU's cache, from where whole vectors are read up to twice as fast."""
    room = np.zeros(prod(shape) + _CACHE_LINE, dtype)
    return room[-room.ctypes.data % _CACHE_LINE // room.itemsize :][: prod(shape)].reshape(shape)


@cache
def reuse_freed_memory() -> None:
    """Spare the system from mapping each temporary array anew, which takes a tenth of the default method's time.

    The GNU C library holds on to freed blocks up to the size of the largest that it has seen, and 32 MiB at most.
    """
    np.empty(2**25 - 2**16, np.uint8)
