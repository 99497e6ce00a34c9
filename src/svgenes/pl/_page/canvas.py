"""Maps as small images, fast enough to draw hundreds.

Which point each pixel shows is worked out once. A map is then one level of colour for each point, and the page's script
draws any gene from the same two arrays.
"""

import io
import itertools
import zlib
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_rgba_array
from PIL import Image
from scipy.spatial import KDTree

from svgenes._types import Array, FloatArray, IntArray
from svgenes.pl._tissue import Tissue

#: Beyond this many, spots are pooled in squares, which keeps the page small enough to mail.
_MOST_POINTS = 40_000
#: Cells of fewer pixels than this are pooled too, at least two to a square: as single specks they show no pattern.
_LEAST_DIAMETER = 5
#: The longer side in pixels, for one section and for several.
_SIDE, _SIDE_OF_SEVERAL = 520, 900
#: The levels of a map: outside the tissue, no value, no counts, and then the colour scale.
OUTSIDE, UNKNOWN, ZERO, FIRST = range(4)
_N_STEPS = 32
_GREYS = ["#ffffff00", "#f0f0f0", "#d6d6d6"]
SCALE = to_rgba_array([*_GREYS, *colormaps["viridis"](np.linspace(0, 1, _N_STEPS))])


@dataclass(frozen=True, eq=False)
class Canvas:
    """Some sections side by side, at one scale."""

    tissues: Sequence[Tissue]
    #: For each row of the table, its point; -1 if it is not drawn.
    point_of: IntArray
    #: Height x width: each pixel's point, or ``n_points`` outside the tissue.
    pixels: IntArray
    n_points: int
    #: A pixel's side in the coordinates' unit, and for each section the (column, row) of its bounds' lower corner.
    pixel_size: float
    corners: list[IntArray]
    is_pooled: bool

    @classmethod
    def of(cls, tissues: Sequence[Tissue], n_rows: int, *, on_array: bool) -> "Canvas":
        """Lay the sections out in a grid that is about square."""
        extent = np.max([tissue.bounds[1] - tissue.bounds[0] for tissue in tissues], axis=0)
        n_columns = min(int(np.ceil(np.sqrt(len(tissues) * extent[1] / extent[0]) - 0.25)) or 1, len(tissues))
        grid = np.array([n_columns, -(-len(tissues) // n_columns)])
        pixel_size = (extent * grid).max() / (_SIDE if len(tissues) == 1 else _SIDE_OF_SEVERAL)
        title = np.array([0, 0 if len(tissues) == 1 else 36])
        tile = np.ceil(extent / pixel_size).astype(int) + title
        point_of, pixels, corners = np.full(n_rows, -1), np.full((tile * grid)[::-1], -1), []
        n_spots, n_points = sum(len(tissue.rows) for tissue in tissues), 0
        are_specks = np.median([tissue.diameter for tissue in tissues]) < _LEAST_DIAMETER * pixel_size
        is_pooled = n_spots > _MOST_POINTS or (are_specks and not on_array and n_spots > _MOST_POINTS / 10)
        for number, tissue in enumerate(tissues):
            corners.append(tile * divmod(number, n_columns)[::-1] + title)
            (left, top), (width, height) = corners[-1], tile - title
            places = (tissue.coords - tissue.bounds[0]) / pixel_size
            if is_pooled:
                share = min(_MOST_POINTS / n_spots, 0.5)
                points, shown = _squares(places, width, height, share * len(places))
            else:
                points, shown = np.arange(len(places)), _discs(places, width, height, tissue.diameter / pixel_size)
            point_of[tissue.rows] = points + n_points
            pixels[top : top + height, left : left + width] = np.where(shown < 0, -1, shown + n_points)
            n_points += points.max() + 1
        pixels[pixels < 0] = n_points
        return cls(tissues, point_of, pixels, int(n_points), float(pixel_size), corners, bool(is_pooled))

    def mean(self, values: Array) -> FloatArray:
        """Each point's mean of values that are given for each row of the table."""
        known = (self.point_of >= 0) & np.isfinite(values)
        n_rows = np.bincount(self.point_of[known], minlength=self.n_points)
        return np.bincount(self.point_of[known], values[known], self.n_points) / np.where(n_rows, n_rows, np.nan)

    def picture(self, levels: Array, colours: FloatArray = SCALE) -> str:
        """The address of a PNG image in which each point has the colour of its level."""
        image = Image.fromarray(np.append(levels, OUTSIDE).astype(np.uint8)[self.pixels])
        image.putpalette(np.round(255 * colours).astype(np.uint8).tobytes(), "RGBA")
        return as_address(image, "png")

    def label_picture(self, codes: IntArray, colours: Sequence[Any]) -> str:
        """As ``picture``, for labels that are numbered from 0; -1 is no label."""
        levels, known = np.full(self.n_points, UNKNOWN), (self.point_of >= 0) & (codes >= 0)
        levels[self.point_of[known]] = FIRST + codes[known] % len(colours)
        return self.picture(levels, to_rgba_array([*_GREYS, *colours]))

    def tissue_picture(self, tissues: Sequence[Tissue]) -> str | None:
        """The images of the same sections, placed as the maps are; None if there are none."""
        if all(tissue.image is None for tissue in tissues):
            return None
        whole = Image.new("RGB", self.pixels.shape[::-1], "white")
        for tissue, drawn, corner in zip(tissues, self.tissues, self.corners):
            if tissue.image is not None:
                low, high = drawn.bounds
                to_coords = np.array([[self.pixel_size, 0, low[0]], [0, self.pixel_size, low[1]], [0, 0, 1]])
                to_image = (np.linalg.inv(tissue.image.to_coords) @ to_coords)[:2].ravel().tolist()
                size = tuple(np.ceil((high - low) / self.pixel_size).astype(int).tolist())
                image = Image.fromarray((255 * tissue.image.pixels).astype(np.uint8))
                placed = image.transform(size, Image.Transform.AFFINE, to_image, Image.Resampling.BILINEAR)
                whole.paste(placed, tuple(corner.tolist()))
        return as_address(whole, "jpeg")


def _discs(places: FloatArray, width: int, height: int, diameter: float) -> IntArray:
    """Each pixel's nearest spot, if it lies within that spot; else -1."""
    centres = np.stack(np.meshgrid(np.arange(width), np.arange(height)), axis=-1) + 0.5
    _, nearest = KDTree(places).query(centres, distance_upper_bound=max(0.6 * diameter, 1.2))
    return np.where(nearest < len(places), nearest, -1)


def _squares(places: FloatArray, width: int, height: int, most: float) -> tuple[IntArray, IntArray]:
    """Each spot's and each pixel's square, with squares just large enough that at most ``most`` hold any spot."""
    column, row = places.astype(np.int64).T
    for side in itertools.count(1):
        square = row // side * width + column // side
        is_filled = np.bincount(square, minlength=width * height) > 0
        if is_filled.sum() <= max(most, 1):
            break
    number = np.where(is_filled, np.cumsum(is_filled) - 1, -1)
    return number[square], number[np.arange(height)[:, None] // side * width + np.arange(width) // side]


@dataclass
class Scaled:
    """Values as levels of the colour scale, which ends at their 99th percentile."""

    levels: Array = field(repr=False)
    low: float
    high: float

    @classmethod
    def of(cls, values: FloatArray, *, zero_is_grey: bool = False) -> "Scaled":
        """Scale each point's value."""
        known = values[np.isfinite(values)]
        low, high = np.quantile(known, [0.01, 0.99]) if len(known) else (0, 1)
        if high <= low:  # So sparse that the percentile is still zero.
            high = known.max() if known.max() > low else low + 1
        steps = np.nan_to_num((values - low) / (high - low) * _N_STEPS).clip(0, _N_STEPS - 1)
        levels = np.select([~np.isfinite(values), zero_is_grey & (values == 0)], [UNKNOWN, ZERO], FIRST + steps)
        return cls(levels.astype(np.uint8), float(low), float(high))


def as_address(image: Image.Image, kind: str) -> str:
    """An image as a ``data:`` address."""
    file = io.BytesIO()
    image.save(file, kind)
    return f"data:image/{kind};base64,{b64encode(file.getvalue()).decode()}"


def packed(array: Array) -> str:
    """An array's bytes, as the page's script unpacks them."""
    return b64encode(zlib.compress(array.tobytes(), 4)).decode()
