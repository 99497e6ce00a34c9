"""SPADE."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from svgenes._stats.blocks import capped_above, entry_owners, with_values
from svgenes._stats.centred import Centred
from svgenes._stats.linear_forms import linear_test
from svgenes._stats.moderation import moderate_variances
from svgenes._stats.multiple import benjamini_hochberg
from svgenes._stats.tails import log_chi2_tail, log_f_tail
from svgenes._types import Array, Block, Columns, FloatArray
from svgenes.methods import Info, Method, Section, UntestableSectionError, register
from svgenes.methods._fits import Read, Rows
from svgenes.methods._sharing import shared_by_both_runs
from svgenes.methods._status import varying
from svgenes.methods.kernel_free._image_features import PATCH_SIDE, Network, cut_patches
from svgenes.methods.kernel_free._projection import ProjectionNull

_LARGEST_Z = 10
_PATCHES_AT_A_TIME = 64


@dataclass(frozen=True, eq=False)
class _Design:
    section: Section
    #: Spots x principal components, and the same with unit length.
    components: FloatArray
    basis: FloatArray
    null: ProjectionNull

    @property
    def df(self) -> int:
        return self.basis.shape[0] - self.basis.shape[1] - 1


@register
@dataclass(frozen=True, kw_only=True)
class Spade(Method):
    r"""SPADE: does expression follow the look of the tissue?

    A pretrained network turns the image patch around each spot into 512 features. Each gene, log-normalised,
    standardised and capped at 10, is regressed on their leading principal components, with limma's moderated variance
    :math:`\tilde s^2`. ``score`` is the moderated :math:`F = \beta^T V^{-1} \beta / (q \tilde s^2)` of all :math:`q`
    components, and ``effect`` the share of variance that they explain. ``pval`` is limma's, or the tail under shuffling
    where a sparse gene meets skewed components and makes that the larger.

    Parameters
    ----------
    features_key
        An ``obsm`` entry or ``obs`` column of the user's own features, which replace the image and the network.
    n_components
        The number of principal components. By default 2 for an image, and the user's features up to 10.
    model
        A timm VGG or ResNet-18/34: its name on the Hugging Face Hub, or a folder that holds its files.
    patch_size
        The side of a patch in the image's pixels: 32, or a multiple that is averaged down to 32.
    """

    features_key: str | None = None
    n_components: int | None = None
    model: str = "timm/vgg16.tv_in1k"
    patch_size: int = PATCH_SIDE

    info: ClassVar[Info] = Info(
        key="spade",
        name="SPADE",
        family="kernel-free",
        test="fixed effect",
        null="Normalised expression is unrelated to the image components",
        citation="Bae et al. (2021), Nucleic Acids Research 49",
        effect="Share of variance explained by the image components",
        pools_genes=True,
        depth_lingers=True,
    )

    def __post_init__(self) -> None:
        self.require_number("n_components", whole=True)
        self.require_choice("patch_size", range(PATCH_SIDE, 9 * PATCH_SIDE, PATCH_SIDE))
        if self.features_key is not None and (self.model, self.patch_size) != (Spade.model, Spade.patch_size):
            raise ValueError("model and patch_size do not apply to features_key, which replaces the image.")

    @property
    def needs_histology(self) -> bool:
        return self.features_key is None

    def _image_features(self, section: Section) -> FloatArray:
        assert section.histology is not None
        pixels, centres = section.histology.pixels, np.round(section.histology.positions).astype(np.int64)
        outside = ((centres < 0) | (centres > pixels.shape[:2])).any(axis=1)
        if outside.mean() > 0.1:
            raise UntestableSectionError(f"{outside.sum()} of {section.n_spots} spots lie outside the tissue image")
        network, step = Network.load(self.model), self.patch_size // PATCH_SIDE
        batches = np.split(centres, np.arange(_PATCHES_AT_A_TIME, len(centres), _PATCHES_AT_A_TIME))
        return np.vstack(section.map(lambda batch: network.features(cut_patches(pixels, batch, step)), batches))

    @shared_by_both_runs
    def prepare(self, section: Section, survey: None) -> _Design:
        features = self._image_features(section) if self.needs_histology else section.inputs["features_key"]
        if (self.n_components or 0) > features.shape[1]:
            raise ValueError(f"n_components={self.n_components} is more than the {features.shape[1]} features.")
        components = _principal_components(features, self.n_components or (2 if self.needs_histology else 10))
        if not components.size:
            raise UntestableSectionError("the features are the same in every spot")
        if section.n_spots <= 2 * (components.shape[1] + 1):
            raise UntestableSectionError("too many components for the number of spots")
        basis = components / np.linalg.norm(components, axis=0)
        return _Design(section, components, basis, ProjectionNull.of(basis))

    def score(self, state: _Design, block: Block) -> Columns:
        block = state.section.normalised(block)
        genes = Centred.of(block)
        # Zeros stay as they are, since the intercept takes up the mean.
        block = capped_above(block, genes.mean + _LARGEST_Z * genes.sd)
        block = with_values(block, block.data / genes.sd[entry_owners(block)])
        projections, scaled = block.T @ state.basis, Centred.of(block)
        explained = np.vecdot(projections, projections)
        share = explained / scaled.squares
        log_p, is_regular = state.null.log_tail(share, scaled)
        sums = scaled.power_sums
        each = [linear_test(*pair, sums[2], sums[3])[2] for pair in zip(projections.T, state.basis.T)]
        return {
            "score": explained,
            "effect": share,
            "status": varying(genes),
            "_projections": projections,
            "_variance": np.maximum(scaled.squares - explained, 0) / state.df,
            "_least_log_pval": np.where(is_regular, -np.inf, log_p),
            "_least_by_component": np.where(is_regular, -np.inf, each).T,
        }

    def finish(self, state: _Design, columns: Columns) -> Columns:
        q = state.basis.shape[1]
        moderated = moderate_variances(columns["_variance"], state.df)
        t = columns["_projections"] / np.sqrt(np.maximum(moderated.variances, 1e-16))[:, None]
        f, df = (t**2).mean(axis=1), state.df + moderated.prior_df
        published = _log_moderated_tail(f, q, df)
        each = np.exp(np.maximum(_log_moderated_tail(t**2, 1, df), columns["_least_by_component"]))
        return {
            "score": f,
            "effect": columns["effect"],
            "log_pval": np.maximum(published, columns["_least_log_pval"]),
            "pval_published": np.exp(published),
            **{f"t_pc{number}": column for number, column in enumerate(t.T, start=1)},
            **{f"pval_pc{number}": column for number, column in enumerate(each.T, start=1)},
        }

    def explain(self, state: _Design, results: Columns, read: Read) -> dict[str, list[Rows]]:
        genes = np.flatnonzero(np.isfinite(results["score"]))
        parts: list[Rows] = []
        for name in self.describe(state):
            order = genes[np.argsort(-np.abs(results[f"t_{name}"][genes]), kind="stable")]
            t, pval = results[f"t_{name}"][order], results[f"pval_{name}"][order]
            parts.append(
                {"component": name, "gene": order, "t": t, "pval": pval, "padj": benjamini_hochberg(np.log(pval))}
            )
        return {"components": parts}

    def describe(self, state: _Design) -> dict[str, str | float | Array]:
        return {f"pc{number}": column for number, column in enumerate(state.components.T, start=1)}


def _log_moderated_tail(f: FloatArray, q: int, df: float) -> FloatArray:
    return log_f_tail(f, q, df) if np.isfinite(df) else log_chi2_tail(q * f, q)


def _principal_components(features: FloatArray, most: int) -> FloatArray:
    """Centred and unscaled, each with the sign that makes its largest loading positive."""
    centred = features - features[0].astype(float)
    centred -= centred.mean(axis=0)
    variances, loadings = np.linalg.eigh(centred.T @ centred)
    loadings = loadings[:, variances > 1e-13 * variances[-1]][:, ::-1][:, :most]
    return centred @ (loadings * np.sign(loadings[np.abs(loadings).argmax(axis=0), np.arange(loadings.shape[1])]))
