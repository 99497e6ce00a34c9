"""SVCA."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
from scipy import special

from svgenes._runtime.jit import kernel
from svgenes._space.sites import Sites
from svgenes._stats.blocks import gene_sums, with_values
from svgenes._stats.panels import WIDTH, Panels, sum_rows
from svgenes._stats.spectrum import EXACT_SPOTS
from svgenes._stats.split import Split
from svgenes._types import Block, BoolArray, Columns, FloatArray, IntArray
from svgenes.methods import Genes, Info, Section, UntestableSectionError, register
from svgenes.methods.gaussian_process._naivede import Stabiliser
from svgenes.methods.gaussian_process._scales import (
    Examined,
    Scales,
    SiteMethod,
    at_best,
    centred,
    credible,
    status_of,
)
from svgenes.methods.gaussian_process._single_terms import SingleTerms
from svgenes.methods.gaussian_process._variance_components import Components, Intrinsic, Targets

_LEAST_RANKED_SHARE = 0.1
_TERMS = ("intrinsic", "environmental", "interactions", "noise")
#: With more genes than this, the whole model is fitted only to those whose first approximation to the ratio is at least
#: ``_LEAST_REFINED``; and at two lengths, or one if the second has less than the share ``_CLOSE`` of the first's.
_FEW_GENES = 1000
_LEAST_REFINED, _CLOSE = 3, 0.8


@dataclass(frozen=True)
class _Survey:
    sites: Sites
    stabiliser: Stabiliser
    intrinsic: Intrinsic


@dataclass(frozen=True)
class _State(_Survey):
    scales: Scales
    #: The stabiliser's shapes, and then F.
    shapes: FloatArray
    models: list[Components]
    #: Empty for few genes, where the whole model is fitted throughout.
    terms: list[SingleTerms]
    describes: bool


@register
@dataclass(frozen=True, kw_only=True)
class Svca(SiteMethod):
    r"""SVCA: a gene's variance, split into intrinsic, environmental and interaction effects and noise.

    The gene's normal scores have covariance :math:`a F F^T + b E + c Z F F^T Z + d I`. :math:`F` holds all other
    genes, :math:`E = \exp(-d^2 / 2 l^2)`, and :math:`Z` is :math:`E` with a zero diagonal. Ten lengths are tried.

    ``score`` is the log-likelihood ratio against the model without spatial terms, and ``effect`` the share of the
    variance that these two terms hold.

    Parameters
    ----------
    n_components
        The number of principal components that stand for the other genes.
    max_sites
        A larger section's spots are pooled, in equal numbers, into at most this many sites.
    """

    n_components: int = 40

    info: ClassVar[Info] = Info(
        key="svca",
        name="SVCA",
        family="Gaussian process",
        test="random effect",
        null="Expression, given the spot's other genes, is independent noise",
        citation="Arnol, Schapiro, Bodenmiller, Saez-Rodriguez and Stegle (2019), Cell Reports 29:202",
        effect="Share of the variance that is environmental or due to interactions",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_number("n_components", whole=True, at_most=500)

    def block_size(self, section: Section) -> int:
        # With many genes, few of a block's are fitted at any one length.
        return (
            min(super().block_size(section), 128) if section.n_genes <= _FEW_GENES else 2 * super().block_size(section)
        )

    def survey(self, section: Section, genes: Genes) -> _Survey:
        sites = self.sites_of(section)
        log_depth = np.log(sites.averaging @ section.depth)
        stabiliser = Stabiliser.of(section, genes, log_depth[:, None], sites.values)
        log_depth -= log_depth.mean()

        # Subspace iteration on F F', of which log depth is one more column; one exact pass on a small section.
        exact, shape = len(sites) <= EXACT_SPOTS, (len(sites), self.n_components + 20)
        image = np.eye(len(sites)) if exact else np.random.default_rng(0).standard_normal(shape)
        for _ in range(1 if exact else 4):
            basis = image if exact else np.linalg.qr(image)[0]
            image, total, summed = np.outer(log_depth, log_depth @ basis), log_depth @ log_depth, np.zeros(basis.shape)
            probes = None if exact else Panels.of([_off(stabiliser, basis)]).rows.reshape(-1, len(sites), WIDTH)
            for product, squares in genes.map(partial(_covariance_times, sites, stabiliser, probes)):
                summed, total = summed + product[:, : basis.shape[1]], total + squares
            image += summed if exact else _off(stabiliser, summed)
        values, vectors = np.linalg.eigh(basis.T @ image)
        n_kept = min(self.n_components, len(sites) - 1)
        values, vectors = values[-n_kept:], vectors[:, -n_kept:]
        # The other components are taken as equal, which makes them a part of the noise.
        floor = max(total - values.sum(), 0) / max(len(sites) - 1 - n_kept, 1)
        kept = values - floor > 1e-9 * total + 1e-20
        if not kept.any():
            raise UntestableSectionError("no gene varies, apart from depth")
        return _Survey(sites, stabiliser, Intrinsic.of(basis @ vectors[:, kept], values[kept] - floor, floor))

    def prepare(self, section: Section, survey: _Survey) -> _State:
        shapes = np.vstack([survey.stabiliser.shapes, survey.intrinsic.features.T])
        scales = Scales.of(section, survey.sites.coords, shapes)
        models = section.map(partial(Components.of, survey.intrinsic), [model.spectrum for model in scales.models])
        pairs = zip(scales.models, models) if section.n_genes > _FEW_GENES else ()
        terms = [SingleTerms.of(environment, whole, shapes) for environment, whole in pairs]
        return _State(
            survey.sites, survey.stabiliser, survey.intrinsic, scales, shapes, models, terms, section.purpose != "calls"
        )

    def score_sites(self, state: _State, values: Block) -> Columns:
        intrinsic, scales = state.intrinsic, state.scales
        features = state.stabiliser.residuals(values)
        # Regression puts a gene's zeros in the order of depth. The ranks of a gene that is mostly zero would be those
        # of depth, and so would its pattern.
        ranked = np.diff(values.indptr) >= _LEAST_RANKED_SHARE * len(state.sites)
        dense = features.of_genes(ranked).dense
        scores = _normal_scores(dense)
        genes = _targets(intrinsic, features, ranked, dense, scores)
        null_ratio, null_variance = intrinsic.fit(genes)
        effects, own = intrinsic.effects(genes, null_ratio)
        residuals = _combined(features, 1 + own[0], -effects[0], state.shapes)
        examined = scales.examine(residuals, fit=bool(state.terms))
        log_p = scales.score_test(examined)

        log_ratio, variances = np.zeros((10, len(features))), np.tile(null_variance[:, None], (10, 1, 3))
        refined = np.ones(log_ratio.shape, bool)
        if state.terms:
            # The residuals' products with the part of F that is the gene's own.
            left = genes.products[:, 1] + own[1] * genes.products[:, 0] - np.vecdot(effects[1], genes.feature_loadings)
            on_own = genes.direction * (genes.norm * left)[:, None]
            log_ratio, variances[..., 1:] = _approximate(state, residuals, examined, null_ratio, on_own)
            if ranked.any() and state.describes:
                left = scores + own[1, ranked, None] * dense - effects[1, ranked] @ intrinsic.features.T
                residuals = Split.of_dense(centred(left), state.shapes)
                examined = scales.examine(residuals, test=False)
                found = _approximate(state, residuals, examined, null_ratio[ranked], on_own[ranked])
                log_ratio[:, ranked], variances[:, ranked, 1:] = found
            second, highest = np.sort(log_ratio, axis=0)[-2:]
            refined = (
                (log_ratio >= np.maximum(second, _CLOSE * highest)) & (highest >= _LEAST_REFINED) & state.describes
            )
            log_ratio[~refined & refined.any(axis=0)] = -np.inf
        plain = _combined(features, np.ones(len(features)), 0 * effects[0], state.shapes)
        for number, (model, rotate, chosen) in enumerate(zip(state.models, scales.rotations, refined)):
            if chosen.any():
                differs = ranked[chosen]
                rotated = np.vstack([rotate(plain.of_genes(chosen)), model.spectrum.rotate(scores[chosen[ranked]])])
                row = np.where(differs, len(differs) + np.cumsum(differs) - 1, np.arange(len(differs)))
                log_ratio[number, chosen], variances[number, chosen] = model.fit(genes.of_genes(chosen), rotated, row)
        shares = np.concatenate([variances, np.ones_like(variances[..., :1])], axis=2)
        shares /= shares.sum(axis=2, keepdims=True)
        found = {"llr": log_ratio, "length": state.scales.lengths, **dict(zip(_TERMS, shares.transpose(2, 0, 1)))}
        best = at_best(found, log_ratio)
        spatial = best["environmental"] + best["interactions"]
        return {
            "score": credible(best["llr"], log_p, slack=25),
            "log_pval": log_p,
            "llr": best["llr"],
            "effect": spatial,
            "status": status_of(genes.products[:, 0], features.nonzero),
            "length_scale": np.where(spatial > 0, best["length"], np.nan),
            **{term: best[term] for term in _TERMS},
        }


def _approximate(
    state: _State, residuals: Split, examined: Examined, null_ratio: FloatArray, on_own: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """What :meth:`SingleTerms.fit` gives, with a first axis for the lengths."""
    grid = state.intrinsic.grid
    a_index = np.abs(np.log1p(null_ratio * grid.typical)[:, None] - grid.nodes).argmin(axis=1)
    fits = [
        terms.fit(profile, residuals, on_own, examined.genes.squares, a_index)
        for terms, profile in zip(state.terms, examined.profiles)
    ]
    return np.array([fit[0] for fit in fits]), np.array([fit[1] for fit in fits])


def _off(stabiliser: Stabiliser, columns: FloatArray) -> FloatArray:
    """Sites x columns, less what the stabiliser regresses out."""
    return columns - stabiliser.shapes.T @ (stabiliser.shapes @ columns)


def _covariance_times(
    sites: Sites, stabiliser: Stabiliser, panels: FloatArray | None, block: Block
) -> tuple[FloatArray, float]:
    """The features' cross-products, or those of their sparse parts times some panels; and their sum of squares."""
    features = stabiliser.residuals(sites.values(block))
    if panels is None:
        product = features.dense.T @ features.dense
    else:
        product = np.hstack([_there_and_back(*features.arrays, panel) for panel in panels])
    return product, float(_squares(features).sum())


