"""SVCA."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from svgenes._space.sites import Sites
from svgenes._stats.blocks import with_values
from svgenes._stats.split import Rotation, Split
from svgenes._types import Block, BoolArray, Columns, FloatArray
from svgenes.methods import Genes, Info, Section, register
from svgenes.methods.gaussian_process._naivede import Stabiliser
from svgenes.methods.gaussian_process._normal_scores import normal_scores
from svgenes.methods.gaussian_process._other_genes import feature_squares, leading_components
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
    on_features: Rotation
    models: list[Components]
    #: Empty for few genes, where the whole model is fitted throughout.
    terms: list[SingleTerms]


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
            min(super().block_size(section), 128) if section.n_genes <= _FEW_GENES else 4 * super().block_size(section)
        )

    def survey(self, section: Section, genes: Genes) -> _Survey:
        sites = self.sites_of(section)
        log_depth = np.log(sites.averaging @ section.depth)
        stabiliser = Stabiliser.of(section, genes, log_depth[:, None], sites.values)
        log_depth -= log_depth.mean()

        return _Survey(sites, stabiliser, leading_components(genes, sites, stabiliser, log_depth, self.n_components))

    def prepare(self, section: Section, survey: _Survey) -> _State:
        shapes = np.vstack([survey.stabiliser.shapes, survey.intrinsic.features.T])
        scales = Scales.of(section, survey.sites.coords, shapes)
        is_many, spectra = section.n_genes > _FEW_GENES, [model.spectrum for model in scales.models]
        # With many genes, the second of two runs makes the test and nothing else.
        models = section.map(
            partial(Components.of, survey.intrinsic), [] if is_many and section.purpose == "calls" else spectra
        )
        pairs = zip(scales.models, models) if is_many else ()
        terms = section.map(lambda pair: SingleTerms.of(*pair, shapes), pairs)
        return _State(
            survey.sites,
            survey.stabiliser,
            survey.intrinsic,
            scales,
            shapes,
            Rotation.onto(survey.intrinsic.features, survey.stabiliser.shapes),
            models,
            terms,
        )

    def score_sites(self, state: _State, values: Block) -> Columns:
        intrinsic, scales = state.intrinsic, state.scales
        features = state.stabiliser.residuals(values)
        # Regression puts a gene's zeros in the order of depth. The ranks of a gene that is mostly zero would be those
        # of depth, and so would its pattern.
        ranked = np.diff(values.indptr) >= _LEAST_RANKED_SHARE * len(state.sites)
        dense = features.of_genes(ranked).dense
        scores = normal_scores(dense)
        genes = _targets(state, features, ranked, dense, scores)
        null_ratio, null_variance = intrinsic.fit(genes)
        effects, own = intrinsic.effects(genes, null_ratio)
        residuals = _combined(features, 1 + own[0], -effects[0], state.shapes)
        examined = scales.examine(residuals, fit=bool(state.terms))
        log_p, status = scales.score_test(examined), status_of(genes.products[:, 0], features.nonzero)
        if not state.models:
            return {"score": -log_p, "log_pval": log_p, "status": status}

        log_ratio, variances = np.zeros((10, len(features))), np.tile(null_variance[:, None], (10, 1, 3))
        refined = np.ones(log_ratio.shape, bool)
        if state.terms:
            # The residuals' products with the part of F that is the gene's own.
            left = genes.products[:, 1] + own[1] * genes.products[:, 0] - np.vecdot(effects[1], genes.feature_loadings)
            on_own = genes.direction * (genes.norm * left)[:, None]
            log_ratio, variances[..., 1:] = _approximate(state, residuals, examined, null_ratio, on_own)
            if ranked.any():
                left = scores + own[1, ranked, None] * dense - effects[1, ranked] @ intrinsic.features.T
                residuals = Split.of_dense(centred(left), state.shapes)
                examined = scales.examine(residuals, test=False)
                log_ratio[:, ranked], variances[:, ranked, 1:] = _approximate(
                    state, residuals, examined, null_ratio[ranked], on_own[ranked]
                )
            second, highest = np.sort(log_ratio, axis=0)[-2:]
            refined = (log_ratio >= np.maximum(second, _CLOSE * highest)) & (highest >= _LEAST_REFINED)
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
            "status": status,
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


def _targets(state: _State, features: Split, ranked: BoolArray, dense: FloatArray, scores: FloatArray) -> Targets:
    """The ranked genes, whose features are ``dense``, have normal scores to explain; the others their features."""
    intrinsic, on_features = state.intrinsic, state.on_features(features).astype(float)
    loadings, products = on_features.copy(), np.repeat(feature_squares(features)[:, None], 3, axis=1)
    loadings[ranked] = scores @ intrinsic.features
    products[ranked, 1:] = np.c_[np.vecdot(dense, scores), np.vecdot(scores, scores)]
    return intrinsic.targets(on_features, loadings, products)


def _combined(features: Split, multiples: FloatArray, effects: FloatArray, shapes: FloatArray) -> Split:
    """These multiples of the features, plus ``effects`` times F."""
    scaled = with_values(
        features.nonzero, features.nonzero.data * np.repeat(multiples, np.diff(features.nonzero.indptr))
    )
    return Split(scaled, np.hstack([multiples[:, None] * features.coefficients, effects]), shapes)
