"""The multiscale model's test for the markers of given domains."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from scipy import sparse

from svgenes._stats.blocks import with_values
from svgenes._stats.by_label import label_sums
from svgenes._stats.multiple import simes
from svgenes._types import Array, Block, BoolArray, Columns, FloatArray, IntArray
from svgenes.methods import Genes, Info, Method, Section, UntestableSectionError, register, status_where
from svgenes.methods.multiscale._controls import ControlPatterns, log_tail
from svgenes.methods.multiscale._depth import estimate_depth
from svgenes.methods.multiscale._noise import Depth, Noise, gene_status, unshrunk, weights_and_variances
from svgenes.methods.multiscale._residuals import ResidualModel, weighted_basis

_MIN_SPOTS = 3
_PSEUDOCOUNT = 0.5


@dataclass(frozen=True, eq=False)
class _Contrasts:
    """For one class of genes, each domain's indicator g with the covariates projected out."""

    model: ResidualModel
    #: Covariates x domains.
    loadings: FloatArray
    #: The sums of v g**2 and v g**3, as shares of those of v (1 - h) and v.
    second: FloatArray
    third: FloatArray
    #: The sum of v g**2 itself, which is what one more count per spot adds to the statistic.
    response: FloatArray
    #: Spots x domains, whose sum times r**2 is the variance when the noise follows the covariates; None without any.
    uneven: FloatArray | None

    @classmethod
    def of(cls, domains: IntArray, depth: Depth, number: int, order: IntArray) -> "_Contrasts":
        weights, variance = weights_and_variances(depth, number)
        basis = weighted_basis(variance, depth.covariates)
        leverage = variance * np.vecdot(basis, basis)
        loadings = (sparse.csr_array((variance, (domains, np.arange(len(domains))))) @ basis).T
        third, noise_loadings = np.empty(loadings.shape[1]), np.empty_like(loadings)
        for domain, own in enumerate(loadings.T):
            contrast = (domains == domain) - basis @ own
            squares = variance * contrast * contrast
            third[domain], noise_loadings[:, domain] = squares @ contrast, squares @ basis
        second = noise_loadings[0] / basis[0, 0] / (variance @ (1 - leverage))
        uneven = unshrunk(basis @ noise_loadings, leverage) if basis.shape[1] > 1 else None
        model = ResidualModel.of(weights, basis, variance[None, order].astype(np.float32), order)
        return cls(model, loadings, second, third / variance.sum(), noise_loadings[0] / basis[0, 0], uneven)


@dataclass(frozen=True, eq=False)
class _Domains:
    labels: IntArray
    noise: Noise
    classes: list[_Contrasts]
    status: Array
    #: Per domain, its spots and the sum of their size factors.
    n_spots: IntArray
    sizes: FloatArray
    kind: str
    controls: ControlPatterns | None = None

    def statistics(self, block: Block) -> tuple[FloatArray, BoolArray]:
        """Stack genes x domains of z, of z corrected for continuity, its skewness and the excess that gives z = 1.

        Also return which genes have no residuals.
        """
        n_genes, n_domains = block.shape[1], len(self.sizes)
        found, is_flat = np.empty((4, n_genes, n_domains)), np.empty(n_genes, bool)
        for number, genes in self.noise.classes(block):
            contrasts = self.classes[number]
            residuals = contrasts.model.residuals(block, genes)
            sums = label_sums(self.labels, n_domains, residuals.sparse_part())
            sums -= residuals.coefficients @ contrasts.loadings
            m2, m3 = residuals.powers.T[:2, :, None]
            variance = m2 * contrasts.second
            skewness = m3 * contrasts.third / variance**1.5
            if contrasts.uneven is not None:
                variance = np.maximum(variance, contrasts.model.sums(residuals, contrasts.uneven, 2))
            deviation = np.sqrt(variance)
            # The sum moves in steps of about m3 / m2: one count of a sparse gene, or one outlier.
            corrected = (sums - np.abs(m3) / m2 / 2) / deviation
            found[:, genes] = sums / deviation, corrected, skewness, deviation / contrasts.response
            is_flat[genes] = residuals.is_flat
        return found, is_flat


