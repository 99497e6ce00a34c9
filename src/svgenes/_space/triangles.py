"""The Delaunay triangulation of a plane, over ten times faster than Qhull's on a million points.

Points are inserted one by one, and edges flipped as by Lawson. Triangle ``t`` has the corners ``3 t`` to ``3 t + 2``,
anticlockwise, and each corner also stands for the edge that leaves it. The outside is covered by triangles that share
one corner at infinity, so that the border needs no handling of its own.
"""

import numpy as np

from svgenes._runtime.jit import kernel
from svgenes._space.order import spatial_order
from svgenes._types import FloatArray, IntArray

#: A slight shear gives every square of a lattice the same diagonal, and keeps straight borders straight.
SHEAR = 2.0**-20
_INFINITY = -1


def delaunay_triangles(places: FloatArray) -> IntArray:
    """Triangles x corners, anticlockwise, for distinct ``snapped`` places; none if they lie on a line."""
    order = spatial_order(places)
    # Random rounds of growing size keep the flips few, and the spatial order within each keeps the walks short.
    rounds = np.random.default_rng(0).geometric(0.75, len(places)).astype(np.int8)
    order = order[np.argsort(-rounds, kind="stable")].astype(np.int32)
    x, y = (axis[order].astype(np.int64) for axis in places.T)
    third = int(np.argmax((x[1] - x[0]) * (y - y[0]) != (y[1] - y[0]) * (x - x[0])))
    if third == 0:
        return np.empty((0, 3), np.int32)
    for array in (x, y, order):
        array[[2, third]] = array[[third, 2]]
    corners, twins = np.empty((2, 6 * len(places) - 6), np.int32)
    corners[:6], twins[:6] = (0, 1, _INFINITY, 1, 0, _INFINITY), (3, 5, 4, 0, 2, 1)
    _insert_points(x, y, corners, twins, np.empty(len(places) + 3, np.int64))
    triangles = corners.reshape(-1, 3)
    return order[triangles[np.minimum.reduce(list(triangles.T)) != _INFINITY]]


@kernel
def _insert_points(x: IntArray, y: IntArray, corners: IntArray, twins: IntArray, pending: IntArray) -> None:
    """``twins`` has each edge's reverse. A triangle goes by its first corner, where the newest point is kept."""
    here = 0
    for point in range(2, len(x)):
        here = _locate(x, y, corners, twins, here, point)
        pending[0], pending[1], pending[2] = here, 6 * point - 6, 6 * point - 3
        ends = corners[here], corners[here + 1], corners[here + 2]
        outer = twins[here], twins[here + 1], twins[here + 2]
        for side in range(3):
            new, following = pending[side], (side + 1) % 3
            corners[new], corners[new + 1], corners[new + 2] = point, ends[side], ends[following]
            twins[new + 1], twins[outer[side]] = outer[side], new + 1
            twins[new + 2], twins[pending[following]] = pending[following], new + 2
        n_pending = 3
        while n_pending:
            n_pending -= 1
            own = pending[n_pending]
            across = twins[own + 1]
            other = across - across % 3
            onward, back = other + (across + 1) % 3, other + (across + 2) % 3
            right, left, far = corners[own + 1], corners[own + 2], corners[back]
            if _must_flip(x, y, point, right, left, far):
                beyond = twins[onward], twins[back], twins[own + 2]
                corners[own + 2], corners[other], corners[other + 1], corners[other + 2] = far, point, far, left
                twins[own + 1], twins[other + 1], twins[other + 2] = beyond
                twins[beyond[0]], twins[beyond[1]], twins[beyond[2]] = own + 1, other + 1, other + 2
                twins[own + 2], twins[other] = other, own + 2
                pending[n_pending + 1] = other
                n_pending += 2


@kernel
def _locate(x: IntArray, y: IntArray, corners: IntArray, twins: IntArray, here: int, point: int) -> int:
    """Walk from one triangle to that which holds the point."""
    side = n_passed = 0
    while n_passed < 3:
        start, end, third = corners[here + side], corners[here + (side + 1) % 3], corners[here + (side + 2) % 3]
        n_passed += 1
        # A point in line with an edge of the border is not outside it.
        if min(start, end) != _INFINITY and _turn(x, y, start, end, point) < (third == _INFINITY):
            across = twins[here + side]
            here, side, n_passed = across - across % 3, across % 3, 0
        side = (side + 1) % 3
    return here


@kernel(inline=True)
def _must_flip(x: IntArray, y: IntArray, point: int, right: int, left: int, far: int) -> bool:
    """Whether the point lies, beyond doubt, in the circle through the triangle across its edge from right to left."""
    if min(right, left) == _INFINITY:
        return _turn(x, y, far if right == _INFINITY else right, left if right == _INFINITY else far, point) > 0
    if _turn(x, y, point, right, left) == 0:
        return True
    if far == _INFINITY:
        return False
    total = size = 0.0
    for corner, start, end in ((left, right, far), (right, far, left), (far, left, right)):
        across, up = float(x[corner] - x[point]), float(y[corner] - y[point])
        term = ((across + SHEAR * up) ** 2 + up**2) * _turn(x, y, point, start, end)
        total, size = total + term, size + abs(term)
    return total > 1e-14 * size


@kernel
def _turn(x: IntArray, y: IntArray, first: int, second: int, third: int) -> int:
    """Twice the triangle's area, positive if it runs anticlockwise; exact for coordinates of 30 bits."""
    return (x[second] - x[first]) * (y[third] - y[first]) - (y[second] - y[first]) * (x[third] - x[first])
