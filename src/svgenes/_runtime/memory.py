"""Keeping freed memory at hand."""

from functools import cache

import numpy as np


@cache
def reuse_freed_memory() -> None:
    """Spare the system from mapping each temporary array anew, which takes a tenth of the default method's time.

    The GNU C library holds on to freed blocks up to the size of the largest that it has seen, and 32 MiB at most.
    """
    np.empty(2**25 - 2**16, np.uint8)
