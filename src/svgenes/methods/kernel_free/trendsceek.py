"""trendsceek."""

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np

from svgenes._space.neighbors import spot_spacing
from svgenes._space.pairs import Pattern
from svgenes._stats import permutation_moments as moments
from svgenes._stats.blocks import dense_genes, with_values
from svgenes._stats.centred import Centred
from svgenes._stats.linear_forms import linear_test
from svgenes._stats.multiple import cauchy
from svgenes._stats.quadratic import GraphForm, Null
from svgenes._stats.tails import log_normal_tail
from svgenes._types import Array, Block, Columns, FloatArray
from svgenes.methods import Genes, Info, Method, Section, ShuffledStatistic, register
from svgenes.methods._fits import Read, Rows, best_fits
from svgenes.methods._rescoring import by_rescoring
from svgenes.methods._status import varying
from svgenes.methods.kernel_free._point_pattern import point_pattern

CURVES = ("Emark", "Vmark", "markcorr", "markvario")
_FEWEST_REFERENCE_GENES = 10


@dataclass(frozen=True)
class _Ring:
    """The pairs at one radius, with weights that sum to one."""

    radius: float
    form: GraphForm
    #: Each spot's weight as the first of a pair, less the mean weight.
    shares: FloatArray
    products: Null
    differences: Null


@dataclass(frozen=True)
class _Rings:
    #: With size factors for its depth.
    section: Section
    rings: list[_Ring]


@register
@dataclass(frozen=True, kw_only=True)
class Trendsceek(Method):
    r"""trendsceek: do the values of pairs of spots depend on their distance?

    The marks are :math:`m = \log_{10}(1 + \text{count} / s)`, with DESeq2's size factors. With
    :math:`\langle\cdot\rangle` the mean over pairs at distance :math:`r`, with Ripley's edge weights, the curves are

    - Emark, :math:`\langle m_i \rangle`, and Vmark, :math:`\langle m_i^2 \rangle - \langle m_i \rangle^2`;
    - markcorr, :math:`\langle m_i m_j \rangle / \bar m^2`, and markvario, :math:`\langle (m_i - m_j)^2 \rangle / 2`.

    Each is compared with its exact moments under shuffling at each radius, and the p-values are joined by Cauchy
    combination. ``score`` is :math:`-\log_{10} p`, and ``effect`` the largest correlation of pairs at any radius.

    Parameters
    ----------
    standardize
        ``False`` ranks genes as the original does, by each curve's largest raw deviation over evenly spaced radii, so
        that the noisiest radius decides. The smallest of the four p-values is then given as ``pval_published``.
    n_radii
        The most radii to use: by default 8, spaced geometrically, or 33 if ``standardize`` is false.
    n_fits
        The curves and their null bands are stored for this many of each section's best genes.
    """

    standardize: bool = True
    n_radii: int | None = None
    n_fits: int = 6

    info: ClassVar[Info] = Info(
        key="trendsceek",
        name="trendsceek",
        family="kernel-free",
        test="dependence",
        null="Normalised values are independent of position",
        citation="Edsgärd, Johnsson and Sandberg (2018), Nature Methods",
        effect="Largest correlation between spots at one radius",
        three_d=False,
        rotation_invariant=False,
        depth_lingers=True,
    )

    def __post_init__(self) -> None:
        self.require_choice("standardize", (True, False))
        self.require_number("n_radii", at_most=513, whole=True)
        self.require_number("n_fits", above=-1, whole=True)

    def survey(self, section: Section, genes: Genes) -> FloatArray:
        """DESeq2's size factors; the depth over its geometric mean if few genes have no zero, or a source is named."""
        everywhere = genes.n_nonzero == section.n_spots
        if not section.is_counts or section.depth_source != "auto" or everywhere.sum() < _FEWEST_REFERENCE_GENES:
            return section.depth / np.exp(np.log(section.depth).mean())
        logs = np.log(np.vstack(list(genes.map(dense_genes, everywhere))))
        return np.exp(np.median(logs - logs.mean(axis=1, keepdims=True), axis=0))

    def prepare(self, section: Section, survey: FloatArray) -> _Rings:
        return _Rings(replace(section, depth=survey), section.once("rings", lambda: self._rings(section)))

    def _rings(self, section: Section) -> list[_Ring]:
        pattern = point_pattern(section)
        if self.standardize:
            shortest = min(spot_spacing(section.coords) * pattern.unit, pattern.reach)
            ladder = np.geomspace(shortest, pattern.reach, self.n_radii or 8)
            radii = np.array([pattern.nearest_distance(radius) for radius in ladder])
            radii = radii[np.diff(radii, prepend=-np.inf) > pattern.bandwidth / 2]
        else:
            radii = np.linspace(0, pattern.reach, self.n_radii or 33)
        return section.map(partial(_ring, pattern), radii)

    def score(self, state: _Rings, block: Block) -> Columns:
        return self._test(state.rings, _marks(state.section, block))

    def _test(self, rings: list[_Ring], marks: Block) -> Columns:
        genes = Centred.of(marks)
        # Each is genes x curves x radii.
        deviation, spread, log_p = np.stack([_curves(ring, marks, genes) for ring in rings], axis=-1)
        joined = cauchy(log_p.reshape(len(log_p), -1))
        columns = {
            "score": -joined / np.log(10),
            "log_pval": joined,
            "status": varying(genes),
            **{f"pval_{name}": np.exp(curve) for name, curve in zip(CURVES, cauchy(log_p).T)},
        }
        # Less its part that is linear in the marks, markcorr is their covariance.
        linear = np.stack([marks.T @ (ring.form.degrees - 1 / genes.n_spots) for ring in rings], axis=1)
        correlation = (deviation[:, 2] - 2 * genes.mean[:, None] * linear) / (genes.squares / genes.n_spots)[:, None]
        columns["effect"] = correlation.max(axis=1)
        columns["radius"] = np.array([ring.radius for ring in rings])[correlation.argmax(axis=1)]
        if not self.standardize:
            largest = np.fmax.reduce(np.abs(deviation).max(axis=2) / spread.max(axis=2), axis=1)
            published = np.log(2) + log_normal_tail(largest)
            columns |= {"score": -published / np.log(10), "pval_published": np.exp(published)}
        return columns

    def explain(self, state: _Rings, results: Columns, read: Read) -> dict[str, list[Rows]]:
        return {"curves": best_fits(results, read, self.n_fits, partial(_bands, state), state.section.n_jobs)}

    def shuffled(self, state: _Rings, block: Block) -> ShuffledStatistic:
        return by_rescoring(lambda marks: self._test(state.rings, marks)["score"], _marks(state.section, block))

    def describe(self, state: _Rings) -> dict[str, str | float | Array]:
        return {"shortest_radius": state.rings[0].radius, "longest_radius": state.rings[-1].radius}


