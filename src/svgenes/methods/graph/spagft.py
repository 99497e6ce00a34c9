"""SpaGFT."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy import sparse

from svgenes._runtime.jit import kernel
from svgenes._space.graphs import knn_graph, undirected
from svgenes._stats.blocks import gene_sums, kernel_arrays, with_values
from svgenes._stats.centred import Centred
from svgenes._stats.design import orthonormal_basis
from svgenes._stats.kernel_tests import ScoreTest
from svgenes._stats.spectrum import Spectrum
from svgenes._stats.tails import log_normal_tail
from svgenes._types import Block, BoolArray, Columns, FloatArray, IntArray
from svgenes.methods import Info, Method, Section, ShuffledStatistic, register
from svgenes.methods._rescoring import by_rescoring
from svgenes.methods._sharing import shared_by_both_runs
from svgenes.methods._status import varying
from svgenes.methods.graph._autocorrelation import form_of
from svgenes.methods.graph._outer_modes import outer_modes
from svgenes.methods.graph._pooled import Pooled

_SMALL_SECTION = 500
#: The graph and the modes each grow as n^1.5, and the time to find them as n^2.
_MOST_NODES = 20_000


@dataclass(frozen=True, eq=False)
class _State:
    section: Section
    nodes: Pooled
    #: Nodes x modes in single precision: the smoothest, then as many of the roughest.
    modes: FloatArray
    mode_means: FloatArray
    #: What each mode counts towards the score.
    weights: FloatArray
    test: ScoreTest


@register
@dataclass(frozen=True, kw_only=True)
class SpaGFT(Method):
    r"""SpaGFT: does a gene lie in the smooth modes of the neighbour graph, and not in the rough ones?

    The log-normalised gene is projected on the eigenvectors of the graph's Laplacian with the lowest and the highest
    eigenvalues :math:`\lambda`. In each band, the larger half of the absolute coefficients is kept. With :math:`f`
    these as shares of their sum,

    .. math:: \text{score} = \sum_k f_k e^{-\lambda_k} \Big/ \operatorname{mean}_k e^{-\lambda_k}.

    ``effect`` is the share of the gene's variance in the smooth modes, beyond what noise would put there. The p-value
    is that share's upper tail under shuffling. Beyond 20,000 spots, small pools of equally many stand in for them.

    Parameters
    ----------
    n_neighbors
        Join each spot to this many nearest others. By default it is the stored graph, or else half the square root of
        the number of spots, and 4 up to 500 spots.
    modes
        The number of modes in each band, as a multiple of the square root of the number of spots.
    knee
        A significant gene must rank above the knee of the scores, and a larger value puts the knee later. None calls
        genes by p-value alone.
    """

    n_neighbors: int | None = None
    modes: float = 1
    knee: float | None = 6

    info: ClassVar[Info] = Info(
        key="spagft",
        name="SpaGFT",
        family="graph",
        test="dependence",
        null="Normalised expression is independent of position",
        citation="Chang et al. (2024), Nature Communications 15:7467",
        effect="Share of variance in the graph's smooth modes",
        graph=True,
        graph_options=("n_neighbors",),
    )

    def __post_init__(self) -> None:
        self.require_number("n_neighbors", whole=True)
        self.require_number("modes", at_most=5)
        self.require_number("knee")

    @shared_by_both_runs
    def prepare(self, section: Section, survey: None) -> _State:
        nodes = Pooled.of(section, _MOST_NODES)
        n, graph = len(nodes.coords), nodes.graph
        if graph is None:
            k = self.n_neighbors or (4 if n <= _SMALL_SECTION else int(np.ceil(np.sqrt(n) / 2)))
            graph = undirected(knn_graph(nodes.coords, k, section.n_jobs))
        form = form_of(graph)
        laplacian = (sparse.diags_array(form.degrees) - form.upper - form.upper.T).tocsr()
        n_modes = int(np.clip(np.ceil(self.modes * np.sqrt(n)), 4, n // 2))
        frequencies, modes = outer_modes(laplacian, n_modes, section.n_jobs)
        modes -= modes.mean(axis=0)
        smooth = orthonormal_basis(modes[:, :n_modes][:, modes[:, :n_modes].std(axis=0) > 1e-2 / np.sqrt(n)])
        test = ScoreTest.of(Spectrum.of([(np.ones(smooth.shape[1]), smooth)]))
        weights = np.exp(-frequencies)
        modes = np.ascontiguousarray(modes, np.float32)
        return _State(section, nodes, modes, modes.mean(axis=0, dtype=float), weights / weights.mean(), test)

    def score(self, state: _State, block: Block) -> Columns:
        at_spots = state.section.normalised(block)
        values = state.nodes.means(at_spots)
        genes, coefficients = Centred.of(values), _coefficients(state, values)
        smooth, own = coefficients[:, : coefficients.shape[1] // 2], state.test.own
        own_part = (
            own @ with_values(values, values.data**2) - 2 * genes.mean * (own @ values) + genes.mean**2 * own.sum()
        )
        excess = np.vecdot(smooth, smooth) - own_part
        peaks = _peaks(coefficients)
        return {
            "score": _gft_score(state, peaks),
            "log_pval": state.test.log_tail(excess, genes),
            "effect": np.maximum(excess * block.shape[0] / values.shape[0] / Centred.of(at_spots).squares, 0),
            "status": varying(genes),
            "pval_published": _rank_sum_pvalue(peaks),
        }

    def describe(self, state: _State) -> dict[str, int]:
        return {"n_nodes": len(state.modes)}

    def finish(self, state: _State, columns: Columns) -> Columns:
        return columns if self.knee is None else columns | {"passes": above_knee(columns["score"], self.knee)}

    def shuffled(self, state: _State, block: Block) -> ShuffledStatistic:
        normalised = state.section.normalised(block)
        return by_rescoring(
            lambda values: _gft_score(state, _peaks(_coefficients(state, state.nodes.means(values)))), normalised
        )


def _coefficients(state: _State, values: Block) -> FloatArray:
    """Genes x modes, for the centred genes."""
    return _project(*kernel_arrays(values), state.modes) - np.outer(gene_sums(values), state.mode_means)


@kernel
def _project(starts: IntArray, nodes: IntArray, values: FloatArray, modes: FloatArray) -> FloatArray:
    """Two non-zeros at a time; over twice as fast as scipy's product, which cannot mix precisions."""
    found = np.zeros((len(starts) - 1, modes.shape[1]))
    for gene in range(len(found)):
        sums, last = found[gene], np.int64(starts[gene + 1]) - 1
        for entry in range(np.int64(starts[gene]), last + 1, 2):
            following = entry + int(entry < last)
            one, other = modes[nodes[entry]], modes[nodes[following]]
            value, next_value = values[entry], values[following] * (entry < last)
            for mode in range(len(sums)):
                sums[mode] += value * one[mode] + next_value * other[mode]
    return found


