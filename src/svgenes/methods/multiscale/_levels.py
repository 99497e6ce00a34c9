"""Where the grids lie, and how fine they start."""

import numpy as np

from svgenes._space.frame import typical_spacing
from svgenes.methods import Section
from svgenes.methods.multiscale._pyramid import Pyramid, build_pyramid

_MANY_SPOTS = 50_000
_MAX_NODES = 2**20
_COUNTS_PER_NODE = 20


def lay_pyramid(section: Section, finest_scale: float | None, *, least_doublings: int = 0) -> Pyramid:
    """The grids that suit a section."""
    return build_pyramid(section.turned[0], finest_length(section, finest_scale, least_doublings))


def finest_length(section: Section, finest_scale: float | None, least_doublings: int = 0) -> float:
    """The spots' spacing; on a large section, more, and more so if it is shallow."""
    frame, order = section.turned
    spacing, n_axes = typical_spacing(frame, order), frame.shape[1]
    if finest_scale is not None:
        # On a finer grid than this, few spots would share a node.
        return float(finest_scale * 2 ** max(np.ceil(np.log2(spacing / finest_scale)) - 1, 0))
    if section.n_spots > _MANY_SPOTS:
        depth = section.depth.mean() if section.is_counts else section.n_detected.mean()
        pooled = max(section.n_spots / _MAX_NODES, min(_COUNTS_PER_NODE / max(depth, 1), 16), 2**n_axes)
        least_doublings = max(least_doublings, int(np.ceil(np.log2(pooled) / n_axes)))
    return float(spacing * 2**least_doublings)
