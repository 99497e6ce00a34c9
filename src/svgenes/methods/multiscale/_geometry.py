"""The test for one set of spots: what all genes share, and a block's way through it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from svgenes._runtime.threads import thread_map
from svgenes._space.frame import typical_spacing
from svgenes._types import Block, BoolArray, Columns, FloatArray
from svgenes.methods import Section, UntestableSectionError
from svgenes.methods.multiscale._bursts import SharedBursts
from svgenes.methods.multiscale._controls import ControlPatterns
from svgenes.methods.multiscale._forms import DispersionClass, Grids
from svgenes.methods.multiscale._noise import Depth, Noise, gene_status
from svgenes.methods.multiscale._null import Statistics
from svgenes.methods.multiscale._pyramid_sums import FlatPyramid
from svgenes.methods.multiscale._residuals import POWERS
from svgenes.methods.multiscale._summary import evidence_by_level, summarise, variance_at_no_distance

_SPOTS_FOR_CLASSES_IN_TURN = 2**22


@dataclass(frozen=True, eq=False)
class _Measured:
    """A block of genes, before their levels are joined."""

    statistics: Statistics
    #: Genes x ``POWERS``: the sums of powers of the residuals.
    powers: FloatArray
    squared_mean: FloatArray
    #: The share of the residual variance that is not counting noise.
    excess: FloatArray
    #: Whether there are no residuals.
    is_flat: BoolArray


@dataclass(frozen=True, eq=False)
class PreparedTest:
    """Everything that scoring a gene needs."""

    pyramid: FlatPyramid
    noise: Noise
    classes: list[DispersionClass]
    lengths: FloatArray
    #: How many levels there are, up to the coarsest that some class keeps.
    n_shown: int
    is_counts: bool
    controls: ControlPatterns | None = None
    bursts: SharedBursts | None = None

    @classmethod
    def of(cls, section: Section, grids: Grids, depth: Depth) -> "PreparedTest":
        noise = Noise.of(depth)
        # A class takes several times more memory while it is made than it keeps.
        at_once = 1 if section.n_spots > _SPOTS_FOR_CLASSES_IN_TURN else min(section.n_jobs, noise.n_classes)
        build = partial(DispersionClass.of, replace(section, n_jobs=section.n_jobs // at_once), grids, depth)
        classes = list(thread_map(build, range(noise.n_classes), at_once))
        kept = np.array([forms.null.kept for forms in classes])
        if not kept.any(axis=1).all():
            raise UntestableSectionError("the covariates explain the positions")
        lengths = np.array([level.length for level in grids.pyramid.levels])
        n_shown = np.flatnonzero(kept.any(axis=0))[-1] + 1
        test = cls(grids.flat, noise, classes, lengths, n_shown, section.is_counts)
        if depth.controls is None or not depth.controls.nnz:
            return test
        found = test._measure(depth.controls[:, np.diff(depth.controls.indptr) > 0]).statistics
        return replace(test, controls=ControlPatterns.of(found.z, found.skewness, found.error, depth.controls.shape[1]))

    def allowing_for_spillover(self, section: Section, genes: Sequence[Block]) -> "PreparedTest":
        """With the null that these genes' counts ask for."""
        parts = section.map(self._measure, genes)
        found = Statistics(*map(np.concatenate, zip(*(vars(part.statistics).values() for part in parts))))
        distance = typical_spacing(*section.turned, neighbor=2, patch_size=32)
        excess = np.concatenate([part.excess for part in parts])
        return replace(self, bursts=SharedBursts.of(found, excess, distance / self.lengths))

    def columns(self, block: Block, *, by_level: bool = False) -> Columns:
        """Test a block of genes. ``by_level`` adds each level's estimate of the pattern's variance, and its error."""
        found = self._measure(block)
        statistics = found.statistics if self.bursts is None else self.bursts.taken_from(found.statistics, found.excess)
        variance, error = variance_at_no_distance(statistics)
        unit = found.squared_mean if self.is_counts else 1
        columns = {
            **summarise(statistics, found.powers, self.lengths, self.controls),
            "status": gene_status(block, found.is_flat),
            "spatial_variance": variance / unit,
            "spatial_variance_se": error / unit,
            **evidence_by_level(statistics.z[:, : self.n_shown]),
        }
        for number in range(self.n_shown if by_level else 0):
            z, step = statistics.z[:, number], statistics.error[:, number] / unit
            columns[f"variance_level{number}"] = z * step
            columns[f"variance_level{number}_se"] = step * np.sqrt(1 + statistics.skewness[:, number] * z.clip(0))
        return columns

    @np.errstate(all="ignore")
    def _measure(self, block: Block) -> _Measured:
        n_genes = block.shape[1]
        statistics, powers = Statistics.blank(n_genes, len(self.lengths)), np.zeros((n_genes, len(POWERS)))
        squared_mean, excess, is_flat = np.zeros(n_genes), np.zeros(n_genes), np.zeros(n_genes, bool)
        for number, genes in self.noise.classes(block):
            forms = self.classes[number]
            residuals = forms.model.residuals(block, genes)
            statistics.put(genes, forms.statistics(self.pyramid, residuals))
            powers[genes], is_flat[genes] = residuals.powers, residuals.is_flat
            # The square of an estimate is too large by its variance.
            squared_mean[genes] = residuals.mean**2 - residuals.powers[:, 0] / forms.null.total**2
            excess[genes] = np.clip(1 - residuals.mean * forms.counting_noise / residuals.powers[:, 0], 0, 1)
        return _Measured(statistics, powers, squared_mean, excess, is_flat)
