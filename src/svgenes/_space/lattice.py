"""The array that spots lie on, square or hexagonal, or else square bins for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.spatial import KDTree

from svgenes._space.neighbors import spot_spacing
from svgenes._space.representatives import thinned
from svgenes._types import FloatArray, IntArray

Kind = Literal["square", "hexagonal", "binned"]
Offsets = Sequence[tuple[int, int]]

_SQUARE = ((0, 1), (1, 0), (0, -1), (-1, 0))
_HEXAGONAL = ((0, 2), (1, 1), (1, -1), (0, -2), (-1, -1), (-1, 1))

#: Longer runs of empty rows or columns are cut to this, so that a distant spot does not blow up the image.
_LONGEST_GAP = 12
_MOST_PIXELS_PER_SPOT = 32
_SPOTS_PER_BIN = 4
#: A thinner sample of an array than this is treated as scattered cells.
_LEAST_SHARE_OF_NEIGHBORS = 0.4
#: How far a spot may lie from its site, in lattice steps, and the share of spots that must.
_JITTER, _LEAST_SHARE_ON_SITE = 0.4, 0.9


@dataclass(frozen=True, eq=False)
class Lattice:
    """The occupied sites of a lattice, ordered by column and then by row."""

    kind: Kind
    #: Sites x (row, column), from 0. A hexagonal array counts half columns, as Visium does.
    positions: IntArray
    #: Each spot's site.
    site_of: IntArray

    @property
    def n_sites(self) -> int:
        """The number of occupied sites."""
        return len(self.positions)

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and columns of the bounding box."""
        return int(self.positions[:, 0].max()) + 1, int(self.positions[:, 1].max()) + 1

    @property
    def occupancy(self) -> IntArray:
        """The number of spots at each site."""
        return np.bincount(self.site_of)

    @property
    def offsets(self) -> Offsets:
        """The steps to a site's four or six nearest sites; the second half reverses the first."""
        return _HEXAGONAL if self.kind == "hexagonal" else _SQUARE

    def neighbors(self, offsets: Offsets | None = None) -> IntArray:
        """Sites x offsets (default: the nearest): the site at that step in (row, column), or -1 if it is empty."""
        steps = np.array(offsets or self.offsets)
        margin = np.abs(steps).max()
        image = np.full(np.add(self.shape, 2 * margin), -1, np.int32)
        rows, columns = self.positions.T + margin
        image[rows, columns] = np.arange(self.n_sites)
        return np.column_stack([image[rows + down, columns + across] for down, across in steps])


def find_lattice(
    coords: FloatArray, array_positions: IntArray | None = None, *, spots_per_bin: float | None = None
) -> Lattice:
    """The array that 2D spots lie on; bins if there is none, or if their size is given."""
    array = find_array(coords, array_positions) if spots_per_bin is None else None
    return array or bin_spots(coords, spots_per_bin or _SPOTS_PER_BIN)


def find_array(coords: FloatArray, array_positions: IntArray | None = None) -> Lattice | None:
    """The square or hexagonal array that the spots lie on; None for scattered cells and in 3D.

    Stated (row, column) positions are used if their neighbours are neighbours in space too. Otherwise the array is
    recognised from the coordinates, at any rotation and with jitter.
    """
    if coords.shape[1] != 2 or len(coords) < 9:
        return None
    stated = None if array_positions is None else _stated_array(coords, array_positions)
    return stated or _inferred_array(coords)


def bin_spots(coords: FloatArray, spots_per_bin: float) -> Lattice:
    """Square bins that hold about this many spots where the tissue has its typical density."""
    # The circle out to the eighth neighbour holds eight spots.
    side = spot_spacing(coords, 8) * np.sqrt(np.pi * spots_per_bin / 8) or 1.0
    centred = (coords - np.median(coords, axis=0))[:, ::-1]
    # The odd offset keeps round coordinates away from the bins' edges.
    while (lattice := _lattice("binned", np.floor(centred / side + 0.3183))) is None:
        side *= 1.5
    return lattice