@kernel
def _there_and_back(starts: IntArray, sites: IntArray, values: FloatArray, panel: FloatArray) -> FloatArray:
    image, loadings = np.zeros_like(panel), np.empty(WIDTH, np.float32)
    for gene in range(len(starts) - 1):
        first, end = np.int64(starts[gene]), np.int64(starts[gene + 1])
        sum_rows(loadings, panel, 0, sites, values, (first, end))
        for entry in range(first, end):
            site, value = sites[entry], np.float32(values[entry])
            for k in range(panel.shape[1]):
                image[site, k] += value * loadings[k]
    return image


def _squares(features: Split) -> FloatArray:
    """Each feature's sum of squares; its shapes are orthonormal."""
    whole = gene_sums(features.nonzero, features.nonzero.data**2)
    left = whole - np.vecdot(features.coefficients, features.coefficients)
    return np.where(left > 1e-13 * whole, left, 0)


def _targets(
    intrinsic: Intrinsic, features: Split, ranked: BoolArray, dense: FloatArray, scores: FloatArray
) -> Targets:
    """The ranked genes, whose features are ``dense``, have normal scores to explain; the others their features."""
    on_features = features.times(intrinsic.features)
    loadings, products = on_features.copy(), np.repeat(_squares(features)[:, None], 3, axis=1)
    loadings[ranked] = scores @ intrinsic.features
    products[ranked, 1:] = np.c_[np.vecdot(dense, scores), np.vecdot(scores, scores)]
    return intrinsic.targets(on_features, loadings, products)


