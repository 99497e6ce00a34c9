"""DESpace."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy import sparse

from svgenes._model.section import LEAST_GENES_FOR_DEPTH
from svgenes._stats.blocks import entry_owners, gene_sums
from svgenes._stats.tails import log_chi2_tail, log_f_tail
from svgenes._stats.tally import tally
from svgenes._types import Block, Columns, FloatArray, IntArray
from svgenes.methods import Genes, Info, Method, Section, UntestableSectionError, register
from svgenes.methods.domain._grouped_counts import GroupedCounts, depth_nodes
from svgenes.methods.domain._markers import by_domain, domains_of, fractions
from svgenes.methods.domain._tmm import tmm_factors

#: edgeR's addition to each spot's count in a fold change.
_PRIOR_COUNT = 0.125
#: The authors' gene filter, which here only chooses the genes that TMM looks at.
_MIN_COUNTS, _MIN_SPOTS = 20, 10


@dataclass(frozen=True, eq=False)
class _Depths:
    domains: IntArray
    nodes: FloatArray
    #: Spots x nodes, and its sum over each domain.
    weights: FloatArray
    spots: FloatArray
    mean: float


@register
@dataclass(frozen=True, kw_only=True)
class DESpace(Method):
    r"""DESpace: does a gene's rate differ between domains?

    Counts are negative binomial with mean :math:`N e^{\beta_\text{domain}}`, for depth :math:`N`, and a Cox-Reid
    dispersion. The overall test is the likelihood ratio against a single rate, and a domain's test that of the domain
    against all the others pooled. For the p-value, the ratio is divided by Bartlett's factor, and by the residual
    variance where that exceeds the model's.

    ``score`` is the overall likelihood ratio, or by domain its root with the sign of the change. ``effect`` is the
    log2 fold change of the domain in which the gene is highest.

    Parameters
    ----------
    tmm
        Scale depths by edgeR's TMM factors, as the authors do. On sparse counts they make markers out of nothing.
    """

    tmm: bool = False

    info: ClassVar[Info] = Info(
        key="despace",
        name="DESpace",
        category="domain",
        family="regression",
        test="fixed effect",
        null="Expression per unit of depth is the same in every domain",
        citation="Cai, Robinson and Tiberi (2024), Bioinformatics 40:btae027",
        effect="Log2 fold change of a domain over the rest",
        needs_counts=True,
    )

    def __post_init__(self) -> None:
        self.require_choice("tmm", (False, True))

    def survey(self, section: Section, genes: Genes) -> FloatArray:
        domains_of(section)
        # Where the totals mislead, TMM gives the published score and the reference depth the calls.
        if not self.tmm or section.depth_source in {"reference", "adjusted"}:
            return section.depth
        if section.depth_source != "auto":
            raise UntestableSectionError(
                f'tmm=True sets the depth; it needs size_factors="auto" and at least {LEAST_GENES_FOR_DEPTH} genes'
            )
        blocks = list(genes.map(_well_counted, genes.n_nonzero >= _MIN_SPOTS))
        counts = sparse.hstack([sparse.csc_array((section.n_spots, 0)), *blocks], format="csr")
        depth = counts.sum(axis=1)
        if not depth.any():
            raise UntestableSectionError(f"tmm=True needs genes with {_MIN_COUNTS} counts in {_MIN_SPOTS} spots")
        filled = depth > 0
        depth[filled] *= tmm_factors(counts[filled])
        return np.where(filled, depth, section.depth)

    def prepare(self, section: Section, survey: FloatArray) -> _Depths:
        domains, (nodes, weights) = domains_of(section), depth_nodes(survey)
        spots = np.column_stack([np.bincount(domains, column) for column in weights.T])
        return _Depths(domains, nodes, weights, spots, float(survey.mean()))

    def score(self, state: _Depths, block: Block) -> Columns:
        domains, n_genes, n_domains = state.domains, block.shape[1], len(state.spots)
        inside = GroupedCounts(state.nodes, state.spots, by_domain(block, domains, block.data, state.weights))
        values = tally(entry_owners(block), block.data, n_genes)[0]
        dispersion = inside.cox_reid_dispersion(values)
        (rate, own), (other_rate, other), (one_rate, null) = (
            groups.fit(dispersion) for groups in (inside, inside.others(), inside.pooled())
        )
        overall = np.maximum(2 * (own.sum(axis=1) - null[:, 0]), 0)
        ratio = np.maximum(2 * (own + other - null), 0)

        residual_df = len(domains) - n_domains
        squares = inside.squared_scores(by_domain(block, domains, block.data**2, state.weights), rate, dispersion)
        scale = np.maximum(squares.sum(axis=1) / inside.information(rate, dispersion).sum(axis=1), 1)
        expected = inside.information(one_rate, dispersion) / scale[:, None]
        sides = np.stack([expected, expected.sum(axis=1, keepdims=True) - expected], axis=-1)
        log_p = log_f_tail(overall / (scale * _bartlett(expected) * (n_domains - 1)), n_domains - 1, residual_df)
        half = log_f_tail(ratio / (scale[:, None] * _bartlett(sides)), 1, residual_df) - np.log(2)

        prior = _PRIOR_COUNT / state.mean
        change = np.log2((rate + prior) / (other_rate + prior))
        return {
            "score": overall,
            "log_pval": log_p,
            "effect": change.max(axis=1),
            "pval_published": np.exp(log_chi2_tail(overall, n_domains - 1)),
            "dispersion": dispersion,
            "group_score": np.sign(change) * np.sqrt(ratio),
            "group_log_pval": np.where(change > 0, half, np.log1p(-np.exp(half))),
            "group_effect": change,
            "group_pval_published": np.exp(log_chi2_tail(ratio, 1)),
            "group_log2_fold_change": change,
            **fractions(block, domains),
        }


def _well_counted(block: Block) -> Block:
    return block[:, gene_sums(block) >= _MIN_COUNTS]


def _bartlett(expected: FloatArray) -> FloatArray:
    """Williams' estimate of a likelihood ratio's mean over its degrees of freedom, from each group's information."""
    inverse = 1 / np.maximum(expected, 0.5)  # The expansion overshoots in groups that are mostly empty.
    excess = inverse.sum(axis=-1) - 1 / np.maximum(expected.sum(axis=-1), 0.5)
    return 1 + excess / (6 * (expected.shape[-1] - 1))
