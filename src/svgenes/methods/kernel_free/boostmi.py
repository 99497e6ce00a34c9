"""BOOST-MI."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy import sparse, special

from svgenes._space.graphs import keep_edges, knn_graph, neighbor_graph, undirected
from svgenes._space.lattice import find_array
from svgenes._stats.blocks import gene_sums, with_values
from svgenes._stats.quadratic import GraphForm
from svgenes._types import Array, Block, Columns, FloatArray, IntArray
from svgenes.methods import Info, Method, Section, ShuffledStatistic, register, status_where
from svgenes.methods._sharing import shared_by_both_runs
from svgenes.methods.kernel_free._boost import posterior_columns, shuffled_agreement
from svgenes.methods.kernel_free._high_labels import high_labels


@dataclass(frozen=True, eq=False)
class _State:
    section: Section
    form: GraphForm
    kind: str
    #: On an array: how many spots have each number of neighbours, and that number less the mean.
    degree_counts: IntArray
    degree_excess: FloatArray


@register
@dataclass(frozen=True, kw_only=True)
class BoostMI(Method):
    r"""BOOST-MI: do the spots in which a gene is high cluster, under an Ising model?

    A Gaussian mixture labels each spot high or low. With :math:`D` edges between unlike labels, an arrangement of
    the labels has a probability proportional to :math:`e^{\theta D}`, so that :math:`\theta < 0` means clustering.
    The normaliser is Bethe's, and the posterior is integrated numerically.

    ``score`` is :math:`\log_{10}` of the Bayes factor :math:`P(\theta < 0) / P(\theta > 0)`, and ``effect`` the
    posterior mean of :math:`-\theta`.

    Parameters
    ----------
    prior_sd
        Of the normal prior on :math:`\theta`.
    min_bayes_factor
        A significant gene must exceed this. By default 150, or no limit with ``n_perms``.
    """

    prior_sd: float = 1.0
    min_bayes_factor: float | None = None

    info: ClassVar[Info] = Info(
        key="boostmi",
        name="BOOST-MI",
        aliases=("BOOST-Ising",),
        family="kernel-free",
        test="Bayesian",
        null="High and low spots do not attract their own kind",
        citation="Jiang et al. (2022), Statistics in Medicine",
        effect="Attraction between like labels: minus the posterior mean of theta",
        pvalues=False,
    )

    def __post_init__(self) -> None:
        self.require_number("prior_sd", at_most=10)
        self.require_number("min_bayes_factor")

    @shared_by_both_runs
    def prepare(self, section: Section, survey: None) -> _State:
        lattice = find_array(section.coords, section.array_positions)
        if lattice is None or lattice.n_sites < section.n_spots:
            # No bins: a sparse gene is high more often in a crowded bin, and would seem to cluster.
            form = GraphForm.of(undirected(knn_graph(section.coords, 4, section.n_jobs)))
            return _State(section, form, "none", np.zeros(0, int), np.zeros(0))
        sites = lattice.neighbors()[lattice.site_of]
        graph = keep_edges(neighbor_graph(np.argsort(lattice.site_of)[sites]), sites.ravel() >= 0)
        form = GraphForm.of(graph)
        degrees, counts = np.unique(form.degrees, return_counts=True)
        return _State(section, form, lattice.kind, counts, degrees - form.degrees.mean())

    def _labels(self, state: _State, block: Block) -> Block:
        values = _without_negatives(state.section.normalised(block, total=1, log=False))
        is_high = [high_labels(gene, block.shape[0]) for gene in np.split(values.data, values.indptr[1:-1])]
        labels = with_values(values, np.concatenate(is_high).astype(float)).copy()
        labels.eliminate_zeros()
        return labels

    def score(self, state: _State, block: Block) -> Columns:
        labels, n_spots, n_edges = self._labels(state, block), block.shape[0], state.form.total / 2
        n_high, sums = gene_sums(labels), state.form.sums(labels)
        share = n_high[:, None] / n_spots
        # D as it would be if all spots had as many neighbours, with its exact mean under shuffling at theta = 0.
        unlike = 2 * n_edges * share * (1 - share) * (1 - 1 / (n_spots - 1)) - sums.cross[:, None]

        # The rest of D tells whether the rarer label keeps to the border. Among scattered cells it is mere noise.
        border = (1 - 2 * share) * sums.linear[:, None] * (state.kind != "none")

        def log_likelihood(theta: FloatArray) -> FloatArray:
            normaliser = log_mean_weight(theta, share, n_edges)
            for count, excess in zip(state.degree_counts, state.degree_excess):
                normaliser += count * np.log1p(share * np.expm1(theta * (1 - 2 * share) * excess))
            return theta * (np.maximum(unlike, 0) + border) - normaliser

        columns = posterior_columns(log_likelihood, len(share), self.prior_sd, 6 * self.prior_sd, self.min_bayes_factor)
        return columns | {
            "n_high": n_high,
            "n_discordant": np.round(sums.differences),
            "status": status_where((np.minimum(n_high, n_spots - n_high) < 2, "fewer than two high or low spots")),
        }

    def shuffled(self, state: _State, block: Block) -> ShuffledStatistic:
        return shuffled_agreement(state.form, self._labels(state, block))

    def describe(self, state: _State) -> dict[str, str | float | Array]:
        return {"lattice": state.kind, "n_edges": state.form.total / 2}


def _without_negatives(block: Block) -> Block:
    """The block with each gene that has negative values raised until its lowest is zero."""
    if block.data.min(initial=0) >= 0:
        return block
    values = block.toarray()
    return sparse.csc_array(values - np.minimum(values.min(axis=0), 0))


def log_mean_weight(theta: FloatArray, share: FloatArray, n_edges: float) -> FloatArray:
    """Bethe's approximation to ln of the mean of exp(theta D) over all placements of a fixed share of high labels.

    D counts the edges between unlike labels, and every site has the same number of edges.
    """
    independent = share * (1 - share)
    # The chance that an edge joins a high label to a low one solves x^2 = exp(2 theta) (share - x) (1 - share - x).
    mixed = 2 * independent / (1 + np.sqrt(1 + 4 * independent * np.expm1(-2 * theta)))
    pairs = 2 * special.entr(mixed) + sum(special.entr(np.maximum(part - mixed, 0)) for part in (share, 1 - share))
    return n_edges * (2 * theta * mixed + pairs - 2 * special.entr(share) - 2 * special.entr(1 - share))
