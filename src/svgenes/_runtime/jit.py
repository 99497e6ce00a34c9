"""The one way in which this package compiles a function."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numba
import numpy as np

# Sums may be reordered, so that loops fill vector lanes; NaN and infinity keep their meaning.
_VECTOR_MATH = {"reassoc", "contract", "arcp", "nsz"}


def kernel(function: Callable[..., Any] | None = None, *, inline: bool = False, strict: bool = False) -> Any:
    """Compile a serial function that releases the GIL, and cache it on disk.

    Parameters
    ----------
    function
        The function, when used as a bare decorator.
    inline
        Paste the function into the kernels that call it.
    strict
        Keep floating-point operations in the order written.
    """
    if function is None:
        return partial(kernel, inline=inline, strict=strict)
    if numba.config.DISABLE_JIT:
        return np.errstate(all="ignore")(function)  # Compiled code neither warns of overflow nor of NaN.
    compiled = numba.njit(
        function,
        nogil=True,
        error_model="numpy",
        fastmath=False if strict else _VECTOR_MATH,
        forceinline=inline,
        no_cfunc_wrapper=True,
    )
    with suppress(RuntimeError):  # Neither the install nor the user's cache folder is writable.
        compiled.enable_caching()
    return compiled
