"""How noisy a spot is: the few classes of dispersion into which genes are sorted."""

from dataclasses import dataclass

import numpy as np

from svgenes._types import Array, Block, BoolArray, FloatArray, IntArray
from svgenes.methods import status_where
from svgenes.methods.multiscale._residuals import dispersions

#: The values of c, in a variance of mean * (1 + c * size), that genes share.
DISPERSIONS = np.array([0.03, 0.3, 1.5, 8.0])
_MIN_DETECTED = 3


@dataclass(frozen=True, eq=False)
class Depth:
    """What is expected of each spot."""

    #: Size factors with mean one.
    size: FloatArray
    #: Likewise, from all genes. Weights follow these: following the noise in ``size`` would bias the residuals.
    totals: FloatArray
    #: The user's covariates and, for values that are not counts, those that stand for depth.
    covariates: FloatArray | None
    #: Spots x control probes.
    controls: Block | None = None
    #: Whether the values have no unit, so that counting noise cannot be told from their size.
    is_unitless: bool = False

    def at(self, spots: IntArray) -> "Depth":
        """Of these spots alone."""
        size, totals = self.size[spots], self.totals[spots]
        covariates = None if self.covariates is None else self.covariates[spots]
        controls = None if self.controls is None else self.controls.tocsr()[spots].tocsc()
        return Depth(size / size.mean(), totals / totals.mean(), covariates, controls, self.is_unitless)


@dataclass(frozen=True, eq=False)
class Noise:
    """The classes of one section. With even depth they do not differ, and there is one."""

    size: FloatArray
    n_classes: int
    sum_of_squares: float
    is_unitless: bool

    @classmethod
    def of(cls, depth: Depth) -> "Noise":
        n_classes = len(DISPERSIONS) if np.ptp(depth.size) > 1e-9 else 1
        return cls(depth.size, n_classes, float(depth.size @ depth.size), depth.is_unitless)

    def classes(self, block: Block) -> list[tuple[int, IntArray]]:
        """Each class that occurs in a block, with its genes."""
        if self.n_classes == 1:
            return [(0, np.arange(block.shape[1]))]
        borders = np.sqrt(DISPERSIONS[1:] * DISPERSIONS[:-1])
        found = _by_growth(block, self.size) if self.is_unitless else dispersions(block, self.size, self.sum_of_squares)
        numbers = np.digitize(found, borders)
        return [(number, np.flatnonzero(numbers == number)) for number in np.unique(numbers)]


def _by_growth(block: Block, size: FloatArray) -> FloatArray:
    """Each gene's c from how its squared residuals grow with the size, which needs no unit."""
    values = block.toarray()
    squares = (values - np.outer(size, values.mean(axis=0))) ** 2
    growth, most = squares.sum(axis=0) / (1 / size @ squares), np.mean(size**2)
    return (growth - 1) / np.maximum(most - growth, 1e-9)


def weights_and_variances(depth: Depth, number: int) -> tuple[FloatArray, FloatArray]:
    """A class's w and v, exact in single precision. Under even depth both are 1."""
    weights = (1 + DISPERSIONS[number]) / (1 + DISPERSIONS[number] * depth.totals)
    return weights.astype(np.float32).astype(float), (weights * depth.size).astype(np.float32).astype(float)


def unshrunk(columns: FloatArray, leverage: FloatArray) -> FloatArray:
    """Scale each spot's row by what fitting the covariates has taken from its r**2."""
    return columns / (1 - np.minimum(leverage, 0.5))[:, None]


def gene_status(block: Block, is_flat: BoolArray) -> Array:
    """Set aside the genes that allow no test."""
    is_rare = np.diff(block.indptr) < _MIN_DETECTED
    return status_where((is_rare, f"detected in fewer than {_MIN_DETECTED} spots"), (is_flat, "no residual variance"))
