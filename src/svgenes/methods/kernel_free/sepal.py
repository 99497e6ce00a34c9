"""sepal."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from scipy.spatial import KDTree

from svgenes._runtime.jit import kernel
from svgenes._space.lattice import Lattice, bin_spots, find_array
from svgenes._stats.blocks import dense_genes
from svgenes._stats.vector_math import log_in_place
from svgenes._types import Array, Block, Columns, FloatArray, IntArray
from svgenes.methods import Info, Method, Section, ShuffledStatistic, UntestableSectionError, register
from svgenes.methods._sharing import shared_by_both_runs
from svgenes.methods.kernel_free._sites import describe_lattice, on_sites, shuffled_on_sites

_TIME_STEP = 0.001
_MOST_STEPS = 30_000
_N_BINS, _FEWEST_PER_BIN = 400, 5
#: An array of up to this many spots, a whole Visium slide, is not binned.
_LARGEST_ARRAY = 5000
#: The published threshold holds on arrays of up to this many spots. It grows with their number, while a pattern's
#: entropy changes ever more slowly, so that elsewhere it would stop the diffusion before the noise has gone.
_LARGEST_PUBLISHED = 500
_PUBLISHED_THRESHOLD, _TOTAL_THRESHOLD = 1e-8, 3e-7


class _Image(NamedTuple):
    """The lattice row after row, so that neighbours are fixed steps apart; diffusion is then thrice as fast."""

    #: Each site's pixel.
    pixels: IntArray
    #: To three of a pixel's neighbours; the others lie opposite. A square lattice's first is the pixel itself.
    steps: IntArray
    #: 1 for the sites with all their neighbours, and 0 for other pixels.
    is_interior: FloatArray
    #: The other sites' pixels, and for each those of its nearest interior sites, which share its weights.
    border: IntArray
    parents: IntArray
    parent_weights: FloatArray


@dataclass(frozen=True, eq=False)
class _Mesh:
    section: Section
    lattice: Lattice
    image: _Image
    #: On the change in entropy of all interior sites together.
    threshold: float


@register
@dataclass(frozen=True, kw_only=True)
class Sepal(Method):
    r"""sepal: how long does a gene's pattern take to diffuse away?

    The concentration :math:`c = \log_2(\text{count} + 2)` diffuses on the lattice in time steps of 0.001; border sites
    change as their nearest interior sites do. ``score`` is the time at which the entropy of :math:`c`, per interior
    site, first changes by no more than a threshold in one step.

    Parameters
    ----------
    pseudocount
        Added before the logarithm. With 1, zeros stay zero and the score mostly measures sparsity.
    threshold
        The change in entropy at which diffusion stops. By default the published 1e-8 on arrays of up to 500 spots, and
        otherwise 3e-7 over the number of interior sites.
    n_bins
        Pool the spots into about this many bins. By default only scattered cells and arrays larger than a Visium slide
        are pooled, into 400 bins of at least five.
    """

    pseudocount: float = 2.0
    threshold: float | None = None
    n_bins: int | None = None

    info: ClassVar[Info] = Info(
        key="sepal",
        name="sepal",
        family="kernel-free",
        test="ranking only",
        null="With n_perms: raw counts are independent of position",
        citation="Andersson and Lundeberg (2021), Bioinformatics 37:2644",
        pvalues=False,
        # On logarithms the time measures sparsity, and ranks genes no better than chance.
        needs_counts=True,
        prefers_counts=True,
        adjusts_depth=False,
        lattice=True,
        three_d=False,
        rotation_invariant=False,
    )

    def __post_init__(self) -> None:
        self.require_number("pseudocount", above=0.999)
        self.require_number("threshold")
        self.require_number("n_bins", above=8, whole=True)

    def _lattice(self, section: Section) -> Lattice:
        if self.n_bins is not None:
            return bin_spots(section.coords, section.n_spots / self.n_bins)
        array = find_array(section.coords, section.array_positions) if section.n_spots <= _LARGEST_ARRAY else None
        return array or bin_spots(section.coords, max(section.n_spots / _N_BINS, _FEWEST_PER_BIN))

    @shared_by_both_runs
    def prepare(self, section: Section, survey: None) -> _Mesh:
        lattice = self._lattice(section)
        is_interior = (lattice.neighbors() >= 0).all(axis=1)
        interior, border = np.flatnonzero(is_interior), np.flatnonzero(~is_interior)
        if len(interior) < 4:
            raise UntestableSectionError("too few lattice sites are surrounded by others")
        places = lattice.positions * [np.sqrt(3) if lattice.kind == "hexagonal" else 1, 1]
        distances, parents = KDTree(places[interior]).query(places[border], 4)
        tied = np.isclose(distances, distances[:, :1])
        weights = tied / tied.sum(axis=1, keepdims=True)
        is_published = lattice.kind != "binned" and lattice.n_sites <= _LARGEST_PUBLISHED
        per_site = self.threshold or (_PUBLISHED_THRESHOLD if is_published else _TOTAL_THRESHOLD / len(interior))
        # With an odd width, a hexagonal array fills every second half column, also from one row to the next.
        width, is_hexagonal = lattice.shape[1] | 1, lattice.kind == "hexagonal"
        pixels = (lattice.positions @ [width, 1] >> is_hexagonal).astype(np.uint32)
        steps = np.array([1, width // 2, width // 2 + 1] if is_hexagonal else [0, 1, width])
        inside = np.bincount(pixels, is_interior)
        image = _Image(pixels, steps, inside, pixels[border], pixels[interior[parents]], weights)
        return _Mesh(section, lattice, image, per_site * len(interior))

    def _values(self, mesh: _Mesh, block: Block) -> FloatArray:
        return dense_genes(mesh.section.raw(block))

    def _times(self, mesh: _Mesh, totals: FloatArray) -> FloatArray:
        # The published division by the gene's maximum changes neither the diffusion nor the entropy.
        concentrations = np.log2(totals + self.pseudocount)
        return _TIME_STEP * _steps_to_rest(concentrations, mesh.image, mesh.threshold)

    def score(self, state: _Mesh, block: Block) -> Columns:
        return {"score": self._times(state, on_sites(state.lattice, self._values(state, block)))}

    def shuffled(self, state: _Mesh, block: Block) -> ShuffledStatistic:
        return shuffled_on_sites(state.lattice, self._values(state, block), lambda totals: self._times(state, totals))

    def describe(self, state: _Mesh) -> dict[str, str | float | Array]:
        return describe_lattice(state.lattice)


@kernel
def _steps_to_rest(concentrations: FloatArray, image: _Image, threshold: float) -> FloatArray:
    """Diffuse each row, many steps at a time: (1 + A)^m is 1 + m A + m (m - 1) A^2 / 2 to second order."""
    n_genes, n_pixels = len(concentrations), len(image.is_interior)
    steps = np.full(n_genes, float(_MOST_STEPS))
    now, first, second = np.zeros(n_pixels), np.zeros(n_pixels), np.zeros(n_pixels)
    logs, scratch = np.empty(n_pixels), np.empty(n_pixels)
    for gene in range(n_genes):
        for site in range(len(image.pixels)):
            now[image.pixels[site]] = concentrations[gene, site]
        _one_step(now, image, first)
        rate = _entropy_rate(now, first, image.is_interior, logs, scratch)
        sign, before, done = np.sign(rate), abs(rate), 0
        if before <= threshold:
            steps[gene] = before / threshold
            continue
        while done < _MOST_STEPS:
            stride = min(12 + done // 16, 128)
            _one_step(first, image, second)
            for pixel in range(n_pixels):
                now[pixel] = max(now[pixel] + stride * (first[pixel] + (stride - 1) / 2 * second[pixel]), 0.0)
            _one_step(now, image, first)
            rate = sign * _entropy_rate(now, first, image.is_interior, logs, scratch)
            if rate <= threshold:
                steps[gene] = 1 + done + stride * (before - threshold) / (before - rate)
                break
            before, done = rate, done + stride
    return steps


@kernel
def _one_step(values: FloatArray, image: _Image, changes: FloatArray) -> None:
    a, b, c = image.steps
    rate = 4 * _TIME_STEP / (6 if a else 4)
    own, inside, change = values[c:], image.is_interior[c:], changes[c:]
    around = values[c - a :], values[c + a :], values[c - b :], values[c + b :], values[0:], values[2 * c :]
    for pixel in range(len(values) - 2 * c):
        total = around[0][pixel] + around[1][pixel] + around[2][pixel] + around[3][pixel]
        change[pixel] = inside[pixel] * rate * (total + around[4][pixel] + around[5][pixel] - 6 * own[pixel])
    for row in range(len(image.border)):
        total = 0.0
        for slot in range(4):
            total += image.parent_weights[row, slot] * changes[image.parents[row, slot]]
        changes[image.border[row]] = total


@kernel
def _entropy_rate(
    values: FloatArray, changes: FloatArray, is_interior: FloatArray, logs: FloatArray, scratch: FloatArray
) -> float:
    """The derivative along ``changes`` of the entropy of the interior sites' shares."""
    for pixel in range(len(values)):
        logs[pixel] = max(values[pixel], 1e-12)
    log_in_place(logs, scratch)
    mass = inflow = weighted_logs = changed_logs = 0.0
    for pixel in range(len(values)):
        value, change = is_interior[pixel] * values[pixel], is_interior[pixel] * changes[pixel]
        mass, inflow = mass + value, inflow + change
        weighted_logs, changed_logs = weighted_logs + value * logs[pixel], changed_logs + change * logs[pixel]
    return (inflow * weighted_logs / mass - changed_logs) / mass if mass > 0 else 0.0
