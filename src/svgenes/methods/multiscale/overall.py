"""The multiscale score test for overall spatial variation: the default method."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from svgenes._types import Array, Block, Columns
from svgenes.methods import Genes, Info, Method, Section, register
from svgenes.methods.multiscale._bursts import telling_genes
from svgenes.methods.multiscale._depth import estimate_depth
from svgenes.methods.multiscale._forms import Grids
from svgenes.methods.multiscale._geometry import PreparedTest
from svgenes.methods.multiscale._noise import Depth

_SPOTS_FOR_THREADS = 15_000


@register
@dataclass(frozen=True, kw_only=True)
class Multiscale(Method):
    r"""The multiscale score test: do nearby spots depart alike from what their depth predicts, at any scale?

    A count has mean :math:`\lambda s_i` and variance :math:`\lambda s_i (1 + c s_i)`, and :math:`r_i` is its score
    residual. Grids of doubling spacing cover the tissue, and :math:`K_{ij}` is the overlap of two spots' centred tent
    weights on one grid. That level's statistic is

    .. math:: T = \sum_{i \ne j} K_{ij} r_i r_j.

    Its first three null cumulants give a p-value, and the levels are joined by Cauchy combination.

    Where the genes without a pattern show that molecules are counted in neighbouring spots, the null allows for that.

    ``score`` is :math:`-\log_{10} p`. ``effect`` is the share of a gene's residual variance that nearby spots have in
    common, shrunk towards 0 where the evidence is weak or rests on few spots.

    Parameters
    ----------
    finest_scale
        The spacing of the finest grid, in the coordinates' unit. By default it is that of the spots, and twice that or
        more above 50,000 spots.
    """

    finest_scale: float | None = None

    info: ClassVar[Info] = Info(
        key="multiscale",
        name="Multiscale",
        family="multiscale",
        test="random effect",
        null="Expression is independent of position, given depth and covariates",
        citation="This package",
        effect="Share of residual variance that nearby spots have in common",
        prefers_counts=True,
        covariates=True,
    )

    def __post_init__(self) -> None:
        self.require_number("finest_scale")

    def block_size(self, section: Section) -> int:
        # The cost follows the non-zeros. Small blocks would leave threads waiting for the interpreter.
        n_values = int(section.n_detected.sum())
        n_blocks = 2 * max(-(-n_values // 2**21), -(-section.n_genes // 8192)) if n_values > 2**18 else 1
        return int(np.clip(-(-section.n_genes // n_blocks), 4, max(2**28 // section.n_spots, 4)))

    def survey(self, section: Section, genes: Genes) -> tuple[Grids, Depth, list[Block]]:
        section = _threads_that_pay(section)
        grids = Grids.of(section, self.finest_scale)
        return grids, estimate_depth(section, genes), telling_genes(section, genes)

    def prepare(self, section: Section, survey: tuple[Grids, Depth, list[Block]]) -> PreparedTest:
        section, (grids, depth, telling) = _threads_that_pay(section), survey
        test = PreparedTest.of(section, grids, depth)
        return test.allowing_for_spillover(section, telling) if telling else test

    def score(self, state: PreparedTest, block: Block) -> Columns:
        return state.columns(block)

    def describe(self, state: PreparedTest) -> dict[str, str | float | Array]:
        lengths = {f"length_level{number}": state.lengths[number] for number in range(state.n_shown)}
        return {**lengths, "neighbor_likeness": 0.0 if state.bursts is None else state.bursts.multiple}


def _threads_that_pay(section: Section) -> Section:
    """A small section's geometry is many short steps, and threads would only wait for each other."""
    return section if section.n_spots >= _SPOTS_FOR_THREADS else section.with_depth(n_jobs=1)
