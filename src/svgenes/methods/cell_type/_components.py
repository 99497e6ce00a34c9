"""The score test of one variance component, with the others fitted by restricted maximum likelihood."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from svgenes._runtime.threads import stop_if_interrupted
from svgenes._stats.design import inverse_root, solve
from svgenes._types import BoolArray, FloatArray, IntArray

_MAX_STEPS = 20
#: A step that promises less log-likelihood is not taken.
_SETTLED = 0.005
_GENES_AT_ONCE = 8


@dataclass(frozen=True, eq=False)
class Components:
    """``y ~ N(0, noise * (I + sum(ratio[k] Z[k] Z[k]')))`` on ``df`` dimensions, known by products with the Z."""

    #: ``Z'Z`` for all components' columns side by side, and the component of each column, in ascending order.
    gram: FloatArray
    owner: IntArray
    df: int

    @cached_property
    def _members(self) -> FloatArray:
        """Components x columns of zeros and ones."""
        return np.eye(self.owner[-1] + 1)[:, self.owner]

    def tests(self, projections: FloatArray, squares: FloatArray) -> FloatArray:
        """From each gene's ``Z'y`` and ``y'y``: the statistic, and the traces of that form's first three powers.

        The result is these four x genes x components.
        """
        ratios = np.zeros((len(squares), len(self._members)))
        found = np.empty((4, *ratios.shape))
        least = 1e-6 / (self._members @ self.gram.diagonal())
        for tested in range(ratios.shape[1]):
            ratios[:, tested], moving = 0, np.ones(len(ratios), bool)
            for steps_left in reversed(range(_MAX_STEPS)):
                stop_if_interrupted()
                for genes in _batches(ratios > 0, np.flatnonzero(moving)):
                    step, found[:, genes, tested] = self._step(
                        projections[genes], squares[genes], ratios[genes], tested, is_last=not steps_left
                    )
                    moved = np.minimum(ratios[genes] + step, 1e6)
                    ratios[genes], moving[genes] = np.where(moved > least, moved, 0), step.any(axis=1)
                if not moving.any():
                    break
        return found

    def _step(
        self, projections: FloatArray, squares: FloatArray, ratios: FloatArray, tested: int, *, is_last: bool
    ) -> tuple[FloatArray, FloatArray]:
        """For genes whose ratios are zero in the same places: the next step, or none and then the test."""
        members, active = self._members, np.flatnonzero(ratios[0, self.owner])
        rows, penalty = self.gram[active], 1 / ratios[:, self.owner[active]]
        inner = np.tile(rows[:, active], (len(ratios), 1, 1))
        np.einsum("gii->gi", inner)[:] += penalty
        root = inverse_root(inner)
        # With unit noise, Z'Py is ``scores`` and Z'PZ is ``gram`` less the square of ``root @ rows``.
        whitened = projections[:, None, active] @ root.mT
        noise = (squares - np.vecdot(whitened, whitened)[:, 0]) / self.df
        scores = (projections - (whitened @ root)[:, 0] @ rows) / np.sqrt(noise)[:, None]
        # The diagonal of Z'PZ needs that product only for the components that are neither active nor tested.
        variances, idle = np.zeros_like(scores), (ratios[0, self.owner] == 0) & (self.owner != tested)
        variances[:, active] = penalty * (1 - penalty * np.einsum("gab,gab->gb", root, root))
        explained = root @ rows[:, idle]
        variances[:, idle] = self.gram.diagonal()[idle] - np.einsum("gab,gab->gb", explained, explained)
        traces = variances @ members.T
        statistics = scores**2 @ members.T

        if len(active):  # The average information takes fewer steps than Fisher's, and needs no product of matrices.
            apart = scores[:, None] * members
            along = apart @ self.gram
            explained = along[..., active] @ root.mT
            information = along @ apart.mT - explained @ explained.mT
            information -= statistics[:, None] * statistics[..., None] / self.df
        else:
            information = members @ self.gram**2 @ members.T - traces[:, None] * traces[..., None] / self.df
        free = ((ratios > 0) | (statistics > traces)) & (np.arange(len(members)) != tested)
        gradient, information = (statistics - traces) * free, information * (free[:, None] & free[..., None])
        diagonal = np.einsum("gii->gi", information)
        diagonal[:] = np.where(diagonal > 0, diagonal * (1 + 1e-9), 1)
        step = solve(information, gradient)
        settled = ~(np.vecdot(step, gradient) / 4 >= _SETTLED) | is_last
        step[settled] = 0

        own, found = slice(*np.searchsorted(self.owner, [tested, tested + 1])), np.zeros((4, len(ratios)))
        explained = root[settled] @ rows[:, own]
        block = self.gram[own, own] - explained.mT @ explained
        powers = np.vecdot(block, block).sum(axis=1), np.vecdot(block @ block, block).sum(axis=1)
        found[:, settled] = statistics[settled, tested], np.einsum("gii->g", block), *powers
        return step, found


def _batches(is_active: BoolArray, genes: IntArray) -> Iterator[IntArray]:
    """The genes, in groups that have the same active components."""
    groups = defaultdict(list)
    for gene in genes:
        groups[is_active[gene].tobytes()].append(gene)
    for group in groups.values():
        yield from np.array_split(group, -(-len(group) // _GENES_AT_ONCE))