@register
@dataclass(frozen=True, kw_only=True)
class MultiscaleDomain(Method):
    r"""Domain markers under the multiscale model: is a gene higher in a domain than in the rest of the section?

    The statistic is the sum of a gene's score residuals over the domain, :math:`U = \sum_{i \in D} r_i`. Its upper
    tail comes from its first three null cumulants, with a continuity correction that keeps it valid for sparse genes
    and small domains. A gene's p-value joins its domains by Simes' rule.

    ``score`` is :math:`-\log_{10} p`, and ``effect`` the log2 fold change: for a gene, that of its best domain.
    """

    info: ClassVar[Info] = Info(
        key="multiscale",
        name="Multiscale",
        category="domain",
        family="multiscale",
        test="fixed effect",
        null="Expression is no higher in a domain than outside it, given depth and covariates",
        citation="This package",
        effect="Log2 fold change of the domain over the rest",
        prefers_counts=True,
        covariates=True,
    )

    def survey(self, section: Section, genes: Genes) -> tuple[IntArray, Depth]:
        if len(section.groups) < 2:
            raise UntestableSectionError("there is only one domain")
        assert section.domains is not None
        order = section.turned[1]
        order = order[np.argsort(section.domains[order], kind="stable")]
        return order, estimate_depth(section, genes)

    def prepare(self, section: Section, survey: tuple[IntArray, Depth]) -> _Domains:
        assert section.domains is not None
        (order, depth), labels = survey, section.domains.astype(np.int32)
        noise, n_spots = Noise.of(depth), np.bincount(labels)
        classes = section.map(lambda number: _Contrasts.of(labels, depth, number, order), range(noise.n_classes))
        status = status_where(
            (np.minimum(n_spots, len(labels) - n_spots) < _MIN_SPOTS, f"fewer than {_MIN_SPOTS} spots on one side"),
            (classes[0].second < 1e-8 * n_spots / len(labels), "the covariates explain the domain"),
        )
        if (status != "ok").all():
            raise UntestableSectionError(status[np.argmax(n_spots)])
        state = _Domains(labels, noise, classes, status, n_spots, np.bincount(labels, depth.size), section.kind)
        if depth.controls is None or not depth.controls.nnz:
            return state
        _, z, skewness, error = state.statistics(depth.controls[:, np.diff(depth.controls.indptr) > 0])[0]
        return replace(state, controls=ControlPatterns.of(z, skewness, error, depth.controls.shape[1]))

    def score(self, state: _Domains, block: Block) -> Columns:
        (n_spots, n_genes), n_domains = block.shape, len(state.sizes)
        (z, corrected, skewness, error), is_flat = state.statistics(block)
        log_p = log_tail(corrected, skewness, error, state.controls)
        log_p[:, state.status != "ok"] = np.nan

        change = _log2_fold_change(state, label_sums(state.labels, n_domains, block))
        detected = label_sums(state.labels, n_domains, with_values(block, (block.data > 0).astype(float)))
        joined, best = simes(log_p), np.nan_to_num(log_p, nan=np.inf).argmin(axis=1)
        return {
            "score": -joined / np.log(10),
            "log_pval": joined,
            "effect": change[np.arange(n_genes), best],
            "status": gene_status(block, is_flat),
            "group_score": -log_p / np.log(10),
            "group_log_pval": log_p,
            "group_effect": change,
            "group_status": np.broadcast_to(state.status, log_p.shape),
            "group_z": z,
            "group_log2_fold_change": change,
            "group_fraction_in": detected / state.n_spots,
            "group_fraction_out": (detected.sum(axis=1, keepdims=True) - detected) / (n_spots - state.n_spots),
        }


def _log2_fold_change(state: _Domains, inside: FloatArray) -> FloatArray:
    """Of amounts per unit of depth. Residuals have no ratio, and give the difference of their means."""
    total, size_outside = inside.sum(axis=1, keepdims=True), state.sizes.sum() - state.sizes
    if state.kind in {"log", "residuals", "scores"}:
        return (inside / state.sizes - (total - inside) / size_outside) / (np.log(2) if state.kind == "log" else 1)
    mean = total / state.sizes.sum()
    above = (inside + _PSEUDOCOUNT) / (mean * state.sizes + _PSEUDOCOUNT)
    return np.log2(above * (mean * size_outside + _PSEUDOCOUNT) / (total - inside + _PSEUDOCOUNT))
