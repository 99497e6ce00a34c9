"""Undoing the blur that smoothing leaves at borders."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse, special

from svgenes._tools.embedding import profiles
from svgenes._tools.mixture import Mixture
from svgenes._tools.neighborhoods import Neighborhoods
from svgenes._types import FloatArray

_COMPRESSION, _FLOOR = 0.5, 0.005
_ROUNDS = 4
_LEAST_AROUND = 1e-3
#: What agreeing with all its neighbours adds to a label's log odds.
_COHESION = 18


def sharpened(sections: Sequence[Neighborhoods], scores: Sequence[FloatArray], shares: FloatArray) -> FloatArray:
    """Let each node's own counts choose among the labels around it, under a Potts prior. Both are nodes x labels.

    Where single spots are noisy the prior prevails, and little changes. No label is lost altogether.
    """
    points, start = profiles(sections, scores, 0, _COMPRESSION), shares.argmax(axis=1)
    points -= points.mean(axis=0)
    mean = sparse.block_diag([each.mean for each in sections], format="csr")
    shares = first = np.eye(shares.shape[1], dtype=np.float32)[start]
    mixture = Mixture.of(points, first.T, _FLOOR * float(points.var(axis=0).sum()) + 1e-12)
    odds = np.log(mixture.shares(points).T)
    for _ in range(_ROUNDS):
        around = mean @ shares
        shares = special.softmax(np.where(around > _LEAST_AROUND, odds + _COHESION * around, -np.inf), axis=1)
    while len(lost := np.setdiff1d(start, shares.argmax(axis=1))):
        shares[start == lost[0]] = first[start == lost[0]]
    return shares
