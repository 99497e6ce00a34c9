"""The PROST index."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from svgenes._runtime.jit import kernel
from svgenes._space.lattice import Lattice, find_lattice
from svgenes._space.regions import EARLIER_PIXELS, label_regions
from svgenes._stats.blocks import dense_genes
from svgenes._types import Array, Block, Columns, FloatArray, IntArray
from svgenes.methods import Info, Method, Section, ShuffledStatistic, register
from svgenes.methods._sharing import shared_by_both_runs
from svgenes.methods.kernel_free._pixels import blurred, outside_of_dilated
from svgenes.methods.kernel_free._sites import describe_lattice, on_sites, shuffled_on_sites


@dataclass(frozen=True, eq=False)
class _Canvas:
    section: Section
    lattice: Lattice
    #: Each site's pixel, counting column by column, and each pixel's earlier neighbours.
    pixels: IntArray
    earlier: IntArray
    #: Per site, what to multiply the smoothed image by; and the empty pixels that count as zeros.
    gains: FloatArray
    n_zeros: int


@register
@dataclass(frozen=True, kw_only=True)
class Prost(Method):
    r"""PROST index: does a gene's image split into regions that are distinct and even?

    The image is smoothed, thresholded, closed and cut into regions. Over those and the background, with sizes
    :math:`n_k`, means :math:`m_k` and standard deviations :math:`s_k`,

    .. math:: \text{SEP} = 1 - \frac{\sum (n_k - 1) s_k^2}{(N - 1) s^2}, \quad
        \text{SIG} = \frac{\bar m - b}{\sum s_k / m_k},

    where :math:`b` is the mean positive value of the background. ``score`` is the product of the two, each scaled from
    0 to 1 across the tested genes, or 0 if there is no region. ``effect`` is SEP, which is also what ``n_perms`` tests.

    Parameters
    ----------
    min_region
        The smallest region, as a share of the spots.
    empty_pixels
        ``"zero"`` counts pixels without a spot as zeros, as published; ``"ignore"`` leaves them out of smoothing and
        thresholding. ``"auto"`` ignores them on hexagonal arrays, where they are half the image, and on bins.
    spots_per_bin
        Pool about this many spots into each bin. By default scattered cells are pooled by four, and an array is not.
    """

    min_region: float = 0.01
    empty_pixels: Literal["auto", "zero", "ignore"] = "auto"
    spots_per_bin: float | None = None

    info: ClassVar[Info] = Info(
        key="prost",
        name="PROST",
        aliases=("PROST index",),
        family="kernel-free",
        test="ranking only",
        null="With n_perms: raw counts are independent of position",
        citation="Liang et al. (2024), Nature Communications 15:600",
        effect="Share of variance between the regions and the background",
        pvalues=False,
        adjusts_depth=False,
        lattice=True,
        three_d=False,
        rotation_invariant=False,
        pools_genes=True,
    )

    def __post_init__(self) -> None:
        self.require_number("min_region", at_most=0.5)
        self.require_choice("empty_pixels", ("auto", "zero", "ignore"))
        self.require_number("spots_per_bin")

    @shared_by_both_runs
    def prepare(self, section: Section, survey: None) -> _Canvas:
        lattice = find_lattice(section.coords, section.array_positions, spots_per_bin=self.spots_per_bin)
        n_rows, n_columns = lattice.shape
        pixels = lattice.positions @ [1, n_rows]
        every_pixel = np.arange(n_rows * n_columns)
        earlier = Lattice("square", np.c_[every_pixel % n_rows, every_pixel // n_rows], pixels).neighbors(
            EARLIER_PIXELS
        )
        ones = np.ones(lattice.n_sites)
        if self.empty_pixels == "zero" or (self.empty_pixels == "auto" and lattice.kind == "square"):
            return _Canvas(section, lattice, pixels, earlier, ones, len(every_pixel) - lattice.n_sites)
        return _Canvas(section, lattice, pixels, earlier, 1 / blurred(ones, pixels, n_rows, n_columns), 0)

    def _parts(self, canvas: _Canvas, totals: FloatArray) -> FloatArray:
        totals = totals - totals.min(axis=1, keepdims=True)
        totals /= np.maximum(totals.max(axis=1, keepdims=True), 1e-300)
        image = canvas.pixels, *canvas.lattice.shape
        smallest = self.min_region * canvas.lattice.n_sites
        return _index_parts(totals, *image, canvas.earlier, canvas.gains, canvas.n_zeros, smallest)

    def score(self, state: _Canvas, block: Block) -> Columns:
        parts = self._parts(state, on_sites(state.lattice, dense_genes(state.section.raw(block))))
        columns = dict(zip(("separability", "significance", "n_foreground", "n_regions"), parts))
        return columns | {"score": parts[0], "effect": parts[0]}

    def finish(self, state: _Canvas, columns: Columns) -> Columns:
        index = 1.0 * (columns["n_regions"] > 0)
        for part in (columns["separability"], columns["significance"]):
            index *= (part - part.min()) / np.ptp(part) if np.ptp(part) > 0 else 1
        return columns | {"score": index}

    def shuffled(self, state: _Canvas, block: Block) -> ShuffledStatistic:
        def statistic(totals: FloatArray) -> FloatArray:
            # SEP jumps when a region appears by chance; the logarithm gives it a tail that can be extrapolated.
            return np.log(self._parts(state, totals)[0] + 0.01)

        return shuffled_on_sites(state.lattice, dense_genes(state.section.raw(block)), statistic)

    def describe(self, state: _Canvas) -> dict[str, str | float | Array]:
        return describe_lattice(state.lattice)


@kernel
def _index_parts(
    genes: FloatArray,
    pixels: IntArray,
    n_rows: int,
    n_columns: int,
    earlier: IntArray,
    gains: FloatArray,
    n_zeros: int,
    smallest: float,
) -> FloatArray:
    """Per gene: SEP, SIG, the number of sites above the threshold and the number of regions."""
    n_pixels = n_rows * n_columns
    found = np.zeros((4, len(genes)))
    labels, sizes = np.empty(n_pixels, np.int32), np.empty(n_pixels, np.int32)
    for gene in range(len(genes)):
        smooth = blurred(genes[gene], pixels, n_rows, n_columns)
        for site in range(len(pixels)):
            smooth[site] *= gains[site]
        threshold = _threshold(smooth, n_zeros)
        mask = np.zeros(n_pixels, np.bool_)
        for site in range(len(pixels)):
            mask[pixels[site]] = smooth[site] >= threshold
            found[2, gene] += smooth[site] >= threshold
        # Closing: dilate the foreground, then the background.
        mask = outside_of_dilated(outside_of_dilated(mask, n_rows), n_rows)
        label_regions(mask, earlier, labels, sizes)

        # Number the regions in ``sizes``; 0 is the background, and so is a mask that leaves none.
        n_regions, area = 0, 0
        for pixel in range(n_pixels):
            area += sizes[pixel]
        for pixel in range(n_pixels):
            is_region = sizes[pixel] >= smallest and n_pixels - area >= smallest
            n_regions += is_region
            sizes[pixel] = n_regions * is_region
        classes = np.empty(len(pixels), np.int32)
        for site in range(len(pixels)):
            classes[site] = sizes[labels[pixels[site]]] if mask[pixels[site]] else 0
        found[0, gene], found[1, gene] = _separability_and_significance(genes[gene], classes, n_regions + 1)
        found[3, gene] = n_regions
    return found


@kernel
def _threshold(values: FloatArray, n_zeros: int) -> float:
    """Ridler and Calvard's: midway between the means of the values on either side of it."""
    lowest, highest, total = 0.0 if n_zeros else values[0], values[0], 0.0
    for value in values:
        lowest, highest, total = min(lowest, value), max(highest, value), total + value
    threshold = (lowest + highest) / 2
    for _ in range(1000):
        n_above, above = 0, 0.0
        for site in range(len(values)):
            n_above += values[site] >= threshold
            above += values[site] if values[site] >= threshold else 0.0
        midway = (above / n_above + (total - above) / max(len(values) + n_zeros - n_above, 1)) / 2
        if abs(midway - threshold) < 1e-4:
            break
        threshold = midway
    return threshold