def _combined(features: Split, multiples: FloatArray, effects: FloatArray, shapes: FloatArray) -> Split:
    """These multiples of the features, plus ``effects`` times F."""
    scaled = with_values(
        features.nonzero, features.nonzero.data * np.repeat(multiples, np.diff(features.nonzero.indptr))
    )
    return Split(scaled, np.hstack([multiples[:, None] * features.coefficients, effects]), shapes)


def _normal_scores(values: FloatArray) -> FloatArray:
    # Rounded, so that equal counts at equal depths stay tied.
    rounded = np.rint(values * (1e12 / np.ptp(values, axis=1, keepdims=True)))
    doubled = _doubled_ranks(rounded, np.argsort(rounded, axis=1))
    highest, untied = doubled.max(axis=1, keepdims=True), 2 * values.shape[1]
    scores = special.ndtri(np.arange(untied + 1) / (untied + 2))[doubled]
    others = highest[:, 0] != untied
    scores[others] = special.ndtri(doubled[others] / (highest[others] + 2))
    return scores


@kernel
def _doubled_ranks(values: FloatArray, order: IntArray) -> IntArray:
    """Twice the ranks along each row, from one; tied values share their mean rank."""
    doubled, n = np.empty_like(order), values.shape[1]
    for row in range(len(values)):
        first = 0
        for end in range(1, n + 1):
            if end == n or values[row, order[row, end]] != values[row, order[row, first]]:
                for place in range(first, end):
                    doubled[row, order[row, place]] = first + end + 1
                first = end
    return doubled
