"""scGCO."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
from scipy import sparse
from scipy.spatial import Delaunay, QhullError

from svgenes._runtime.jit import kernel
from svgenes._space.gaps import close_gaps
from svgenes._space.graphs import row_normalised, undirected
from svgenes._space.order import distinct_rows, snapped, stable_order
from svgenes._space.sites import group_averaging
from svgenes._space.triangles import delaunay_triangles
from svgenes._stats.blocks import dense_genes
from svgenes._stats.centred import Centred
from svgenes._stats.quadratic import GraphForm, Null
from svgenes._types import Block, BoolArray, Columns, FloatArray, Graph, IntArray
from svgenes.methods import Info, Method, Section, ShuffledStatistic, UntestableSectionError, register
from svgenes.methods._fits import Read, Rows, best_fits
from svgenes.methods._rescoring import by_rescoring
from svgenes.methods._sharing import shared_by_both_runs
from svgenes.methods._status import varying
from svgenes.methods.graph._autocorrelation import form_of, morans_i
from svgenes.methods.graph._levels import best_mixture
from svgenes.methods.graph._min_cut import Network
from svgenes.methods.graph._segments import Cut, Gene, segment_gene

#: Pruning depends on the triangles' order, so the original's Qhull finds them while it takes under a second.
_MOST_FOR_QHULL = 100_000


@dataclass(frozen=True)
class _Graphs:
    section: Section
    #: Averages the spots at each position, if any coincide.
    to_nodes: Graph | None
    network: Network
    #: For Moran's I.
    form: GraphForm
    null: Null


@register
@dataclass(frozen=True, kw_only=True)
class ScGCO(Method):
    r"""scGCO: does a graph cut find a segment in which one level of expression is over-represented?

    A normal mixture, or Otsu's threshold, splits the log-normalised values into levels. A graph cut trades each spot's
    fit to a level against the length of the boundaries, at a smoothness that is searched for. A segment of :math:`M`
    spots whose commonest level occurs :math:`k` times in it, and in a share :math:`f` of all spots, has
    :math:`p = P(\text{Poisson}(Mf) \ge k)`; the published p-value is the least of these.

    ``score`` is :math:`-\log_{10}` of that, and ``effect`` the share of spots in that segment, or 0 if there is no
    other. Segments are chosen by the data that test them, so ``pval`` is the larger of the published p-value and that
    of Moran's I on the same graph. The edges of a stored graph count equally, in both directions.

    Parameters
    ----------
    n_fits
        The segments are stored for this many of each section's best genes.
    """

    n_fits: int = 6

    info: ClassVar[Info] = Info(
        key="scgco",
        name="scGCO",
        family="graph",
        test="dependence",
        null="Normalised values are independent of position",
        citation="Zhang et al. (2022), Nature Communications 13:5488",
        effect="Share of spots in the most significant segment",
        graph=True,
        three_d=False,
        rotation_invariant=False,
    )

    def __post_init__(self) -> None:
        self.require_number("n_fits", above=-1, whole=True)

    @shared_by_both_runs
    def prepare(self, section: Section, survey: None) -> _Graphs:
        graph, to_nodes = section.graph, None
        if graph is None:
            points = snapped(close_gaps(section.coords))
            places, place_of = distinct_rows(points)
            if len(places) < self.info.min_spots:
                raise UntestableSectionError(f"fewer than {self.info.min_spots} distinct positions")
            if len(places) < len(points):
                to_nodes = group_averaging(place_of)
                points = points[to_nodes.indices[to_nodes.indptr[:-1]]]
            graph = _pruned_delaunay(points)
        graph = undirected(graph)
        form = form_of(row_normalised(graph))
        return _Graphs(section, to_nodes, Network.of(graph), form, form.null())

    def score(self, state: _Graphs, block: Block) -> Columns:
        return _test(state, state.section.normalised(block))

    def explain(self, state: _Graphs, results: Columns, read: Read) -> dict[str, list[Rows]]:
        return {"fits": best_fits(results, read, self.n_fits, partial(_segmentation, state), state.section.n_jobs)}

    def shuffled(self, state: _Graphs, block: Block) -> ShuffledStatistic:
        return by_rescoring(lambda values: _test(state, values)["score"], state.section.normalised(block))

    def block_size(self, section: Section) -> int:
        return int(np.clip(2**18 // section.n_spots, 1, 256))


def _test(state: _Graphs, block: Block) -> Columns:
    if state.to_nodes is not None:
        block = (state.to_nodes @ block).tocsc()
    genes, sums = Centred.of(block), state.form.sums(block)
    moran = morans_i(state.form, sums, genes)
    cuts = np.full((4, block.shape[1]), np.nan)
    for gene in np.flatnonzero(~genes.is_constant).tolist():
        cuts[:, gene] = _cut(state, block, gene, moran[gene])[:4]
    log_p, size, n_segments, smoothness = cuts
    return {
        "score": -log_p / np.log(10),
        "log_pval": np.maximum(log_p, state.null.log_tail(sums.cross, genes)),
        "effect": size / genes.n_spots * (n_segments > 1),
        "status": varying(genes),
        "pval_published": np.exp(log_p),
        "n_segments": n_segments,
        "smoothness": smoothness,
    }


def _cut(state: _Graphs, block: Block, gene: int, moran: float) -> Cut:
    own = slice(block.indptr[gene], block.indptr[gene + 1])
    return segment_gene(state.network, Gene.of(block.indices[own], block.data[own], block.shape[0]), moran)


def _segmentation(state: _Graphs, gene: Block) -> list[Rows]:
    # The cut's costs are on the log scale, which the run that makes the calls may have left out.
    values, node_of = state.section.with_depth(depth_source="reference").normalised(gene), np.arange(gene.shape[0])
    if state.to_nodes is not None:
        values, node_of = (state.to_nodes @ values).tocsc(), state.to_nodes.tocsc().indices
    at_nodes = dense_genes(values)[0]
    cut = _cut(state, values, 0, morans_i(state.form, state.form.sums(values), Centred.of(values))[0])
    means, segment = np.bincount(cut.segments, at_nodes) / np.bincount(cut.segments), cut.segments[node_of]
    rows = {"spot": np.arange(len(segment)), "quantity": "mean of the segment", "value": means[segment]}
    return [rows | {"segment": segment, "pval_published": np.exp(cut.segment_log_p[segment])}]


def _pruned_delaunay(places: FloatArray) -> Graph:
    """The triangulation of distinct positions, each edge once, less the long ones across gaps and on the border."""
    n_places = len(places)
    try:
        corners = Delaunay(places).simplices if n_places <= _MOST_FOR_QHULL else delaunay_triangles(places)
    except QhullError:
        corners = np.empty((0, 3))
    if not len(corners):
        raise UntestableSectionError("the spots lie on a line")
    corners = corners.astype(np.int64)
    following = np.roll(corners, 1, axis=1)
    keys = (np.minimum(corners, following) * n_places + np.maximum(corners, following)).ravel()
    order, edge_of = stable_order(keys), np.empty(len(keys), np.int32)
    keys = keys[order]
    is_new = np.r_[True, keys[1:] != keys[:-1]]
    edge_of[order] = np.cumsum(is_new, dtype=np.int32) - 1
    sides, ends = edge_of.reshape(-1, 3), np.array(np.divmod(keys[is_new], n_places), np.int32)
    lengths = np.sqrt(sum((axis[ends[0]] - axis[ends[1]]) ** 2 for axis in places.T))
    lengths /= lengths.mean()
    mixture = best_mixture(np.sort(lengths), range(1, 5))
    heaviest = mixture.weights.argmax()

    # Each triangle that is still whole loses its longest side, if that is too long.
    is_long = lengths > mixture.means[heaviest] + 2 * mixture.sds[heaviest]
    sides = sides[np.logical_or.reduce(is_long[sides.T])]
    kept = np.ones(len(lengths), bool)
    _open_triangles(np.take_along_axis(sides, np.argsort(lengths[sides], axis=1), axis=1), kept)
    # The least spread keeps rounding errors from cutting up a lattice.
    shorter = kept & (lengths < lengths[kept].mean() + 2 * max(lengths[kept].std(), 1e-3))
    if np.count_nonzero(np.bincount(ends.compress(shorter, axis=1).ravel(), minlength=n_places) < 2) <= 3:
        kept = shorter
    return sparse.csr_array((np.ones(kept.sum()), (ends[0][kept], ends[1][kept])), shape=(n_places, n_places))


@kernel
def _open_triangles(sides: IntArray, kept: BoolArray) -> None:
    for triangle in range(len(sides)):
        if kept[sides[triangle, 0]] and kept[sides[triangle, 1]]:
            kept[sides[triangle, 2]] = False