@kernel
def _separability_and_significance(values: FloatArray, classes: IntArray, n_classes: int) -> tuple[float, float]:
    sizes, sums, squares = np.zeros(n_classes), np.zeros(n_classes), np.zeros(n_classes)
    n_sites, n_positive = len(values), 0
    for site in range(n_sites):
        sizes[classes[site]] += 1
        sums[classes[site]] += values[site]
        squares[classes[site]] += values[site] ** 2
        n_positive += (classes[site] == 0) & (values[site] > 0)
    within = means = variation = total = total_squares = 0.0
    n_used = 0
    for label in range(n_classes):
        if sums[label] > 0:
            mean = sums[label] / sizes[label]
            variance = max(squares[label] / sizes[label] - mean**2, 0.0)
            within += (sizes[label] - 1) * variance
            means, variation, n_used = means + mean, variation + np.sqrt(variance) / mean, n_used + 1
            total, total_squares = total + sums[label], total_squares + squares[label]
    if n_used == 0:
        return 0.0, 0.0
    separability = 1 - within / ((n_sites - 1) * (total_squares / n_sites - (total / n_sites) ** 2))
    # Perfectly even regions would make SIG infinite, and with it every other gene's index zero.
    return separability, (means / n_used - sums[0] / max(n_positive, 1)) / max(variation, 0.1)
