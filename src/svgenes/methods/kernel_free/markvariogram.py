"""Seurat's mark variogram."""

from dataclasses import dataclass
from typing import ClassVar

from svgenes._space.neighbors import spot_spacing
from svgenes._stats.blocks import capped_above
from svgenes._stats.centred import Centred
from svgenes._stats.quadratic import GraphForm, Null
from svgenes._types import Array, Block, Columns
from svgenes.methods import Info, Method, Section, ShuffledStatistic, register
from svgenes.methods._sharing import shared_by_both_runs
from svgenes.methods._status import varying
from svgenes.methods.kernel_free._point_pattern import point_pattern

_MOST_PAIRS = 20_000_000
_LARGEST_Z = 10


@dataclass(frozen=True)
class _Ring:
    section: Section
    radius: float
    form: GraphForm
    null: Null


@register
@dataclass(frozen=True, kw_only=True)
class MarkVariogram(Method):
    r"""The mark variogram: do spots at a set distance differ less than spots at random?

    With :math:`m` the log-normalised values, capped at ten standard deviations, and :math:`v` their variance,

    .. math:: \gamma(r) = \frac{\sum w_{ij} (m_i - m_j)^2 / 2}{v \sum w_{ij}},

    where :math:`w_{ij}` is a Gaussian kernel of :math:`d_{ij} - r` times the translation edge correction. This is
    Geary's C on a ring-shaped graph, whose moments under shuffling give the p-value.

    ``score`` and ``effect`` are :math:`1 - \gamma(r)`.

    Parameters
    ----------
    radius
        :math:`r`, in the unit of the coordinates; Seurat's is 5. By default the median distance to a spot's fourth
        nearest neighbour. It is reduced to a quarter of the tissue's shorter side, or to the radius that holds 1,000
        spots, if it exceeds either.
    """

    radius: float | None = None

    info: ClassVar[Info] = Info(
        key="markvariogram",
        name="markvariogram",
        aliases=("mark variogram",),
        family="kernel-free",
        test="dependence",
        null="Normalised values are independent of position",
        citation="Seurat, after Edsgärd, Johnsson and Sandberg (2018), Nature Methods",
        effect="Share of the variance that spots at the radius have in common",
        three_d=False,
        rotation_invariant=False,
        depth_lingers=True,
    )

    def __post_init__(self) -> None:
        self.require_number("radius")

    @shared_by_both_runs
    def prepare(self, section: Section, survey: None) -> _Ring:
        pattern = point_pattern(section)
        radius = min((self.radius or spot_spacing(section.coords, 4)) * pattern.unit, pattern.reach)
        pairs, weights = pattern.ring(radius, _MOST_PAIRS)
        form = GraphForm.of(pattern.graph(pairs, weights * pattern.translation_weights(pairs)))
        return _Ring(section, radius / pattern.unit, form, form.null(differences=True))

    def score(self, state: _Ring, block: Block) -> Columns:
        marks = _marks(state.section, block)
        genes, differences = Centred.of(marks), state.form.sums(marks).differences
        variogram = differences / state.form.total / (genes.squares / genes.n_spots)
        return {
            "score": 1 - variogram,
            "log_pval": state.null.log_tail(-differences, genes),
            "effect": 1 - variogram,
            "status": varying(genes),
            "variogram": variogram,
        }

    def shuffled(self, state: _Ring, block: Block) -> ShuffledStatistic:
        marks = _marks(state.section, block)
        return lambda genes, orders: -state.form.sums(marks[:, genes], orders).differences

    def describe(self, state: _Ring) -> dict[str, str | float | Array]:
        return {"radius": state.radius}


def _marks(section: Section, block: Block) -> Block:
    block = section.normalised(block, total=1e4)
    genes = Centred.of(block)
    return capped_above(block, genes.mean + _LARGEST_Z * genes.sd)
