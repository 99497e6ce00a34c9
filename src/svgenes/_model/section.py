"""What a method is given: one section's spots, and its genes block by block."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Protocol, TypeVar

import numpy as np

from svgenes._runtime.threads import thread_map
from svgenes._space.frame import principal_frame
from svgenes._space.order import spatial_order
from svgenes._stats.blocks import with_values
from svgenes._types import Array, Block, BoolArray, FloatArray, Graph, IntArray

Item = TypeVar("Item")
Result = TypeVar("Result")

DepthSource = Literal["reference", "adjusted", "auto", "total", "column", "none"]

#: With fewer genes, a spot's total is those genes and not its depth, and an empty spot is part of their pattern.
LEAST_GENES_FOR_DEPTH = 10


class UntestableSectionError(ValueError):
    """This section's layout or labels allow no test. Among several sections it is skipped, with this reason."""


@dataclass(frozen=True, eq=False)
class Histology:
    """The tissue image under a section."""

    #: Rows x columns x (red, green, blue), from 0 to 1.
    pixels: FloatArray
    #: Each spot's (row, column) in ``pixels``; it may lie outside.
    positions: FloatArray


@dataclass(frozen=True, kw_only=True, eq=False)
class Section:
    """The spots of one section, ordered along a space-filling curve. Every array is in that order.

    Masked and unlabelled spots are already left out, and so are spots without depth unless ``size_factors=None``.
    """

    #: Spots x 2 or 3 axes, in the user's unit, starting at 0. Positions may repeat or lie on a line.
    coords: FloatArray
    #: Whether the values are amounts: non-negative, with a mean in proportion to depth. They are whole numbers only if
    #: the method ``needs_counts``.
    is_counts: bool
    #: What the values are: "counts" (also fractional ones), "intensities", "corrected" counts,
    #: "detections", "log", "residuals" or, for features that the user computed, "scores".
    kind: str = "counts"
    #: What to divide values by: positive, and on the scale of the spots' totals.
    depth: FloatArray
    #: "reference" is the depth that spatial genes cannot distort. Under "auto" ``depth`` holds the totals, or ones if
    #: the values are not counts, and a method may use its own normalisation. "adjusted" is the reference depth in a
    #: published method's second run, which makes its calls. The others are the user's choice.
    depth_source: DepthSource = "auto"
    #: Under "reference": the counts of the reference genes, which are noisier than ``depth`` but free of any bias from
    #: smoothing, and the spots' totals. Both are on the scale of ``depth``.
    reference: FloatArray | None = None
    totals: FloatArray | None = None
    #: Under "reference": spots x control probes, treated as the genes are.
    controls: Block | None = None
    #: The number of genes with a non-zero value in each spot.
    n_detected: IntArray
    #: The number of genes in the table, tested or not.
    n_genes: int
    #: Each spot's row in the user's table.
    rows: IntArray
    #: Centred, orthogonal columns of unit variance that span the covariates, without an intercept.
    covariates: FloatArray | None = None
    #: The user's graph, if the method should use it in place of its published one.
    graph: Graph | None = None
    #: Spots x (array_row, array_col), where the table has them.
    array_positions: IntArray | None = None
    #: The cell types or domains that occur in this section, in the order of the user's categories.
    groups: tuple[str, ...] = ()
    #: Spots x groups, rows summing to one (labels give zeros and ones). Set for cell-type methods.
    proportions: FloatArray | None = None
    #: Each cell's index into ``groups``, or -1 without a label. Set in place of ``proportions`` if the types are labels
    #: and the method ``reads_labels``.
    cell_types: IntArray | None = None
    #: Each spot's index into ``groups``. Set for domain methods.
    domains: IntArray | None = None
    #: For each of the method's options that ends in ``_key`` and is set, what it names, as spots x columns.
    inputs: Mapping[str, Array] = field(default_factory=dict)
    #: Set if the method's ``needs_histology`` is true.
    histology: Histology | None = None
    #: Seeds all randomness. Draw in ``survey`` or ``prepare``, so that a gene's result does not depend on its block.
    seed: int = 0
    n_jobs: int = 1
    #: A published method whose own preprocessing would mislead runs twice: for its "statistic", and for its "calls".
    purpose: Literal["all", "statistic", "calls"] = "all"
    #: Shared by all runs with these options on these positions; see :meth:`once`.
    memo: dict[str, Any] | None = None

    @property
    def n_spots(self) -> int:
        """The number of spots."""
        return len(self.coords)

    @cached_property
    def turned(self) -> tuple[FloatArray, IntArray]:
        """Coordinates, and an order in which every run of spots is compact, that turn with the tissue."""
        frame = principal_frame(self.coords)
        return frame, spatial_order(frame)

    def with_depth(self, **fields: Any) -> "Section":
        """Like ``dataclasses.replace``, but without working out :attr:`turned` again."""
        section = replace(self, **fields)
        if "turned" in vars(self):
            vars(section)["turned"] = self.turned
        return section

    def shuffled(self, order: IntArray) -> "Section":
        """With all that comes from the counts moved: spot ``i`` gets that of spot ``order[i]``."""
        moving = {name: getattr(self, name) for name in ("depth", "reference", "totals", "controls", "n_detected")}
        return self.with_depth(**{name: values[order] for name, values in moving.items() if values is not None})

    @cached_property
    def _median_depth(self) -> float:
        return float(np.median(self.depth))

    def normalised(self, block: Block, *, total: float | None = None, log: bool = True) -> Block:
        """Scale counts to ``total`` per spot (default: the median depth) and take ln(1 + x).

        Other values keep their scale, and are divided by the relative depth if one was found for them.
        """
        if not self.is_counts:
            return with_values(block, block.data * (self._median_depth / self.depth[block.indices]))
        scaled = block.data * (total or self._median_depth) / self.depth[block.indices]
        if log and self.depth_source == "adjusted":
            # The mean of a logarithm follows depth. This line has the logarithm's scale, and a mean that does not.
            step = (total or self._median_depth) / self._median_depth
            return with_values(block, scaled * (np.log1p(step) / step))
        return with_values(block, np.log1p(scaled, out=scaled) if log else scaled)

    def raw(self, block: Block) -> Block:
        """For a method that reads raw counts: the block as it is, or divided by depth if its totals will not do."""
        return block if self.depth_source == "auto" else self.normalised(block, log=False)

    def once(self, name: str, make: Callable[[], Result]) -> Result:
        """Return ``make()``, which must not depend on the values or the depth, so that a second run can reuse it."""
        if self.memo is None:
            return make()
        if name not in self.memo:
            self.memo[name] = make()
        return self.memo[name]

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Spread independent pieces of ``survey`` or ``prepare`` over the run's threads. Not for ``score``."""
        return list(thread_map(function, items, self.n_jobs))


class Genes(Protocol):
    """A section's whole matrix, whatever ``mask_var`` says, less control probes and genes that are all zero."""

    @property
    def n_nonzero(self) -> IntArray:
        """Per gene, the number of spots with a non-zero value."""

    def map(self, function: Callable[[Block], Result], where: BoolArray | None = None) -> Iterator[Result]:
        """Apply ``function`` in parallel to consecutive blocks of the genes ``where`` is true; yield in order."""

    def totals(self, where: BoolArray) -> FloatArray:
        """Each spot's sum over the genes ``where`` is true."""
