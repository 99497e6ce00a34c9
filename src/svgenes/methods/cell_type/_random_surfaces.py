"""What Celina and STANCE share: each cell type's expression is a constant plus a Gaussian process."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from svgenes._checks import require_number
from svgenes._runtime.threads import stop_if_interrupted
from svgenes._stats.centred import Centred
from svgenes._stats.design import orthonormal_basis
from svgenes._stats.multiple import simes
from svgenes._stats.tails import log_chi2_tail
from svgenes._types import Array, Block, BoolArray, Columns, FloatArray, IntArray
from svgenes.methods import Method, Section, UntestableSectionError, status_where
from svgenes.methods._base import OK
from svgenes.methods.cell_type._enough import FEW_COUNTS, MIN_COUNTS, scored_if
from svgenes.methods.cell_type._type_kernels import Kernels, TypeKernel

_FEWEST_SPOTS = 10


def log_matched_tail(statistic: FloatArray, trace: FloatArray | float, square_trace: FloatArray | float) -> FloatArray:
    """Satterthwaite's tail of a Gaussian quadratic form: the scaled chi-square with its mean and variance."""
    return log_chi2_tail(statistic * trace / square_trace, trace**2 / square_trace)


@dataclass(frozen=True, eq=False)
class Mixture:
    """Cell types that share spots: all of them for proportions, each alone for labels."""

    spots: IntArray
    #: The types that are tested, and their weights as types x spots.
    types: IntArray
    weights: FloatArray
    #: Spots x orthonormal columns that span all types' weights.
    constants: FloatArray
    unweighted: Kernels
    #: By tested type, then by kernel.
    kernels: list[list[TypeKernel]]

    @property
    def df(self) -> int:
        """The residuals' degrees of freedom."""
        return len(self.spots) - self.constants.shape[1]

    def residuals(self, values: FloatArray) -> FloatArray:
        """Genes x own spots, from genes x all spots: what the types' constants leave."""
        own = values.take(self.spots, axis=1)
        own -= (own @ self.constants) @ self.constants.T
        return own

    def projections(self, type_: int, residuals: FloatArray) -> list[FloatArray]:
        """By kernel, genes x modes: their squares sum to the score statistic of the type's process."""
        return self.unweighted.projections(residuals, self.weights[type_])

    def shuffling_tests(self, residuals: FloatArray, trends: FloatArray) -> list[tuple[FloatArray, FloatArray]]:
        """By type, genes x kernels: the log p-values, and the process's standard deviation over the type's cells."""
        residuals = residuals - (residuals @ trends) @ trends.T
        test = partial(self._shuffling_test, residuals, residuals * residuals, Centred.of_rows(residuals))
        return [test(type_) for type_ in range(len(self.types))]

    def _shuffling_test(
        self, residuals: FloatArray, squares: FloatArray, genes: Centred, type_: int
    ) -> tuple[FloatArray, FloatArray]:
        stop_if_interrupted()
        weight = self.weights[type_]
        squares, projections = self.unweighted.noise(squares, weight), self.projections(type_, residuals)
        presence = weight @ weight
        log_p, deviation = [], []
        for kernel, projection in zip(self.kernels[type_], projections):
            test, values = kernel.test, kernel.test.eigenvalues
            statistic = np.vecdot(projection, projection) - squares @ test.own * ((len(self.spots) - 1) / self.df)
            # Shuffling takes the noise to be even, but a type's marker is noisier where the type is.
            noisier = np.maximum(squares @ kernel.emphasis * len(self.spots) / genes.squares, 1)
            log_p.append(test.log_tail(statistic / noisier, genes))
            variance = np.maximum(statistic, 0) / (values @ values)
            deviation.append(np.sqrt(variance * values.sum() / presence))
        return np.transpose(log_p), np.transpose(deviation)


@dataclass(frozen=True, eq=False)
class Model:
    """A section's mixtures."""

    section: Section
    mixtures: list[Mixture]
    #: Per cell type, ``"ok"`` or why it is not tested.
    status: Array

    @cached_property
    def depth_trends(self) -> list[FloatArray]:
        """By mixture, orthonormal columns for each type's curve over log depth. A logarithm leaves such a trend."""
        trends = []
        for mixture in self.mixtures:
            depth = np.log(self.section.depth[mixture.spots])[:, None]
            depth = (depth - depth.mean()) * (np.ptp(depth) > 1e-9)
            terms = np.c_[mixture.weights.T * depth, mixture.weights.T * depth**2]
            trends.append(orthonormal_basis(terms - mixture.constants @ (mixture.constants.T @ terms)))
        return trends


