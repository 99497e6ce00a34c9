"""nnSVG."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
from scipy import sparse

from svgenes._space.graphs import edge_lengths
from svgenes._space.kernels import length_grid
from svgenes._space.sites import Sites
from svgenes._stats.blocks import with_values
from svgenes._stats.kernel_tests import LikelihoodRatioNull, probes
from svgenes._stats.quadratic import GraphForm, Null
from svgenes._stats.search import RatioGrid, grid_maximum, value_at
from svgenes._stats.split import Split
from svgenes._types import Block, Columns, FloatArray, Graph
from svgenes.methods import Info, Section, register
from svgenes.methods.gaussian_process._ordered_neighbors import earlier_neighbors
from svgenes.methods.gaussian_process._scales import SiteMethod, centred, credible, design_of, status_of
from svgenes.methods.gaussian_process._vecchia import NeighborModel, Whitening


@dataclass(frozen=True)
class _Covariances:
    lengths: FloatArray
    grids: list[RatioGrid]
    #: Length by length, at each ratio but the first, which is zero.
    model: NeighborModel
    ratio_null: LikelihoodRatioNull


@dataclass(frozen=True)
class _State:
    sites: Sites
    #: None if the values are not counts.
    size_factors: FloatArray | None
    design: FloatArray
    covariances: _Covariances


@register
@dataclass(frozen=True, kw_only=True)
class NnSvg(SiteMethod):
    r"""nnSVG: a nearest-neighbour Gaussian process, with a length scale for each gene.

    Log-normalised counts follow :math:`N(X\beta, \sigma^2 \exp(-d / l) + \tau^2 I)`. The likelihood conditions each
    spot on its nearest earlier spots alone, and is compared with that of the regression on :math:`X`.

    ``score`` is twice the log-likelihood ratio, and ``effect`` is :math:`\sigma^2 / (\sigma^2 + \tau^2)`.

    Parameters
    ----------
    n_neighbors
        The number of earlier spots on which each spot is conditioned.
    max_sites
        A larger section's spots are pooled, in equal numbers, into at most this many sites.
    """

    n_neighbors: int = 10

    info: ClassVar[Info] = Info(
        key="nnsvg",
        name="nnSVG",
        family="Gaussian process",
        test="random effect",
        null="Log-normalised expression, given the covariates, is independent noise",
        citation="Weber, Saha, Datta, Hansen and Hicks (2023), Nature Communications 14:4059",
        effect="Proportion of spatial variance",
        covariates=True,
        rotation_invariant=False,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_number("n_neighbors", whole=True, at_most=100)

    def prepare(self, section: Section, survey: None) -> _State:
        sites = self.sites_of(section)
        depth, design = sites.amounts(section.depth), design_of(section, sites)
        covariances = section.once("covariances", partial(self._covariances, section, sites, design))
        return _State(sites, depth / depth.mean() if section.is_counts else None, design, covariances)

    def _covariances(self, section: Section, sites: Sites, design: FloatArray) -> _Covariances:
        neighbors = earlier_neighbors(sites.coords, min(self.n_neighbors, len(sites) - 1))
        shortest, longest = length_grid(sites.coords, 2)
        lengths = np.geomspace(shortest / 2, longest, 10)

        site, column = np.nonzero(neighbors >= 0)
        distances = sparse.csr_array((np.ones(len(site)), (site, neighbors[site, column])), shape=2 * (len(sites),))
        distances.data = edge_lengths(sites.coords, distances)
        nulls, levels, sketches = zip(*section.map(partial(_weak_limit, distances), lengths))
        least = [1 / np.linalg.norm(sketch) * np.sqrt(len(sketch)) for sketch in sketches]
        grids = [
            RatioGrid.spanning(ratio, 20 * length / lengths[0], 12, 1 + level)
            for ratio, length, level in zip(least, lengths, levels)
        ]
        parts = section.map(
            lambda k: Whitening.of(sites.coords / lengths[k], neighbors, grids[k].ratios[1:]), range(10)
        )
        model = NeighborModel.of(Whitening.joined(parts), design)
        return _Covariances(lengths, grids, model, LikelihoodRatioNull.of(nulls, levels, sketches))

    def score_sites(self, state: _State, values: Block) -> Columns:
        covariances = state.covariances
        if state.size_factors is not None:
            values = with_values(values, np.log2(1 + values.data / state.size_factors[values.indices]))
        genes, _ = Split(values, -(values.T @ state.design), state.design.T).moments(state.design[:, :0])
        profiles = np.split(covariances.model.log_likelihood_ratios(values, genes.squares), 10, axis=1)
        log_ratios, ratios = [], []
        for profile, grid in zip(profiles, covariances.grids):
            log_ratio, index = grid.maximise(np.c_[np.zeros(len(profile)), profile])
            log_ratios.append(log_ratio)
            ratios.append(grid.ratio_at(index))

        log_lengths = np.log(covariances.lengths)
        log_ratio, index = grid_maximum(np.transpose(log_ratios), log_lengths)
        share = value_at(1 - 1 / (1 + np.transpose(ratios)), index)
        length = np.exp(np.interp(index, np.arange(len(log_lengths)), log_lengths))
        log_p = covariances.ratio_null.log_tail(log_ratio, genes)
        return {
            "score": 2 * credible(log_ratio, log_p),
            "log_pval": log_p,
            "lr_stat": 2 * log_ratio,
            "effect": share,
            "status": status_of(genes.squares, values),
            "length_scale": np.where(share > 0, length, np.nan),
            "pval_published": np.exp(-log_ratio),
        }


def _weak_limit(distances: Graph, length: float) -> tuple[Null, float, FloatArray]:
    """For a weak pattern, the likelihood depends on the kernel's quadratic form over the conditioning edges alone."""
    graph = distances.copy()
    graph.data = np.exp(-np.minimum(distances.data / length, 50))
    graph = graph + graph.T
    sketch = centred(probes(graph.shape[0]) @ graph)
    return GraphForm.of(graph).null(), graph.sum() / graph.shape[0], sketch
