"""The test for one set of spots: what all genes share, and a block's way through it."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from svgenes._types import Block, BoolArray, Columns, FloatArray
from svgenes.methods import Section, UntestableSectionError
from svgenes.methods.multiscale._controls import ControlPatterns
from svgenes.methods.multiscale._forms import DispersionClass, Grids
from svgenes.methods.multiscale._noise import Depth, Noise, gene_status
from svgenes.methods.multiscale._null import Statistics
from svgenes.methods.multiscale._pyramid_sums import FlatPyramid
from svgenes.methods.multiscale._residuals import POWERS
from svgenes.methods.multiscale._summary import evidence_by_level, summarise, variance_at_no_distance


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

    @classmethod
    def of(cls, section: Section, grids: Grids, depth: Depth) -> "PreparedTest":
        noise = Noise.of(depth)
        share = replace(section, n_jobs=max(section.n_jobs // noise.n_classes, 1))
        classes = section.map(partial(DispersionClass.of, share, grids, depth), range(noise.n_classes))
        kept = np.array([forms.null.kept for forms in classes])
        if not kept.any(axis=1).all():
            raise UntestableSectionError("the covariates explain the positions")
        lengths = np.array([level.length for level in grids.pyramid.levels])
        n_shown = np.flatnonzero(kept.any(axis=0))[-1] + 1
        test = cls(grids.flat, noise, classes, lengths, n_shown, section.is_counts)
        if depth.controls is None or not depth.controls.nnz:
            return test
        with np.errstate(all="ignore"):
            found = test._statistics(depth.controls[:, np.diff(depth.controls.indptr) > 0])[0]
        return replace(test, controls=ControlPatterns.of(found.z, found.skewness, found.error, depth.controls.shape[1]))

    def columns(self, block: Block, *, by_level: bool = False) -> Columns:
        """Test a block of genes. ``by_level`` adds each level's estimate of the pattern's variance, and its error."""
        statistics, powers, squared_mean, is_flat = self._statistics(block)
        variance, error = variance_at_no_distance(statistics)
        unit = squared_mean if self.is_counts else 1
        columns = {
            **summarise(statistics, powers, self.lengths, self.controls),
            "status": gene_status(block, is_flat),
            "spatial_variance": variance / unit,
            "spatial_variance_se": error / unit,
            **evidence_by_level(statistics.z[:, : self.n_shown]),
        }
        for number in range(self.n_shown if by_level else 0):
            z, step = statistics.z[:, number], statistics.error[:, number] / unit
            columns[f"variance_level{number}"] = z * step
            columns[f"variance_level{number}_se"] = step * np.sqrt(1 + statistics.skewness[:, number] * z.clip(0))
        return columns

    def _statistics(self, block: Block) -> tuple[Statistics, FloatArray, FloatArray, BoolArray]:
        """Also each gene's sums of powers of the residuals, its squared mean, and whether it has no residuals."""
        n_genes = block.shape[1]
        statistics, powers = Statistics.blank(n_genes, len(self.lengths)), np.zeros((n_genes, len(POWERS)))
        squared_mean, is_flat = np.zeros(n_genes), np.zeros(n_genes, bool)
        for number, genes in self.noise.classes(block):
            forms = self.classes[number]
            residuals = forms.model.residuals(block, genes)
            statistics.put(genes, forms.statistics(self.pyramid, residuals))
            powers[genes], is_flat[genes] = residuals.powers, residuals.is_flat
            # The square of an estimate is too large by its variance.
            squared_mean[genes] = residuals.mean**2 - residuals.powers[:, 0] / forms.null.total**2
        return statistics, powers, squared_mean, is_flat
