"""SMASH."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from svgenes._space.gaps import close_gaps
from svgenes._space.kernels import COSINE, GAUSSIAN, Kernel
from svgenes._space.order import distinct_rows
from svgenes._stats import permutation_moments as moments
from svgenes._stats.centred import Centred
from svgenes._stats.multiple import cauchy
from svgenes._stats.quadratic import Null
from svgenes._stats.tails import log_chi2_tail
from svgenes._types import Block, Columns, FloatArray
from svgenes.methods import Genes, Info, Method, Section, register
from svgenes.methods._status import varying
from svgenes.methods.nonparametric._all_pairs import MOST_EXACT_SPOTS, KernelBank, kernel_bank
from svgenes.methods.nonparametric.sparkx import Features, SparkX

_N_LENGTHS = 10


@dataclass(frozen=True)
class _Linear:
    features: Features
    #: For each feature matrix, the residual share of variance, pooled over genes.
    residual: FloatArray


@dataclass(frozen=True)
class _Kernels:
    linear: _Linear
    bank: KernelBank
    #: Of each centred kernel and of its square.
    traces: FloatArray
    square_traces: FloatArray
    #: By kernel; those that link almost no spots are left out.
    nulls: dict[int, Null]


@register
@dataclass(frozen=True, kw_only=True)
class SMASH(Method):
    r"""SMASH: SPARK-X's eleven tests, joined with twenty tests of distance kernels.

    For a standardised gene :math:`z`, each kernel test refers :math:`z'Kz` to a gamma distribution, with
    :math:`K` the centred :math:`\exp(-d^2 / 2l^2)` or :math:`\cos(2 \pi d / l)` at ten lengths :math:`l`. With
    :math:`A` the Cauchy combination of SPARK-X's ten transformed tests, and :math:`B` 21 times the least p-value of the
    others, the published p-value is :math:`2 \min(A, B)`.

    ``score`` is :math:`-\log_{10}` of that, not capped, and ``effect`` SPARK-X's. ``pval`` is the Cauchy combination of
    all the tests, with the kernel tests referred to their moments under shuffling.
    """

    info: ClassVar[Info] = Info(
        key="smash",
        name="SMASH",
        family="non-parametric kernel",
        test="dependence",
        null="Raw counts are independent of position",
        citation="Seal, Bitler and Ghosh (2023), PLoS Genetics 19:e1010983",
        effect=SparkX.info.effect,
        adjusts_depth=False,
        rotation_invariant=False,
    )

    def survey(self, section: Section, genes: Genes) -> _Linear:
        features = SparkX().prepare(section, None)
        shares = [np.empty((0, len(features.names))), *genes.map(partial(_varying_shares, features))]
        explained = np.vstack(shares)
        return _Linear(features, np.maximum(1 - explained.sum(axis=0) / max(len(explained), 1), 1e-12))

    def prepare(self, section: Section, survey: _Linear) -> _Kernels:
        return _Kernels(survey, *section.once("kernels", partial(self._kernels, section)))

    def block_size(self, section: Section) -> int:
        return int(np.clip(2**22 // section.n_spots, 1, 256))

    def _kernels(self, section: Section) -> tuple[KernelBank, FloatArray, FloatArray, dict[int, Null]]:
        coords = close_gaps(section.coords)
        shortest, longest = _distance_range(coords, section.n_jobs)
        lengths = np.geomspace(shortest / 2, 2 * longest, _N_LENGTHS)
        bank = kernel_bank(
            coords, [partial(_at_length, shape, length) for shape in (GAUSSIAN, COSINE) for length in lengths]
        )
        traces, square_traces, nulls = zip(*section.map(bank.null, range(2 * _N_LENGTHS)))
        # If it hardly varies for a normal gene, a form hangs on a few pairs, and no three moments describe it.
        n = section.n_spots
        usable = {k: null for k, null in enumerate(nulls) if moments.evaluate_normal(null.variance, n) > 0.2 * n}
        return bank, np.array(traces), np.array(square_traces), usable

    def score(self, state: _Kernels, block: Block) -> Columns:
        features, n = state.linear.features, block.shape[0]
        block = features.section.raw(block)
        genes = Centred.of(block)
        shares, df = _shares(features, block, genes), features.df
        forms = state.bank.centred_forms(block, genes.mean)

        linear = log_chi2_tail(n * shares / state.linear.residual, df)
        ratio = state.traces / state.square_traces
        kernels = log_chi2_tail(n * forms / genes.squares[:, None] * ratio, state.traces * ratio)
        transformed = cauchy(linear[:, 1:], largest_p=1 - 1e-15)
        least = np.log(21) + np.fmin(linear[:, 0], np.fmin.reduce(kernels, axis=1))
        published = np.log(2) + np.fmin(transformed, least)

        valid = [null.log_tail(forms[:, kernel], genes) for kernel, null in state.nulls.items()]
        return {
            "score": -published / np.log(10),
            "log_pval": cauchy(np.column_stack([log_chi2_tail(n * shares, df), *valid])),
            "effect": shares.max(axis=1),
            "status": varying(genes),
            "pval_published": np.exp(np.minimum(published, 0)),
        }


def _shares(features: Features, block: Block, genes: Centred) -> FloatArray:
    """Genes x feature matrices: the share of variance explained."""
    return features.explained(block)[:, 1:] / genes.squares[:, None]


def _varying_shares(features: Features, block: Block) -> FloatArray:
    block = features.section.raw(block)
    genes = Centred.of(block)
    return _shares(features, block, genes)[~genes.is_constant]


def _distance_range(coords: FloatArray, n_jobs: int) -> tuple[float, float]:
    """The least distance between spots that do not coincide, and the greatest."""
    places = distinct_rows(coords)[0]
    ends = places
    if len(places) > MOST_EXACT_SPOTS:
        # The farthest pair, or one nearly as far apart, is among the extremes in these directions.
        directions = np.random.default_rng(0).normal(size=(200, coords.shape[1]))
        ends = places[[(places @ direction).argmax() for direction in directions]]
    longest = cdist(ends, ends).max()
    nearest = KDTree(places, balanced_tree=False).query(places, [2], workers=n_jobs)[0]
    return nearest.min(where=nearest > 1e-9 * longest, initial=longest), longest


def _at_length(kernel: Kernel, length: float, distances: FloatArray) -> FloatArray:
    return kernel.function((distances / length) ** 2)
