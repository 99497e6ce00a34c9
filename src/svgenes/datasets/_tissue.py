"""Where a simulated tissue's spots lie, how deeply they are read, and which domains and cell types they hold."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from svgenes._space.representatives import group_centres
from svgenes._types import FloatArray, IntArray

Arrangement = Literal["hexagonal", "square", "scattered"]

#: In micrometres: as on Visium for lattices, and about a cell's width for cells.
_SPACING = {"hexagonal": 100.0, "square": 100.0, "scattered": 15.0}
_SEMI_AXES = np.array([1.15, 0.87, 0.6])
_OUTLINE_WAVES = {2: 0.06, 3: 0.08, 5: 0.03}
_MAX_SITES = 30_000
_N_WAVES = 24


@dataclass(frozen=True, eq=False)
class Sites:
    """The points at which patterns are evaluated: each section's spots, or the bins of a fine raster over them."""

    #: Sites x axes, in a frame that all sections share and in which the tissue's radius is about 1.
    places: FloatArray
    section: IntArray
    of_spot: IntArray
    #: In that frame, the distance below which a section shows no detail.
    resolution: float
    #: That frame's unit, in the unit of the coordinates.
    radius: float


def sites_of(coords: FloatArray, section: IntArray) -> Sites:
    """Bin the spots of large sections, so that the cost of a pattern does not grow with them."""
    of_spot = np.empty(len(coords), np.int64)
    places: list[FloatArray] = []
    resolutions, radii = [], []
    for number in range(section.max() + 1):
        rows = np.flatnonzero(section == number)
        axes = np.array([axis - axis.mean() for axis in coords.take(rows, axis=0).T])
        radii.append(float(np.sqrt(2 * np.vdot(axes, axes) / len(rows))) or 1.0)
        extent = np.ptp(axes, axis=1).max() or 1.0
        own, side = np.arange(len(rows)), int(_MAX_SITES ** (1 / len(axes)))
        if len(rows) > _MAX_SITES:
            steps = np.minimum((axes - axes.min(axis=1, keepdims=True)) * (side / extent), side - 1).astype(np.int64)
            bins = np.ravel_multi_index(tuple(steps), (side,) * len(axes))
            own = (np.cumsum(np.bincount(bins) > 0) - 1)[bins]
            axes = np.ascontiguousarray(group_centres(axes.T, own).T)
        of_spot[rows] = own + sum(len(part) for part in places)
        places.append(axes.T / radii[-1])
        resolutions.append(0.75 * extent / radii[-1] / axes.shape[1] ** (1 / len(axes)))
    of_site = np.repeat(np.arange(len(places)), [len(part) for part in places])
    return Sites(np.vstack(places), of_site, of_spot, float(np.median(resolutions)), float(np.median(radii)))


def smooth_field(places: FloatArray, length: float, rng: np.random.Generator) -> FloatArray:
    """A random field of unit variance whose correlation falls as ``exp(-d**2 / (2 * length**2))``."""
    phases = places @ rng.normal(0, 1 / length, (places.shape[1], _N_WAVES)) + rng.uniform(0, 2 * np.pi, _N_WAVES)
    return _standardised(np.cos(phases.astype(np.float32)).sum(axis=1, dtype=float))


def _standardised(values: FloatArray) -> FloatArray:
    return (values - values.mean()) / (values.std() or 1)


