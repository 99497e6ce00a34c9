"""A null that allows for molecules which are counted in a neighbouring spot.

A cell that is rich in a gene by chance passes some of it on, so neighbours are alike in a gene without any pattern.
Counting noise is not passed on in this way. The likeness is therefore a multiple of the gene's variance beyond counting
noise, the same multiple for all genes, and it reaches no further than the next spots.
"""

from dataclasses import dataclass, replace

import numpy as np

from svgenes._types import Block, FloatArray
from svgenes.methods import Genes, Section
from svgenes.methods.multiscale._null import ADJACENT_CORRELATION, Statistics

_LEAST_GENES, _MOST_GENES, _ENOUGH_VALUES = 16, 128, 2**17
#: In a smaller section spill-over adds little, and real layers are often as thin as a spot.
_LEAST_SPOTS = 750
#: A gene's own multiple may differ from the common one by about this share.
_SPREAD = 0.3
#: The multiple when a fifth of the molecules stray. Twice as much takes a third, and more is the tissue's own pattern.
_USUAL = 0.5
_OUTLYING_Z, _CLEARLY_FLAT_Z = 2.5, 1.5
_LEAST_FLAT_SHARE, _QUIET_SHARE = 0.27, 0.65


def telling_genes(section: Section, genes: Genes) -> list[Block]:
    """The few genes that are seen in the most spots, and so vary most beyond counting noise; or none."""
    is_counted = section.is_counts and section.kind == "counts"
    if not is_counted or section.n_spots < _LEAST_SPOTS or len(genes.n_nonzero) < _LEAST_GENES:
        return []
    ranked = np.sort(genes.n_nonzero)[::-1][:_MOST_GENES]
    n_genes = max(np.searchsorted(np.cumsum(ranked), _ENOUGH_VALUES), _LEAST_GENES)
    chosen = genes.n_nonzero >= ranked[:n_genes][-1]
    n_parts = 1 if genes.n_nonzero[chosen].sum() < 2 * _ENOUGH_VALUES else 4  # For the threads to share.
    turn = np.cumsum(chosen) % n_parts
    return [block for part in range(n_parts) for block in genes.map(_as_it_is, chosen & (turn == part))]


def _as_it_is(block: Block) -> Block:
    return block


@dataclass(frozen=True, eq=False)
class SharedBursts:
    """How much of a spot's excess variance its neighbours have in common with it, all of them together."""

    multiple: float
    #: Per level, the kernel between neighbours as a share of that between a spot and itself.
    reach: FloatArray

    @classmethod
    def of(cls, found: Statistics, excess: FloatArray, distances: FloatArray) -> "SharedBursts | None":
        """From some genes, their ``excess`` share of variance, and the neighbours' distance in each level's lengths.

        None if the genes show nothing of the kind, or if nearly all have patterns that hide it.
        """
        reach = np.exp(-1.4 * distances**2)  # Close to the overlap of two tents.
        steps = np.nan_to_num(found.diagonal * excess[:, None] * reach)
        noise = np.hypot(1, _SPREAD * _USUAL * steps)
        steps, z = steps / noise, np.nan_to_num(found.z) / noise
        # Each gene's multiple by generalised least squares, so that what it leaves over says nothing of its error.
        new_steps, new_z = _innovations(steps), _innovations(z)
        weights = np.vecdot(new_steps, new_steps)
        own = np.vecdot(new_steps, new_z) / np.maximum(weights, 1e-12)
        left_over = (z - own[:, None] * steps).max(axis=1)
        is_flat = left_over < _OUTLYING_Z
        if not weights[is_flat].any():
            return None
        multiple = _robust_mean(own[is_flat], weights[is_flat])
        # A fine pattern looks the same in one gene, but raises its excess. Spill-over shows in the other genes too.
        is_quiet = is_flat & (excess <= np.quantile(excess[weights > 0], _QUIET_SHARE))
        precision = np.sqrt(weights[is_quiet].sum() + 1e-12)
        quiet_z = weights[is_quiet] @ own[is_quiet] / precision
        # Each of these rules spill-over out at 0, and leaves no doubt from 1.
        clear = min(multiple * np.sqrt(weights[is_flat].sum()) - 2, quiet_z - 0.8)
        common = 3 - (multiple * precision - quiet_z)
        plausible = 3 - multiple / _USUAL
        # Where nearly all genes have patterns, faint ones would pass for spill-over, and few calls can be false.
        visible = 20 * (((left_over < _CLEARLY_FLAT_Z).sum() + 4) / (len(z) + 8) - _LEAST_FLAT_SHARE)
        multiple *= float(np.clip(min(clear, common, plausible, visible), 0, 1))
        return cls(multiple, reach) if multiple > 0 else None

    def taken_from(self, found: Statistics, excess: FloatArray) -> Statistics:
        """The statistics against this null, in which they have a higher mean and a wider spread."""
        likeness = self.multiple * excess[:, None] * self.reach
        shift = likeness * found.diagonal
        spread = np.hypot(1 + likeness, _SPREAD * shift)
        return replace(
            found, z=(found.z - shift) / spread, error=found.error * spread, share_error=found.share_error * spread
        )


def _robust_mean(values: FloatArray, weights: FloatArray) -> float:
    """Huber's, where the weights are the values' precisions."""
    mean, bound = 0.0, 1.5 / np.sqrt(np.maximum(weights, 1e-12))
    for _ in range(12):
        mean += weights @ np.clip(values - mean, -bound, bound) / weights.sum()
    return float(mean)


def _innovations(by_level: FloatArray) -> FloatArray:
    """What each level adds to the one before, scaled so that null statistics become independent with unit variance."""
    later = (by_level[:, 1:] - ADJACENT_CORRELATION * by_level[:, :-1]) / np.sqrt(1 - ADJACENT_CORRELATION**2)
    return np.c_[by_level[:, 0], later]
