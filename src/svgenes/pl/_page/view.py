"""The tissue as one run saw it, and maps on it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy import sparse

from svgenes._call.reading import read_inputs
from svgenes._engine.all_genes import gene_blocks
from svgenes._read.annotations import Labels
from svgenes._read.layout import Spots
from svgenes._read.study import Inputs
from svgenes._types import Array, BoolArray, FloatArray
from svgenes.pl._maps import read_tissues
from svgenes.pl._page.canvas import Canvas, Scaled
from svgenes.pl._panels import PALETTE
from svgenes.pl._tissue import round_length

_GENES_AT_ONCE = 64
_MOST_LABELS = 48
#: A canvas has room for as many sections as a figure of this many maps: 25.
_AS_MANY_MAPS = 6


@dataclass
class Map:
    """One picture of the tissue."""

    view: "View"
    title: str
    caption: str = ""
    picture: str = ""
    #: The ends of the colour scale, or each label's name and colour.
    ends: tuple[float, float] | None = None
    legend: list[tuple[str, str]] = field(default_factory=list)

    def paint(self, scaled: Scaled) -> "Map":
        """Draw these values."""
        self.picture, self.ends = self.view.canvas.picture(scaled.levels), (scaled.low, scaled.high)
        return self


@dataclass(eq=False)
class View:
    """Maps of genes are asked for first and painted together, so that the matrix is read once."""

    spots: Spots
    _waiting: list[tuple[Map, int, BoolArray | None]] = field(default_factory=list)

    @cached_property
    def canvas(self) -> Canvas:
        """The sections' layout on the page."""
        table = self.spots.table
        return Canvas.of(
            read_tissues(self.spots, None, False, 1, n_maps=_AS_MANY_MAPS),
            table.n_obs,
            on_array="array_row" in table.obs,
        )

    def tissue_picture(self) -> str | None:
        """The tissue images, if there are any."""
        names = [tissue.name for tissue in self.canvas.tissues if tissue.name is not None]
        return self.canvas.tissue_picture(read_tissues(self.spots, names or None, True, 1))

    @cached_property
    def inputs(self) -> Inputs:
        """The values, with the depth by which the tools divide them."""
        return read_inputs(self.spots)

    @property
    def has_counts(self) -> bool:
        """Whether the values grow with depth."""
        return self.inputs.pieces[0].section.is_counts

    @cached_property
    def scale_bar(self) -> tuple[float, str]:
        """A round length, as a percentage of the picture's width and as text."""
        width = self.canvas.pixels.shape[1] * self.canvas.pixel_size
        length, label = round_length(width / 4, self.spots.unit.removeprefix("coordinate "))
        return 100 * length / width, label

    @cached_property
    def section_names(self) -> list[tuple[str, float, float]]:
        """Each section's name and the corner that it stands on, in percent; empty for a single section."""
        canvas = self.canvas
        places = 100 * np.array(canvas.corners) / canvas.pixels.shape[::-1]
        return [(str(tissue.name), x, y) for tissue, (x, y) in zip(canvas.tissues, places) if len(places) > 1]

    def values(self, title: str, values: Array, caption: str = "") -> Map:
        """A map of one number for each row of the table."""
        return Map(self, title, caption).paint(Scaled.of(self.canvas.mean(np.asarray(values, float))))

    def labels(self, title: str, labels: Labels) -> Map:
        """A map of labels. Too many to tell apart by colour get no legend."""
        colours = [*PALETTE, *(colour + "77" for colour in PALETTE), *(colour + "33" for colour in PALETTE)]
        legend = list(zip(labels.names, colours)) if len(labels.names) <= _MOST_LABELS else []
        return Map(self, title, picture=self.canvas.label_picture(labels.codes, colours), legend=legend)

    def gene(self, title: str, position: int, caption: str = "", among: BoolArray | None = None) -> Map:
        """A map of one gene, in all spots or ``among`` some. It is blank until ``paint_genes``."""
        self.inputs  # noqa: B018 - Values that cannot be read must fail here, where the caller can go on without.
        self._waiting.append((Map(self, title, caption), position, among))
        return self._waiting[-1][0]

    def paint_genes(self, others: Sequence[int] = ()) -> dict[int, Scaled]:
        """Paint the maps that were asked for, and return the levels of ``others`` and of those in all spots."""
        wanted = [(position, among) for _, position, among in self._waiting] + [(other, None) for other in others]
        if not wanted:
            return {}
        scaled = [Scaled.of(values, zero_is_grey=self.has_counts) for values in self._expression(wanted)]
        for (waiting, _, _), levels in zip(self._waiting, scaled):
            waiting.paint(levels)
        return {position: levels for (position, among), levels in zip(wanted, scaled) if among is None}

    def _expression(self, wanted: list[tuple[int, BoolArray | None]]) -> FloatArray:
        """Genes x points: ln(1 + count per median depth), pooling a point's spots. Other values keep their scale."""
        point_of, positions = self.canvas.point_of, np.array([position for position, _ in wanted])
        result = np.full((len(wanted), self.canvas.n_points), np.nan, np.float32)
        for modality in (self.inputs, *self.inputs.others):
            own = np.unique(positions[modality.roles.wanted[positions]])
            pieces = [piece for piece in modality.pieces if (point_of[piece.section.rows] >= 0).any()]
            typical = np.median(np.concatenate([piece.section.depth for piece in pieces]))
            for piece in pieces if len(own) else ():
                section = piece.section
                points, pooled_in = np.unique(point_of[section.rows], return_inverse=True)
                pool = sparse.csc_array((np.ones(len(pooled_in)), pooled_in, np.arange(len(pooled_in) + 1)))
                depth = section.depth / (typical if section.is_counts else np.median(section.depth))
                with piece.open() as source:
                    for genes in gene_blocks(own, _GENES_AT_ONCE):
                        block = source.read(genes)
                        means = (pool @ block).toarray().T / (pool @ depth)
                        for number in np.flatnonzero(np.isin(positions, genes)):
                            column, among = np.searchsorted(genes, positions[number]), wanted[number][1]
                            mean = means[column]
                            if among is not None:
                                mean = _mean_among(pool, block[:, [column]].toarray()[:, 0], depth, among[section.rows])
                            result[number, points] = np.log1p(mean) if section.is_counts else mean
        return result


def _mean_among(pool: sparse.csc_array, values: FloatArray, depth: FloatArray, among: BoolArray) -> FloatArray:
    total = pool @ (depth * among)
    return pool @ (values * among) / np.where(total > 0, total, np.nan)