def lay_spots(
    n_spots: int, n_axes: int, arrangement: Arrangement, outline_phases: FloatArray, rng: np.random.Generator
) -> tuple[FloatArray, IntArray | None]:
    """Coordinates inside a wavy outline, and for a flat lattice (array_row, array_col) in Visium's convention."""
    semi_axes = _SEMI_AXES[:n_axes]
    unit_volume = np.prod(semi_axes) * (np.pi if n_axes == 2 else 4 * np.pi / 3)
    reach = 1.2 * semi_axes * (n_spots / unit_volume) ** (1 / n_axes) + 1
    indices = None
    if arrangement == "scattered":
        points = rng.uniform(-reach, reach, (int(np.prod(2 * reach)), n_axes))
    else:
        row_height = np.sqrt(3) / 2 if arrangement == "hexagonal" else 1
        pitch = np.array([1, row_height, 1][:n_axes])
        indices = np.indices(np.ceil(2 * reach / pitch).astype(int)[::-1]).reshape(n_axes, -1)[::-1].T
        if arrangement == "hexagonal":
            indices[:, 0], pitch[0] = 2 * indices[:, 0] + indices[:, 1] % 2, 0.5
        points = indices * pitch - reach + rng.uniform(0, 0.5, n_axes)

    scaled = (points / semi_axes).astype(np.float32)
    angle = np.arctan2(scaled[:, 1], scaled[:, 0])
    waves = zip(_OUTLINE_WAVES.items(), (outline_phases + rng.normal(0, 0.15, len(outline_phases))).tolist())
    outline = 1 + sum(height * np.cos(order * angle + phase) for (order, height), phase in waves)
    level = np.einsum("ij,ij->i", scaled, scaled) / outline**2
    inside = np.sort(np.argpartition(level, n_spots - 1)[:n_spots])
    points = points.take(inside, axis=0)
    coords = _SPACING[arrangement] * (points - [axis.min() for axis in points.T])
    return coords, None if indices is None or n_axes == 3 else indices[inside][:, ::-1]


def draw_outline(rng: np.random.Generator) -> FloatArray:
    """The phases of the waves in an outline, which sections of one tissue share."""
    return rng.uniform(0, 2 * np.pi, len(_OUTLINE_WAVES))


def draw_domains(places: FloatArray, n_domains: int, rng: np.random.Generator) -> IntArray:
    """Curved layers of equal size, from the inside out; from four domains on, the last is a round nucleus."""
    focus = np.array([rng.uniform(-0.4, 0.4), 0.75, 0])[: places.shape[1]]
    height = np.linalg.norm(places - focus, axis=1) + 0.05 * smooth_field(places, 0.3, rng)
    in_nucleus = np.zeros(len(places), bool)
    if n_domains >= 4:
        centre = np.array([-0.6 * np.copysign(1, focus[0]), 0.15, 0])[: places.shape[1]]
        distance = np.linalg.norm(places - centre, axis=1) + 0.02 * smooth_field(places, 0.2, rng)
        in_nucleus = distance < np.quantile(distance, 0.5 / n_domains)
    n_layers = n_domains - int(in_nucleus.any())
    borders = np.quantile(height[~in_nucleus], np.arange(1, n_layers) / n_layers)
    return np.where(in_nucleus, n_layers, np.digitize(height, borders))


def draw_proportions(
    domains: IntArray, n_cell_types: int, rng: np.random.Generator, *, single_cells: bool
) -> FloatArray:
    """Spots x cell types. Every type occurs everywhere, and each domain favours one."""
    favoured = np.arange(domains.max() + 1)[:, None] % n_cell_types == np.arange(n_cell_types)
    weights = 1 + 0.6 * n_cell_types * favoured
    shares = (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
    if single_cells:
        passed = rng.random(len(domains), np.float32)[:, None] > shares.cumsum(axis=1)[domains, :-1]
        return np.eye(n_cell_types, dtype=np.float32)[passed.sum(axis=1)]
    amounts = rng.standard_gamma(0.75 * n_cell_types * shares[domains], dtype=np.float32) + np.float32(1e-9)
    return amounts / amounts.sum(axis=1, keepdims=True)


def draw_depth(sites: Sites, domains: IntArray, variation: float, rng: np.random.Generator) -> FloatArray:
    """Size factors with mean 1, from a label per site. They follow the anatomy in part, as cell density does."""
    anatomy = 0.7 * _standardised(np.cos(2.4 * np.arange(domains.max() + 1)))[domains]
    trend = np.empty(len(domains))
    for number in range(sites.section.max() + 1):
        own = sites.section == number
        trend[own] = _standardised(smooth_field(sites.places[own], 0.5, rng) + anatomy[own])
    depth = np.exp(variation * trend[sites.of_spot] + rng.normal(0, 0.25, len(sites.of_spot)))
    return depth / depth.mean()