@dataclass(frozen=True, kw_only=True)
class RandomSurfaces(Method):
    """A variance-component test for each cell type. A subclass gives the kernels, the values and the test."""

    min_weight: float = 30

    def __post_init__(self) -> None:
        if self.min_weight != 0:
            require_number("min_weight", self.min_weight)

    def block_size(self, section: Section) -> int:
        return int(np.clip(2**21 // section.n_spots, 2, 256))

    @abstractmethod
    def test(self, state: Any, block: Block) -> tuple[list[Columns], Columns]:
        """Return for each mixture its columns, genes x tested types, and any columns of the table by gene.

        The former include ``score``, ``log_pval`` and ``effect``.
        """

    def model(self, section: Section, kernels: Kernels) -> Model:
        """Weight each kernel by each cell type."""
        weights = section.proportions
        assert weights is not None
        common = (weights.sum(axis=0) >= self.min_weight) & (np.count_nonzero(weights, axis=0) >= _FEWEST_SPOTS)
        if not common.any():
            raise UntestableSectionError(f"no cell type has a total weight of min_weight={self.min_weight:g}")
        if (np.count_nonzero(weights, axis=1) == 1).all():
            parts = [(np.flatnonzero(weights[:, type_]), np.array([type_])) for type_ in np.flatnonzero(common)]
        elif section.n_spots > 2 * len(common):
            parts = [(np.arange(section.n_spots), np.flatnonzero(common))]
        else:
            raise UntestableSectionError("too many cell types for the number of spots")

        def mixture(part: tuple[IntArray, IntArray]) -> Mixture:
            spots, types = part
            constants, own = orthonormal_basis(weights[spots]), kernels.at(spots)
            shares = np.ascontiguousarray(weights[np.ix_(spots, types)].T)
            weighted = partial(own.weighted, constants=constants)
            found = section.map(weighted, shares) if len(parts) == 1 else list(map(weighted, shares))
            varies = np.array([each is not None for each in found])
            return Mixture(spots, types[varies], shares[varies], constants, own, [each for each in found if each])

        mixtures = [each for each in section.map(mixture, parts) if len(each.types)]
        if not mixtures:
            raise UntestableSectionError("no cell type varies in position")
        varies = np.isin(np.arange(len(common)), np.concatenate([each.types for each in mixtures]))
        return Model(section, mixtures, status_where((~common, "too rare"), (~varies, "constant position")))

    def score(self, state: Any, block: Block) -> Columns:
        few = block.T @ state.model.section.proportions < MIN_COUNTS
        enough = (~few & (state.model.status == OK)).any(axis=1)
        return scored_if(enough, partial(self._tables, state, few[enough]), block)

    def _tables(self, state: Any, few: BoolArray, block: Block) -> Columns:
        model: Model = state.model
        tests, by_gene = self.test(state, block)
        by_type: Columns = {}
        for mixture, test in zip(model.mixtures, tests):
            for name, values in test.items():
                blank = np.full((block.shape[1], len(model.status)), np.nan)
                by_type.setdefault(name, blank)[:, mixture.types] = values
        skipped = model.status != OK
        failed = ~np.isfinite(by_type["score"] + by_type["log_pval"])
        tested = ~(skipped | few | failed)
        by_type = {name: np.where(tested, values, np.nan) for name, values in by_type.items()}
        best = np.arange(len(tested)), np.where(tested, by_type["score"], -np.inf).argmax(axis=1)
        return {
            **{name: values[best] for name, values in by_type.items()},
            "log_pval": simes(by_type["log_pval"]),
            "status": np.full(len(tested), OK),
            **by_gene,
            **{f"group_{name}": values for name, values in by_type.items()},
            "group_status": np.where(skipped, model.status, status_where((few, FEW_COUNTS), (failed, "fit failed"))),
        }
