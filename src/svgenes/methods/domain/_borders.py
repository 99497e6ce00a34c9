"""The test behind :func:`svgenes.tl.boundary_genes`. It is not in the catalogue, as its groups are borders."""

from dataclasses import dataclass, fields
from typing import ClassVar

import numpy as np

from svgenes._checks import require_number
from svgenes._runtime.threads import stop_if_interrupted
from svgenes._space.borders import distance_to, find_contacts
from svgenes._stats.blocks import dense_genes
from svgenes._stats.design import Design
from svgenes._stats.glm import fit_glm, moment_dispersion
from svgenes._stats.multiple import simes
from svgenes._stats.score_tests import one_step_on, spot_scores
from svgenes._stats.tails import log_chi2_tail, log_normal_tail
from svgenes._types import Block, Columns, FloatArray, IntArray
from svgenes.methods import Info, Method, Section, UntestableSectionError, status_where
from svgenes.methods._base import OK

_MAX_BORDERS = 500
_MIN_COUNTS = 10
#: The precision of a weak prior, which keeps a step finite where one side lacks the gene.
_RIDGE = 0.05


@dataclass(frozen=True, eq=False)
class Border:
    """The band of spots along the border between two domains."""

    name: str
    spots: IntArray
    #: From the border, as a share of the band's reach; negative in the first domain.
    distance: FloatArray


@dataclass(frozen=True, kw_only=True, eq=False)
class BorderSection(Section):
    """A section whose ``groups`` are the names of its borders."""

    borders: tuple[Border, ...]


@dataclass(frozen=True, eq=False)
class _Band:
    spots: IntArray
    depth: FloatArray
    #: A line through the border with a bump on it; then that and a step.
    smooth: Design
    stepped: Design
    #: A level on each side; then that and a rise from each side to the border.
    sides: Design
    peaked: Design


