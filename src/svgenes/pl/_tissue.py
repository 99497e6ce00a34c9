"""Drawing values at the spots of one section."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import EllipseCollection, LineCollection
from matplotlib.colors import Colormap, Normalize
from matplotlib.transforms import Affine2D
from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar
from scipy.spatial import KDTree

from svgenes._read.images import Image, read_image, read_spot_diameter
from svgenes._read.layout import SectionRows, Spots
from svgenes._space.neighbors import spot_spacing
from svgenes._space.outlines import Mosaic
from svgenes._space.pooling import Pools
from svgenes._types import BoolArray, FloatArray, IntArray

#: Beyond this, spots are about the size of pixels, and are averaged into an image.
MOST_CIRCLES = 50_000
_RASTER_SIDE = 600
_IMAGE_SIDE = 1200


@dataclass(frozen=True, eq=False)
class Tissue:
    """One section, ready to be drawn any number of times. A third axis is looked along."""

    name: str | None
    rows: IntArray
    coords: FloatArray
    diameter: float
    image: Image | None
    unit: str

    @classmethod
    def of(cls, layout: Spots, part: SectionRows, *, image: bool | str, size: float) -> "Tissue":
        """Read the section's positions, spot size and image."""
        rows, library = part.rows, part.library
        coords = np.asfortranarray(layout.coords_of(rows)[:, :2])
        key = image if isinstance(image, str) else None
        picture = read_image(layout, library, rows, key=key, max_side=_IMAGE_SIDE) if image else None
        stated, spacing = read_spot_diameter(layout, library, rows), _spacing(coords)
        # Over an image the true size leaves the tissue visible; without one, gaps would only wash the colours out.
        diameter = stated if stated and picture is not None else max(stated or 0, spacing)
        return cls(library, rows, coords, size * diameter, picture, layout.unit)

    @cached_property
    def bounds(self) -> tuple[FloatArray, FloatArray]:
        """The lower and upper corner of the view."""
        low, high = self.coords.min(axis=0), self.coords.max(axis=0)
        margin = 0.02 * (high - low).max() + self.diameter
        return low - margin, high + margin

    def draw(
        self, ax: Axes, values: FloatArray, cmap: Colormap, norm: Normalize, *, are_labels: bool
    ) -> ScalarMappable:
        """Draw the image, and over it ``values``, of which there is one per row of the table."""
        if self.image is not None:
            height, width = self.image.pixels.shape[:2]
            placed = Affine2D(self.image.to_coords) + ax.transData
            # A stain's own colours would tint those of the labels.
            pixels = self.image.pixels @ np.full((3, 3), 1 / 3) if are_labels else self.image.pixels
            pixels = (255 * pixels).astype(np.uint8)
            ax.imshow(pixels, extent=(0, width, height, 0), origin="upper", transform=placed, alpha=0.55)
        draw = self._circles if len(self.rows) <= MOST_CIRCLES else self._raster
        artist = draw(ax, values[self.rows], cmap, norm, are_labels)
        low, high = self.bounds
        # Rows of an image count downwards, and all vendors' coordinates follow them.
        ax.set(xlim=(low[0], high[0]), ylim=(high[1], low[1]), aspect="equal")
        ax.set_axis_off()
        return artist

    def add_scale_bar(self, ax: Axes) -> None:
        """A bar of a round length, up to a third of the tissue's width, below the panel."""
        length, label = round_length((self.bounds[1][0] - self.bounds[0][0]) / 3, self.unit)
        place = {"loc": "upper left", "bbox_to_anchor": (0, 0), "bbox_transform": ax.transAxes, "pad": 0, "sep": 3}
        bar = AnchoredSizeBar(ax.transData, length, label, frameon=False, fontproperties={"size": "x-small"}, **place)
        bar.size_bar.get_children()[0].set_linewidth(2)
        ax.add_artist(bar)

    @cached_property
    def _mosaic(self) -> tuple[Pools, Mosaic]:
        pools = Pools.of(self.coords)
        return pools, Mosaic.of(pools.centres(self.coords))

    def outline(self, ax: Axes, inside: BoolArray, colour: str) -> None:
        """Draw a line around the rows of the table that are ``inside``."""
        pools, mosaic = self._mosaic
        segments = mosaic.outline(pools.sums(inside[self.rows]) > pools.sizes / 2)
        width = 1.0 if len(self.rows) < 10_000 else 0.6
        ax.add_collection(
            LineCollection(list(segments), colors=colour, linewidths=width, capstyle="round"), autolim=False
        )

    def _circles(
        self, ax: Axes, values: FloatArray, cmap: Colormap, norm: Normalize, are_labels: bool
    ) -> ScalarMappable:
        # High values last, so that crowded cells do not hide a sparse gene.
        order = np.argsort(~np.isnan(values) if are_labels else np.nan_to_num(values, nan=-np.inf), kind="stable")
        circles = EllipseCollection(
            self.diameter,
            self.diameter,
            0,
            units="xy",
            offsets=self.coords[order],
            offset_transform=ax.transData,
            array=values[order],
            cmap=cmap,
            norm=norm,
            linewidths=0,
            rasterized=True,
        )
        ax.add_collection(circles, autolim=False)
        return circles

    @cached_property
    def _grid(self) -> tuple[IntArray, tuple[int, int], float]:
        """Each spot's pixel, the raster's shape, and a pixel's side."""
        low, high = self.bounds
        side = max(2 * self.diameter, (high - low).max() / _RASTER_SIDE)
        width, height = ((high - low) / side).astype(int) + 1
        column, row = ((self.coords - low) / side).astype(np.int64).T
        return row * width + column, (height, width), side

    def _raster(
        self, ax: Axes, values: FloatArray, cmap: Colormap, norm: Normalize, are_labels: bool
    ) -> ScalarMappable:
        pixel, (height, width), side = self._grid
        known = ~np.isnan(values)
        raster = np.full(height * width, np.nan)
        if are_labels:
            raster[pixel[known]] = values[known]
        else:
            n_spots = np.bincount(pixel[known], minlength=len(raster))
            np.divide(np.bincount(pixel[known], values[known], len(raster)), n_spots, out=raster, where=n_spots > 0)
        left, top = self.bounds[0]
        extent = (left, left + width * side, top + height * side, top)
        # Pixels without a value differ from those without a spot, so that the tissue stays visible.
        opacity = np.bincount(pixel, minlength=len(raster)).reshape(height, width).clip(max=1).astype(np.float32)
        pixels = raster.reshape(height, width).astype(np.float32)
        return ax.imshow(pixels, cmap, norm, alpha=opacity, extent=extent, origin="upper", interpolation="nearest")


def _spacing(coords: FloatArray) -> float:
    """A diameter at which spots about fill the tissue."""
    if len(coords) > MOST_CIRCLES:
        # In a thinned copy, distances are longer by the square root of the thinning.
        sample = coords[np.random.default_rng(0).integers(len(coords), size=20_000)]
        reach = np.median(KDTree(sample).query(sample[:1000], [9])[0])
        return float(reach * np.sqrt(np.pi / 8 * len(sample) / len(coords))) or 1.0
    return spot_spacing(coords, k=3) or 1.0


def round_length(most: float, unit: str) -> tuple[float, str]:
    """The longest round length of a scale bar that fits, and its label."""
    power = 10 ** np.floor(np.log10(most))
    length = power * max(step for step in (1, 2, 5) if step == 1 or step * power <= most)
    label = f"{length / 1000:,g} mm" if unit == "µm" and length >= 1000 else f"{length:,.10g} {unit}"
    return length, label.removesuffix("s") if length == 1 else label
