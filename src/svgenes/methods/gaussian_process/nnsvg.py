"""nnSVG."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
from scipy import sparse

from svgenes._space.graphs import edge_lengths
from svgenes._space.kernels import length_grid
from svgenes._space.sites import Sites
from svgenes._stats.centred import Centred
from svgenes._stats.kernel_tests import LikelihoodRatioNull, probes
from svgenes._stats.quadratic import GraphForm, Null
from svgenes._stats.search import RatioGrid, grid_maximum, value_at
from svgenes._types import Block, Columns, FloatArray, Graph, IntArray
from svgenes.methods import Info, Method, Section, register
from svgenes.methods.gaussian_process._ordered_neighbors import earlier_neighbors
from svgenes.methods.gaussian_process._scales import centred, credible, design_of, sites_of, status_of
from svgenes.methods.gaussian_process._vecchia import log_likelihood_ratios


@dataclass(frozen=True)
class _State:
    sites: Sites
    #: None if the values are not counts.
    size_factors: FloatArray | None
    design: FloatArray
    neighbors: IntArray
    lengths: FloatArray
    grids: list[RatioGrid]
    ratio_null: LikelihoodRatioNull


@register
@dataclass(frozen=True, kw_only=True)
class NnSvg(Method):
    r"""nnSVG: a nearest-neighbour Gaussian process, with a length scale for each gene.

    Log-normalised counts follow :math:`N(X\beta, \sigma^2 \exp(-d / l) + \tau^2 I)`. The likelihood conditions each
    spot on its nearest earlier spots alone, and is compared with that of the regression on :math:`X`.

    ``score`` is twice the log-likelihood ratio, and ``effect`` is :math:`\sigma^2 / (\sigma^2 + \tau^2)`.

    Parameters
    ----------
    n_neighbors
        The number of earlier spots on which each spot is conditioned.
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
        self.require_number("n_neighbors", whole=True, at_most=100)

    def block_size(self, section: Section) -> int:
        # The weights are solved for again in each block, as keeping them would take 14 kB per spot.
        return int(np.clip(2**25 // section.n_spots, 16, 192))

    def prepare(self, section: Section, survey: None) -> _State:
        sites = sites_of(section)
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
        depth = sites.averaging @ section.depth
        size_factors = depth / depth.mean() if section.is_counts else None
        ratio_null = LikelihoodRatioNull.of(nulls, levels, sketches)
        return _State(sites, size_factors, design_of(section, sites), neighbors, lengths, grids, ratio_null)

    def score(self, state: _State, block: Block) -> Columns:
        values, design = state.sites.values(block), state.design
        if state.size_factors is not None:
            values = np.log2(1 + values / state.size_factors)
        residuals = np.ascontiguousarray(values.T - design @ (values @ design).T)
        log_ratios, ratios = [], []
        for length, grid in zip(state.lengths, state.grids):
            coords = state.sites.coords / length
            profile = log_likelihood_ratios(coords, state.neighbors, grid.ratios[1:], design, residuals)
            log_ratio, index = grid.maximise(np.c_[np.zeros(len(values)), profile])
            log_ratios.append(log_ratio)
            ratios.append(grid.ratio_at(index))

        log_lengths = np.log(state.lengths)
        log_ratio, index = grid_maximum(np.transpose(log_ratios), log_lengths)
        share = value_at(1 - 1 / (1 + np.transpose(ratios)), index)
        length = np.exp(np.interp(index, np.arange(len(log_lengths)), log_lengths))
        log_p = state.ratio_null.log_tail(log_ratio, Centred.of_dense(residuals))
        return {
            "score": 2 * credible(log_ratio, log_p),
            "log_pval": log_p,
            "lr_stat": 2 * log_ratio,
            "effect": share,
            "status": status_of(residuals.T, values),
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