@dataclass(frozen=True, kw_only=True)
class BoundaryGenes(Method):
    """See :func:`svgenes.tl.boundary_genes` for the model and for ``width`` and ``min_contact``."""

    width: float = 5.0
    min_contact: int = 10

    info: ClassVar[Info] = Info(
        key="boundary_genes",
        name="boundary_genes",
        category="domain",
        family="regression",
        test="fixed effect",
        null="Log expression per unit of depth neither jumps at a border nor rises to it from both sides",
        citation="This package",
        effect="Log2 fold change of the step or the peak",
        prefers_counts=True,
    )

    def __post_init__(self) -> None:
        require_number("width", self.width, above=2)
        require_number("min_contact", self.min_contact, above=2, whole=True)

    def with_borders(self, section: Section) -> BorderSection:
        """The section with the borders between its domains as its groups."""
        borders = self._find(section) if len(section.groups) > 1 and section.n_spots >= self.info.min_spots else ()
        given = {field.name: getattr(section, field.name) for field in fields(section) if field.name != "groups"}
        return BorderSection(**given, groups=tuple(border.name for border in borders), borders=borders)

    def _find(self, section: Section) -> tuple[Border, ...]:
        domains, n_domains = section.domains, len(section.groups)
        assert domains is not None
        contacts = find_contacts(section.coords, domains, section.n_jobs)
        own, other = domains[contacts.inside], domains[contacts.outside]
        touching = np.unique(contacts.inside.astype(np.int64) * n_domains + other)
        sides, n_spots = np.unique(
            domains[touching // n_domains] * n_domains + touching % n_domains, return_counts=True
        )
        long = {divmod(int(side), n_domains) for side in sides[n_spots >= self.min_contact]}
        pairs = sorted((first, second) for first, second in long if first < second and (second, first) in long)
        if len(pairs) > _MAX_BORDERS:
            raise ValueError(f"The domains have {len(pairs):,} borders; at most {_MAX_BORDERS} are supported.")
        borders = []
        for first, second in pairs:
            stop_if_interrupted()
            edges, spots = (own == first) & (other == second), np.flatnonzero((domains == first) | (domains == second))
            # On a lattice, spots lie at just the reach; rounding must not decide whether they are in.
            if reach := self.width * contacts.spacing(edges) * (1 + 1e-6):
                distance = distance_to(contacts.midpoints(edges), section.coords[spots], at_most=reach) / reach
                near, name = np.isfinite(distance), f"{section.groups[first]} | {section.groups[second]}"
                borders.append(Border(name, spots[near], np.where(domains[spots] == first, -distance, distance)[near]))
        return tuple(borders)

    def prepare(self, section: Section, survey: None) -> list[_Band | None]:
        assert isinstance(section, BorderSection)
        bands = [_band(border, section) for border in section.borders]
        if not bands:
            raise UntestableSectionError(f"no two domains touch along min_contact={self.min_contact} spots of each")
        if not any(bands):
            raise UntestableSectionError("the domains are too thin to tell a step from a gradient")
        return bands

    def block_size(self, section: Section) -> int:
        return int(np.clip(2**19 // section.n_spots, 4, 256))

    def score(self, state: list[_Band | None], block: Block) -> Columns:
        counts = dense_genes(block)
        tests = np.full((4, len(counts), len(state)), np.nan)
        few = np.zeros(tests.shape[1:], bool)
        for index, band in enumerate(state):
            if band is not None:
                own = counts.take(band.spots, axis=1)
                few[:, index] = own.sum(axis=1) < _MIN_COUNTS
                if (enough := ~few[:, index]).any():
                    tests[:, enough, index] = _test_band(band, own[enough])
        step, peak, z_step, z_peak = tests
        log_p_step, log_p_peak = log_chi2_tail(z_step**2, 1), log_normal_tail(z_peak)
        log_p, is_peak = simes(np.stack([log_p_step, log_p_peak], axis=-1)), log_p_peak < log_p_step
        effect = np.select([is_peak], [peak], np.abs(step))
        kind = np.where(is_peak, "peak", "step")
        status = status_where((np.array([band is None for band in state]), "too thin"), (few, "too few counts"))
        best = np.arange(len(counts)), np.nan_to_num(log_p, nan=1).argmin(axis=1)
        return {
            "score": -simes(log_p) / np.log(10),
            "log_pval": simes(log_p),
            "effect": effect[best],
            "status": status_where(((status != OK).all(axis=1), "too few counts")),
            "kind": kind[best],
            "group_score": -log_p / np.log(10),
            "group_log_pval": log_p,
            "group_effect": effect,
            "group_status": status,
            "group_kind": np.where(status == OK, kind, ""),
            "group_step": step,
            "group_peak": peak,
            "group_pval_step": np.exp(log_p_step),
            "group_pval_peak": np.exp(log_p_peak),
        }


def _band(border: Border, section: Section) -> _Band | None:
    """None if the spots lie at too few distances to tell the terms apart."""
    distance, first = border.distance, np.signbit(border.distance)
    bump = np.exp(-((5 * distance) ** 2) / 2)
    smooth, sides = np.c_[np.ones(len(distance)), distance, bump], np.c_[first, ~first].astype(float)
    stepped = np.c_[smooth, 0.5 - first]
    if np.linalg.matrix_rank(stepped, rtol=1e-3) < stepped.shape[1]:
        return None
    designs = map(Design, (smooth, stepped, sides, np.c_[sides, sides * bump[:, None]]))
    return _Band(border.spots, section.depth[border.spots], *designs)


def _test_band(band: _Band, counts: FloatArray) -> list[FloatArray]:
    """The log2 step and peak, and the z of each."""
    step, z_step = _added_terms(counts, band.depth, band.smooth, band.stepped)
    # A peak rises from both sides. One term for both would take the shoulder of a ramp for a peak.
    rises, z_rises = _added_terms(counts, band.depth, band.sides, band.peaked)
    return [step[:, 0], rises.min(axis=1), z_step[:, 0], z_rises.min(axis=1)]


def _added_terms(counts: FloatArray, depth: FloatArray, null: Design, full: Design) -> tuple[FloatArray, FloatArray]:
    """The log2 coefficients of the columns that ``full`` adds to ``null``, and their score statistics."""
    n_known = null.matrix.shape[1]
    fit = fit_glm(counts, full, depth, ridge=_RIDGE, tolerance=0.03)
    mean = fit_glm(counts, null, depth, ridge=_RIDGE, tolerance=0.03).mean
    step, covariance = one_step_on(full, spot_scores(counts, mean, moment_dispersion(counts, fit.mean), n_known))
    z = step / np.sqrt(np.diagonal(covariance, axis1=1, axis2=2))
    return fit.coefficients[:, n_known:] / np.log(2), np.nan_to_num(z[:, n_known:])
