"""Tissue images, kept small and in the layout of ``uns["spatial"]`` that scanpy and squidpy draw."""

import gzip
import io
import re
from pathlib import Path
from typing import Any

import numpy as np

from svgenes._types import Array, FloatArray

#: The longest side of a kept image, as of Space Ranger's "hires" one.
_SIDE = 2000


def read_picture(path: Path) -> Array:
    """A PNG or JPEG file, perhaps gzipped, as rows x columns x (red, green, blue)."""
    from PIL import Image

    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))


def read_microscopy(path: Path) -> tuple[Array, float, float | None]:
    """A small copy of a TIFF's first channel, how much it was reduced, and the original pixel in µm if stated."""
    import tifffile

    # Without is_ome, the channels in other files are not opened and the pyramid is found in this one.
    with tifffile.TiffFile(path, is_ome=False) as file:
        full = file.pages.first
        levels = [full, *(level.keyframe for level in file.series[0].levels[1:])]
        page = next((level for level in reversed(levels) if max(level.shape[:2]) >= _SIDE), full)
        step = -(-max(page.shape[:2]) // _SIDE)
        # A mosaic without a pyramid may take many gigabytes, and is never held in memory.
        is_plain = page is full and page.is_memmappable
        pixels = tifffile.memmap(path, page=0, mode="r") if is_plain else page.asarray(out="memmap")
        stated = re.search(r'PhysicalSizeX="([\d.eE-]+)"', full.description)
        return np.array(pixels[::step, ::step]), step * full.shape[1] / page.shape[1], stated and float(stated[1])


def image_entry(pixels: Array, to_coords: FloatArray, coords: FloatArray) -> dict[str, Any]:
    """An entry of ``uns["spatial"]``, whose images must start at the coordinates' origin and be parallel to the axes.

    ``to_coords`` is 3 x 3 and takes (column, row, 1) to (x, y, 1).
    """
    from PIL import Image

    pixels = pixels.astype(np.float32)
    brightest = 1 if pixels.ndim == 3 and pixels.max() <= 1 else np.quantile(pixels, 0.999) or 1
    picture = Image.fromarray((255 * np.clip(pixels / brightest, 0, 1)).astype(np.uint8)).convert("RGB")
    extent = np.maximum(1.02 * coords[:, :2].max(axis=0), 1)
    scale = float(min(_SIDE / extent.max(), abs(np.linalg.det(to_coords)) ** -0.5))
    to_source = np.linalg.inv(to_coords) @ np.diag([1 / scale, 1 / scale, 1])
    size = tuple(np.ceil(extent * scale).astype(int).tolist())
    placed = picture.transform(size, Image.Transform.AFFINE, to_source[:2].ravel().tolist(), Image.Resampling.BILINEAR)
    return {"images": {"hires": np.asarray(placed)}, "scalefactors": {"tissue_hires_scalef": scale}}