def _marks(section: Section, block: Block) -> Block:
    marks = section.normalised(block, total=1)
    return with_values(marks, marks.data / np.log(10)) if section.is_counts else marks


def _ring(pattern: Pattern, radius: float) -> _Ring:
    n_spots = len(pattern.points)
    pairs, weights = pattern.ring(radius, most_pairs=max(2_000_000, 10 * n_spots))
    forward, backward = (weights * pattern.ripley_weights(ends, pairs.distance) for ends in (pairs.first, pairs.second))
    total = forward.sum() + backward.sum()
    shares = (np.bincount(pairs.first, forward, n_spots) + np.bincount(pairs.second, backward, n_spots)) / total
    form = GraphForm.of(pattern.graph(pairs, (forward + backward) / total))
    return _Ring(radius / pattern.unit, form, shares - 1 / n_spots, form.null(), form.null(differences=True))


def _curves(ring: _Ring, marks: Block, genes: Centred) -> FloatArray:
    """3 x genes x curves: the deviation from the mean under shuffling, its standard deviation, and ln p.

    markcorr is not divided by the squared mean, which no shuffle changes.
    """
    n, power = genes.n_spots, genes.power_sums
    variance = genes.squares / n
    mean = marks.T @ ring.shares
    square = with_values(marks, marks.data**2).T @ ring.shares - 2 * genes.mean * mean
    emark = linear_test(mean, ring.shares, power[2], power[3])
    cubes = power[6] - 3 * variance * power[4] + 2 * n * variance**3
    vmark = linear_test(square - mean**2 + emark[1] ** 2, ring.shares, power[4] - n * variance**2, cubes)

    sums = ring.form.sums(marks)
    # markcorr is the covariance of pairs plus a multiple of their mean. Emark tests the mean, so this tests the rest.
    mean_variance = ring.form.degrees.var() * n * genes.squares / (n - 1)
    markcorr = (
        sums.cross - ring.products.centre * genes.squares + 2 * genes.mean * sums.linear,
        np.sqrt(moments.evaluate(ring.products.variance, power) + 4 * genes.mean**2 * mean_variance),
        ring.products.log_tail(sums.cross, genes),
    )
    markvario = (
        sums.differences + ring.differences.centre * genes.squares,
        np.sqrt(moments.evaluate(ring.differences.variance, power)),
        ring.differences.log_tail(-sums.differences, genes),
    )
    return np.stack([emark, vmark, markcorr, markvario], axis=-1)


def _bands(state: _Rings, gene: Block) -> list[Rows]:
    """One gene's curves, with the range of 95% of shuffles at each radius under a normal approximation."""
    marks = _marks(state.section, gene)
    genes = Centred.of(marks)
    deviation, spread, _ = np.stack([_curves(ring, marks, genes)[:, 0] for ring in state.rings], axis=-1)
    mean, squares, radii = genes.mean[0], genes.squares[0], np.array([ring.radius for ring in state.rings])
    products, differences = squares * np.array([[r.products.centre, r.differences.centre] for r in state.rings]).T
    expected = (mean, squares / genes.n_spots - spread[0] ** 2, mean**2 + products, -differences)
    # Centred values have no mean to divide markcorr by.
    units = (1, 1, mean**2 if marks.data.min() >= 0 else 1, 1)
    return [
        {"curve": curve, "radius": radii, "observed": (centre + away) / unit, "expected": centre / unit}
        | {"lower": (centre - 1.96 * sd) / unit, "upper": (centre + 1.96 * sd) / unit}
        for curve, centre, away, sd, unit in zip(CURVES, expected, deviation, spread, units)
    ]
