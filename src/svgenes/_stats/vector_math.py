"""The exponential and the logarithm for kernels. The library's keep a loop out of the CPU's vector lanes."""

import numpy as np

from svgenes._runtime.jit import kernel
from svgenes._types import FloatArray

#: The bits of the square root of a half, and the number of bits below the exponent.
_ROOT_HALF, _FRACTION_BITS = 0x3FE6A09E667F3BCD, 52


@kernel(inline=True)
def exp_below_zero(x: float) -> float:
    """To 13 digits down to -100, where it stays."""
    value, x = 1.0, max(x, -100.0)
    for order in range(12, 0, -1):
        value = 1 + value * x * (1 / (256 * order))
    for _ in range(8):
        value *= value
    return value


@kernel
def log_in_place(values: FloatArray, scratch: FloatArray) -> None:
    """To 15 digits, for positive, finite values: each is a power of two times a number near one."""
    bits = values.view(np.int64)
    for entry in range(len(bits)):
        power = (bits[entry] - _ROOT_HALF) >> _FRACTION_BITS
        bits[entry] -= power << _FRACTION_BITS
        scratch[entry] = power
    for entry in range(len(values)):
        ratio, series = (values[entry] - 1) / (values[entry] + 1), 0.0
        for order in range(19, 0, -2):
            series = series * ratio * ratio + 2 / order
        values[entry] = series * ratio + scratch[entry] * np.log(2.0)