def _lattice(kind: Kind, positions: FloatArray) -> Lattice | None:
    """Number the sites; None if their bounding box is nearly empty, as for spots along a diagonal."""
    rows, columns = (_without_long_gaps(axis) for axis in positions.T)
    n_rows = int(rows.max()) + 1
    if n_rows * (int(columns.max()) + 1) > _MOST_PIXELS_PER_SPOT * len(rows):
        return None
    pixels, site_of = np.unique(columns * n_rows + rows, return_inverse=True)
    return Lattice(kind, np.c_[pixels % n_rows, pixels // n_rows], site_of.astype(np.int32))


def _without_long_gaps(axis: FloatArray) -> IntArray:
    values, index = np.unique(axis, return_inverse=True)
    gaps = np.diff(values)
    # Odd gaps stay odd, which keeps a hexagonal array staggered.
    return np.r_[0, np.cumsum(np.minimum(gaps, _LONGEST_GAP + gaps % 2))].astype(np.int64)[index]


def _filled_array(kind: Kind, positions: FloatArray) -> Lattice | None:
    """The array, if its sites mostly hold one spot and have neighbours in every direction."""
    lattice = _lattice(kind, positions)
    if lattice is None or lattice.n_sites < _LEAST_SHARE_ON_SITE * len(positions):
        return None
    return lattice if (lattice.neighbors() >= 0).mean(axis=0).min() >= _LEAST_SHARE_OF_NEIGHBORS else None


def _stated_array(coords: FloatArray, positions: IntArray) -> Lattice | None:
    is_staggered = np.ptp(positions.sum(axis=1) % 2) == 0
    lattice = _filled_array("hexagonal" if is_staggered else "square", positions)
    if lattice is None:
        return None
    places = np.empty((lattice.n_sites, 2))
    places[lattice.site_of] = coords
    steps = [
        np.median(np.linalg.norm(places[others[others >= 0]] - places[others >= 0], axis=1))
        for others in lattice.neighbors().T[: len(lattice.offsets) // 2]
    ]
    return lattice if max(steps) <= 1.5 * spot_spacing(coords, 2) else None


def _inferred_array(coords: FloatArray) -> Lattice | None:
    sample = thinned(coords, 2000)
    bonds = coords[KDTree(coords, balanced_tree=False).query(sample, 9)[1][:, 1:]] - sample[:, None]
    kind, basis = _unit_cell(bonds @ np.array([1, 1j]))
    if basis is None or (steps := _fitted_steps(coords, basis)) is None:
        return None
    across, down = steps.T
    return _filled_array(kind, np.c_[down, 2 * across + down if kind == "hexagonal" else across])


def _unit_cell(bonds: np.ndarray) -> tuple[Kind, FloatArray | None]:
    """Guess the array's two steps from spots x bonds to the nearest spots, as complex numbers, shortest first."""
    square, hexagonal = (np.exp(1j * fold * np.angle(bonds[:, :3])).mean() for fold in (4, 6))
    kind: Kind = "square" if abs(square) >= abs(hexagonal) else "hexagonal"
    fold, order = (4, square) if kind == "square" else (6, hexagonal)
    angle = np.angle(order) / fold
    if kind == "hexagonal" and abs(angle) > np.pi / 12:
        angle += np.sign(angle) * np.pi / 3  # The rows run along y.
    steps = []
    for direction in (angle, angle + 2 * np.pi / fold):
        along = (np.abs(np.angle(bonds * np.exp(-1j * direction))) < np.pi / 7) & (bonds != 0)
        if not along.any():
            return kind, None
        shortest = bonds[np.arange(len(bonds)), along.argmax(axis=1)][along.any(axis=1)]
        steps.append([np.median(shortest.real), np.median(shortest.imag)])
    return kind, np.array(steps)


def _fitted_steps(coords: FloatArray, basis: FloatArray) -> FloatArray | None:
    """Each spot's whole number of both steps; None if the spots do not keep to the sites.

    A small error in the basis adds up across the array, so it is refitted on a patch that grows from the middle.
    """
    middle = coords[np.abs(coords - np.median(coords, axis=0)).sum(axis=1).argmin()]
    points = np.c_[(coords - middle) @ np.linalg.pinv(basis), np.ones(len(coords))]
    outwards = points[np.argsort(np.hypot(*points.T[:2]), kind="stable")]
    # The middle spot is jittered too: start from the mean phase of those around it.
    to_steps = np.r_[np.eye(2), [-np.angle(np.exp(2j * np.pi * outwards[:25, :2]).sum(axis=0)) / (2 * np.pi)]]
    size, share = 16, 0.0
    while size < 3 * len(points):
        patch = outwards[: (size := 2 * size)]
        errors = np.round(patch @ to_steps) - patch @ to_steps
        close = np.hypot(*errors.T) < _JITTER
        if (share := close.mean()) < 0.7:
            return None
        to_steps += np.linalg.lstsq(patch[close], errors[close], rcond=None)[0]
    return np.round(points @ to_steps) if share >= _LEAST_SHARE_ON_SITE else None
