"""Smooth kernels as low-rank factors, and what becomes of them when a cell type's share weights each spot."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist

from svgenes._runtime.threads import stop_if_interrupted
from svgenes._space.splines import patches
from svgenes._stats import permutation_moments as moments
from svgenes._stats.by_label import weighted_label_sums
from svgenes._stats.kernel_tests import ScoreTest
from svgenes._stats.quadratic import Null
from svgenes._stats.spectrum import Spectrum
from svgenes._types import FloatArray, IntArray

#: With more spots, the kernels are evaluated at the centres of about this many patches.
MOST_PATCHES = 5000
_SAMPLED_PATCHES = 128


def kernel_factors(
    points: FloatArray, kernels: Sequence[Callable[[FloatArray], FloatArray]], n_landmarks: int, tolerance: float
) -> list[FloatArray]:
    """For each function of distance, points x modes ``F`` with ``F F'`` near its kernel matrix (Nyström's method).

    Modes are dropped whose eigenvalue is below ``tolerance`` times the third largest; the first is nearly constant.
    """
    landmarks = patches(points, n_landmarks)[1]
    among, to_points = cdist(landmarks, landmarks), cdist(points, landmarks)
    factors = []
    for kernel in kernels:
        values, vectors = np.linalg.eigh(kernel(among))
        kept = values > max(tolerance * values[-3], 1e-10 * values[-1])
        factors.append(kernel(to_points) @ (vectors[:, kept] / np.sqrt(values[kept])))
    return factors


@dataclass(frozen=True, eq=False)
class Kernels:
    """Some kernels on a set of spots. The spots of a patch have the same row in each factor."""

    patch: IntArray
    #: By kernel, patches x modes.
    factors: list[FloatArray]

    @property
    def is_pooled(self) -> bool:
        """Whether spots share patches."""
        return len(self.patch) > MOST_PATCHES

    def at(self, spots: IntArray) -> "Kernels":
        """On these spots alone. If they are few, each is a patch."""
        if len(spots) > MOST_PATCHES:
            return Kernels(self.patch[spots], self.factors)
        return Kernels(np.arange(len(spots)), [factor[self.patch[spots]] for factor in self.factors])

    def sums(self, values: FloatArray, weight: FloatArray) -> FloatArray:
        """Rows x patches: the sums of rows x spots of ``values``, times each spot's weight."""
        return weighted_label_sums(self.patch, len(self.factors[0]), values, weight)

    def projections(self, values: FloatArray, weight: FloatArray) -> list[FloatArray]:
        """By kernel, genes x modes: their squares sum to the quadratic form of the weighted kernel."""
        sums = self.sums(values, weight)
        return [sums @ factor for factor in self.factors]

    def weighted(self, weight: FloatArray, constants: FloatArray) -> "list[TypeKernel] | None":
        """Each kernel for one type; None if the orthonormal ``constants`` leave nothing of one."""
        if self.is_pooled:
            powers = {n: np.bincount(self.patch, weight**n, len(self.factors[0])) for n in (2, 3, 4, 6, 8)}
            along = self.sums(constants.T, weight)
            found = [TypeKernel.by_patch(factor, powers, along, len(weight)) for factor in self.factors]
        else:
            found = [TypeKernel.by_spot(factor, weight, constants) for factor in self.factors]
        return [kernel for kernel in found if kernel] if all(found) else None

    def noise(self, squares: FloatArray, weight: FloatArray) -> FloatArray:
        """Genes x patches: squared residuals in the form that a type's ``test.own`` and ``emphasis`` weight."""
        return self.sums(squares, weight * weight) if self.is_pooled else squares


@dataclass(frozen=True, eq=False)
class TypeKernel:
    """One kernel, weighted by one cell type's share of each spot, less what the types' constants explain."""

    test: ScoreTest
    #: The factor's modes x this kernel's, in ascending order of eigenvalue.
    turn: FloatArray
    #: How much each patch's noise adds to the statistic's variance; over the spots it sums to one.
    emphasis: FloatArray

    @classmethod
    def by_spot(cls, factor: FloatArray, weight: FloatArray, constants: FloatArray) -> "TypeKernel | None":
        """With the exact moments under shuffling."""
        weighted = factor * weight[:, None]
        whole = np.vdot(weighted, weighted)
        weighted -= constants @ (constants.T @ weighted)
        values, turn = _modes(weighted.T @ weighted, whole)
        if not len(values):
            return None
        spectrum = Spectrum.of([(values, weighted @ (turn / np.sqrt(values)))])
        return cls(ScoreTest.of(spectrum), turn, spectrum.diagonal(2) / (values @ values))

    @classmethod
    def by_patch(
        cls, factor: FloatArray, powers: dict[int, FloatArray], along: FloatArray, n_spots: int
    ) -> "TypeKernel | None":
        """From each patch's sums of powers of the weight, and constants x patches of its products with them.

        The eigenvalues are exact. For the rest, a spot's row is its weight times a row that its patch shares.
        """
        explained, gram = along @ factor, (factor.T * powers[2]) @ factor
        values, turn = _modes(gram - explained.T @ explained, np.trace(gram))
        if not len(values):
            return None
        rows = (factor - (along / powers[2].clip(1e-100)).T @ explained) @ turn
        rows *= np.sqrt(values.sum() / (powers[2] @ np.vecdot(rows, rows)))
        own, onward = np.vecdot(rows, rows), rows**2 @ values

        # Patches are drawn by their share of the cubed weights, so that a type with a small home is not missed.
        shares = np.cumsum(powers[3]) / powers[3].sum()
        drawn = np.searchsorted(shares, (np.arange(_SAMPLED_PATCHES) + 0.5) / _SAMPLED_PATCHES)
        entries = rows[drawn] @ rows.T
        cubed = entries * entries * entries
        cubes, fourths = (
            np.mean((powers[n][drawn] * (raised @ powers[n]) - (powers[2 * n] * own**n)[drawn]) / powers[3][drawn])
            * powers[3].sum()
            for n, raised in ((3, cubed), (4, cubed * entries))
        )
        squares = values @ values - powers[4] @ own**2
        triangles = (values**3).sum() - 3 * powers[4] @ (own * onward) + 2 * powers[6] @ own**3
        sums = {moments.SQUARES: squares, moments.CUBES: cubes, moments.TRIANGLES: triangles}
        edge_powers = np.array([squares, max(cubes, 0), fourths]) / 2
        null = Null(0.0, moments.moment(2, n_spots, sums), moments.moment(3, n_spots, sums), edge_powers, 0.0)
        return cls(ScoreTest(values, own, null, 0.0), turn, onward / (powers[2] @ onward))


def _modes(gram: FloatArray, whole: float) -> tuple[FloatArray, FloatArray]:
    """The eigenvalues that are more than rounding errors of the ``whole`` trace, and their vectors."""
    stop_if_interrupted()
    values, turn = np.linalg.eigh(gram)
    return values[values > 1e-10 * whole], turn[:, values > 1e-10 * whole]
