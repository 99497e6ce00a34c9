"""SpaGCN's test of domain markers."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy import sparse

from svgenes._checks import require_number
from svgenes._stats.blocks import with_values
from svgenes._stats.multiple import simes
from svgenes._stats.tails import log_normal_tail
from svgenes._types import Array, Block, BoolArray, Columns, IntArray
from svgenes.methods import Info, Method, Section, register
from svgenes.methods._sharing import shared_by_both_runs
from svgenes.methods.domain._adjacent import adjacent_domains
from svgenes.methods.domain._markers import domains_of, fractions, means_in_and_out
from svgenes.methods.domain._meta_genes import meta_gene_weights
from svgenes.methods.domain._rank_sums import rank_sums


@dataclass(frozen=True, eq=False)
class _Comparisons:
    section: Section
    domains: IntArray
    #: Domains x domains: those that each is compared with.
    adjacent: BoolArray


@register
@dataclass(frozen=True, kw_only=True)
class SpaGCN(Method):
    r"""SpaGCN: is a gene higher in a domain than in the domains around it?

    Wilcoxon's test compares :math:`\ln(1 + \text{count})` in the :math:`n_1` spots of a domain with that in the
    :math:`n_2` spots of up to three adjacent ones. With :math:`R` the domain's sum of midranks and
    :math:`n = n_1 + n_2`,

    .. math:: z = \frac{R - n_1 (n + 1) / 2}{\sqrt{n_1 n_2 (n + 1) / 12}}.

    The p-value is one-sided and allows for ties. A significant marker must also pass three filters.

    ``score`` is the largest :math:`z` over domains, and ``effect`` that domain's log2 fold change.

    Parameters
    ----------
    min_fraction
        A marker is detected in more than this share of the domain's spots.
    min_fraction_ratio
        That share is more than this multiple of the adjacent domains'.
    min_fold_change
        The exponential of the difference in mean :math:`\ln(1 + \text{count})` exceeds this.
    n_meta_steps
        Build each domain's meta gene in at most this many steps (the authors take 3), into ``meta_gene_weight``.
    """

    min_fraction: float = 0.8
    min_fraction_ratio: float = 1.0
    min_fold_change: float = 1.5
    n_meta_steps: int | None = None

    info: ClassVar[Info] = Info(
        key="spagcn",
        name="SpaGCN",
        category="domain",
        family="regression",
        test="fixed effect",
        null="Raw counts are no higher in a domain than in the adjacent ones",
        citation="Hu et al. (2021), Nature Methods 18:1342",
        effect="Log2 fold change of a domain over the adjacent ones",
        adjusts_depth=False,
    )

    def __post_init__(self) -> None:
        for option, at_most in (("min_fraction", 1), ("min_fraction_ratio", np.inf), ("min_fold_change", np.inf)):
            if getattr(self, option) != 0:
                require_number(option, getattr(self, option), at_most=at_most)
        self.require_number("n_meta_steps", at_most=20, whole=True)

    @shared_by_both_runs
    def prepare(self, section: Section, survey: None) -> _Comparisons:
        domains = domains_of(section)
        return _Comparisons(section, domains, adjacent_domains(section.coords, domains))

    def block_size(self, section: Section) -> int:
        # Values that are all distinct need a table of spots x domains for each gene.
        return max(super().block_size(section) * 4 // max(len(section.groups), 4), 1)

    def score(self, state: _Comparisons, block: Block) -> Columns:
        section, domains, adjacent = state.section, state.domains, state.adjacent
        if section.depth_source != "auto":
            block = section.normalised(block)
        elif section.is_counts:
            block = with_values(block, np.log1p(block.data))
        test = rank_sums(block, domains, np.eye(len(adjacent), dtype=bool), adjacent)
        change = np.subtract(*means_in_and_out(block, domains, block.data, adjacent)) / np.log(2)
        detected = fractions(block, domains, adjacent)
        inside, outside = detected.values()
        passes = (inside > self.min_fraction) & (inside > self.min_fraction_ratio * outside)
        passes &= 2**change > self.min_fold_change
        best = np.arange(len(change)), test.z.argmax(axis=1)
        return {
            "score": test.z[best],
            "log_pval": simes(test.log_p),
            "effect": change[best],
            "group_score": test.z,
            "group_log_pval": test.log_p,
            "group_effect": change,
            "group_passes": passes,
            "group_pval_published": 2 * np.exp(log_normal_tail(np.abs(test.z))),
            "group_log2_fold_change": change,
            **detected,
            **(_kept_for_finish(block) if self.n_meta_steps else {}),
        }

    def finish(self, state: _Comparisons, columns: Columns) -> Columns:
        if not self.n_meta_steps:
            return columns
        starts = np.cumsum([0, *map(len, columns["_spots"])])
        values = sparse.csc_array(
            (np.concatenate(columns["_values"]), np.concatenate(columns["_spots"]), starts),
            shape=(len(state.domains), len(starts) - 1),
        )
        weights = [
            meta_gene_weights(values, state.domains == domain, first, self.n_meta_steps)
            for domain, first in enumerate(columns["group_score"].argmax(axis=0))
        ]
        return columns | {"group_meta_gene_weight": np.column_stack(weights)}

    def describe(self, state: _Comparisons) -> dict[str, str | float | Array]:
        names = np.array(state.section.groups)
        compared = (f"{name}: {', '.join(names[row])}" for name, row in zip(names, state.adjacent))
        return {"adjacent_domains": "; ".join(compared)}


def _kept_for_finish(block: Block) -> Columns:
    """Each gene's non-zeros, as a meta gene draws on all genes at once."""
    return {
        name: np.fromiter(np.split(array, block.indptr[1:-1]), object)
        for name, array in (("_spots", block.indices), ("_values", block.data))
    }
