"""SVCA."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
from scipy import special

from svgenes._space.sites import Sites
from svgenes._stats.spectrum import EXACT_SPOTS
from svgenes._types import Block, Columns, FloatArray
from svgenes.methods import Genes, Info, Method, Section, UntestableSectionError, register
from svgenes.methods.gaussian_process._naivede import Stabiliser
from svgenes.methods.gaussian_process._scales import MAX_SPOTS, Scales, at_best, credible, sites_of, status_of
from svgenes.methods.gaussian_process._variance_components import Components, Intrinsic

_LEAST_RANKED_SHARE = 0.1
_TERMS = ("intrinsic", "environmental", "interactions", "noise")


@dataclass(frozen=True)
class _Survey:
    sites: Sites
    stabiliser: Stabiliser
    intrinsic: Intrinsic


@dataclass(frozen=True)
class _State(_Survey):
    scales: Scales
    models: list[Components]


@register
@dataclass(frozen=True, kw_only=True)
class Svca(Method):
    r"""SVCA: a gene's variance, split into intrinsic, environmental and interaction effects and noise.

    The gene's normal scores have covariance :math:`a F F^T + b E + c Z F F^T Z + d I`. :math:`F` holds all other
    genes, :math:`E = \exp(-d^2 / 2 l^2)`, and :math:`Z` is :math:`E` with a zero diagonal. Ten lengths are tried.

    ``score`` is the log-likelihood ratio against the model without spatial terms, and ``effect`` the share of the
    variance that these two terms hold.

    Parameters
    ----------
    n_components
        The number of principal components that stand for the other genes.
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
        max_spots=MAX_SPOTS,
    )

    def __post_init__(self) -> None:
        self.require_number("n_components", whole=True, at_most=500)

    def block_size(self, section: Section) -> int:
        return int(np.clip(2**20 // section.n_spots, 8, 128))

    def survey(self, section: Section, genes: Genes) -> _Survey:
        sites = sites_of(section)
        log_depth = np.log(sites.averaging @ section.depth)
        stabiliser = Stabiliser.of(section, genes, sites.values, log_depth[:, None])
        log_depth -= log_depth.mean()

        # Subspace iteration on F F', of which log depth is one more column; one exact pass on a small section.
        exact, shape = len(sites) <= EXACT_SPOTS, (len(sites), self.n_components + 20)
        image = np.eye(len(sites)) if exact else np.random.default_rng(0).standard_normal(shape)
        for _ in range(1 if exact else 4):
            basis = image if exact else np.linalg.qr(image)[0]
            image, total = np.outer(log_depth, log_depth @ basis), log_depth @ log_depth
            for product, squares in genes.map(partial(_covariance_times, sites, stabiliser, basis)):
                image, total = image + product, total + squares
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
        scales = Scales.of(section, survey.sites.coords)
        models = section.map(partial(Components.of, survey.intrinsic), [model.spectrum for model in scales.models])
        return _State(survey.sites, survey.stabiliser, survey.intrinsic, scales, models)

    def score(self, state: _State, block: Block) -> Columns:
        values = state.sites.values(block)
        features = state.stabiliser.residuals(values)
        # Regression puts a gene's zeros in the order of depth. The ranks of a gene that is mostly zero would be those
        # of depth, and so would its pattern.
        ranked = np.count_nonzero(values, axis=1) >= _LEAST_RANKED_SHARE * len(state.sites)
        genes = state.intrinsic.targets(features, ranked, _normal_scores(features[ranked]))
        log_ratio, variances, null_ratio = map(np.array, zip(*(model.fit(genes) for model in state.models)))
        shares = np.concatenate([variances, np.ones_like(variances[..., :1])], axis=2)
        shares /= shares.sum(axis=2, keepdims=True)
        found = {"llr": log_ratio, "length": state.scales.lengths, **dict(zip(_TERMS, shares.transpose(2, 0, 1)))}
        best = at_best(found, log_ratio)
        spatial = best["environmental"] + best["interactions"]
        log_p = state.scales.score_test(state.intrinsic.residuals(genes, null_ratio[0]))
        return {
            "score": credible(best["llr"], log_p, slack=25),
            "log_pval": log_p,
            "llr": best["llr"],
            "effect": spatial,
            "status": status_of(features, values),
            "length_scale": np.where(spatial > 0, best["length"], np.nan),
            **{term: best[term] for term in _TERMS},
        }


def _covariance_times(
    sites: Sites, stabiliser: Stabiliser, basis: FloatArray, block: Block
) -> tuple[FloatArray, float]:
    features = stabiliser.residuals(sites.values(block))
    return features.T @ (features @ basis), float(np.vdot(features, features))


def _normal_scores(values: FloatArray) -> FloatArray:
    from scipy.stats import rankdata  # Slow to import.

    # Rounded, so that equal counts at equal depths stay tied.
    ranks = rankdata(np.round(values / np.ptp(values, axis=1, keepdims=True), 12), axis=1)
    return special.ndtri(ranks / (ranks.max(axis=1, keepdims=True) + 1))