def _peaks(coefficients: FloatArray) -> FloatArray:
    """Genes x bands x modes: the absolute coefficients, with zeros for those at or below their band's median."""
    sizes = np.abs(coefficients).reshape(len(coefficients), 2, -1)
    return sizes * (sizes > np.sort(sizes)[..., (sizes.shape[2] - 1) // 2, None])


def _gft_score(state: _State, peaks: FloatArray) -> FloatArray:
    return np.vecdot(peaks.reshape(len(peaks), -1), state.weights) / peaks.sum(axis=(1, 2))


def _rank_sum_pvalue(peaks: FloatArray) -> FloatArray:
    """Wilcoxon's test of the smooth peaks against the rough ones. The original repeats each up to 24 times."""
    size = peaks.shape[2] // 2
    kept = np.sort(peaks)[..., -size:].reshape(len(peaks), -1)
    wins = (np.argsort(kept) < size) @ np.arange(2.0 * size) - size * (size - 1) / 2
    repeated = size
    for limit, factor in ((80, 4), (120, 3), (160, 2)):
        repeated *= factor if repeated <= limit else 1
    return np.exp(log_normal_tail((wins / size**2 - 0.5) * repeated * np.sqrt(12 / (2 * repeated + 1))))


def above_knee(scores: FloatArray, sensitivity: float) -> BoolArray:
    """Mark the scores down to one past the first knee (Kneedle; Satopaa et al., 2011), or all if there is none."""
    ordered, step = np.sort(scores)[::-1], 1 / max(len(scores) - 1, 1)
    bend = (ordered[0] - ordered) / np.ptp(ordered) - step * np.arange(len(scores))
    # Each local maximum sets a threshold, which lasts until the curve turns up again.
    is_peak = np.r_[True, bend[1:] >= bend[:-1]]
    peak = np.maximum.accumulate(np.where(is_peak, np.arange(len(bend)), 0))
    fallen = np.flatnonzero(bend < bend[peak] - sensitivity * step)
    return scores >= ordered[peak[fallen[0]] + 1 if len(fallen) else -1]
