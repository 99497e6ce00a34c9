"""Blurring and dilating an image that is stored flat, column by column, from within other kernels."""

import numpy as np

from svgenes._runtime.jit import kernel
from svgenes._types import BoolArray, FloatArray, IntArray

#: A Gaussian with a standard deviation of one pixel.
_TAPS = np.exp(-(np.arange(-2, 3) ** 2) / 2) / np.exp(-(np.arange(-2, 3) ** 2) / 2).sum()


@kernel
def blurred(values: FloatArray, pixels: IntArray, n_rows: int, n_columns: int) -> FloatArray:
    """The values after a Gaussian blur of their image, with reflecting borders."""
    image, across, column = np.zeros(n_rows * n_columns), np.zeros(n_rows * n_columns), np.empty(n_rows + 4)
    for site in range(len(pixels)):
        image[pixels[site]] = values[site]
    for number in range(n_columns):
        target = across[number * n_rows : (number + 1) * n_rows]
        for row in range(n_rows + 4):
            column[row] = 0
        for tap in range(5):
            source = image[_reflected(number + tap - 2, n_columns) * n_rows :]
            for row in range(n_rows):
                column[row + 2] += _TAPS[tap] * source[row]
        for row in (-2, -1, n_rows, n_rows + 1):
            column[row + 2] = column[_reflected(row, n_rows) + 2]
        for tap in range(5):
            source = column[tap:]
            for row in range(n_rows):
                target[row] += _TAPS[tap] * source[row]
    smooth = np.empty(len(pixels))
    for site in range(len(pixels)):
        smooth[site] = across[pixels[site]]
    return smooth


@kernel
def _reflected(index: int, length: int) -> int:
    index %= 2 * length
    return min(index, 2 * length - 1 - index)


@kernel
def outside_of_dilated(mask: BoolArray, n_rows: int) -> BoolArray:
    """The pixels whose 5 x 5 square holds no marked one."""
    outside, column = np.empty(len(mask), np.bool_), np.zeros(n_rows + 4, np.bool_)
    for start in range(0, len(mask), n_rows):
        for row in range(n_rows):
            column[row + 2] = False
        for other in range(max(start - 2 * n_rows, 0), min(start + 3 * n_rows, len(mask)), n_rows):
            source = mask[other:]
            for row in range(n_rows):
                column[row + 2] |= source[row]
        target = outside[start:]
        for row in range(n_rows):
            target[row] = not (column[row] | column[row + 1] | column[row + 2] | column[row + 3] | column[row + 4])
    return outside
