"""How many domains a tissue has, judged on spots that had no part in drawing them."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import stats
from scipy.spatial import KDTree

from svgenes._tools.embedding import Embedding
from svgenes._tools.ensemble import Ensemble
from svgenes._tools.neighborhoods import Neighborhoods
from svgenes._tools.sharpening import sharpened
from svgenes._types import FloatArray, IntArray

_CANDIDATES = (*range(2, 13), 14, 16, 18, 20, 24, 28)
_NODES_PER_DOMAIN, _NODES_PER_COMPONENT = 10, 12
_ENSEMBLE = Ensemble(n_fits=6, n_voters=800)
_SIGNIFICANCE = 1e-4
_LEAST_INFORMATION = 0.02
#: Information must grow faster than this power of the number of domains: by a quarter when the number doubles.
_LEAST_GROWTH = 1 / 3
_PATIENCE = 5
_FLOOR = 0.003


def domain_evidence(drawing: Sequence[Neighborhoods], testing: Sequence[Neighborhoods]) -> pd.DataFrame:
    """A row for each number of domains, from two interleaved halves of each section."""
    embedding = Embedding.of(drawing)
    scores, held_out = embedding.scores(drawing), np.vstack(embedding.scores(testing, pooling=0)).astype(float)
    held_out = held_out[:, : max(len(held_out) // _NODES_PER_COMPONENT, 1)]
    starts = np.cumsum([0, *map(len, drawing)])
    nearest = np.concatenate(
        [start + KDTree(own.coords).query(other.coords)[1] for start, own, other in zip(starts, drawing, testing)]
    )
    information = {1: 0.0}
    for n_domains in _CANDIDATES:
        if n_domains * _NODES_PER_DOMAIN > starts[-1] or not _judged(information)["chosen"].tail(_PATIENCE).any():
            break
        votes = _ENSEMBLE.votes(drawing, scores, n_domains, _ENSEMBLE.steps(drawing, scores, n_domains))
        information[n_domains] = _information(held_out, sharpened(drawing, scores, votes).argmax(axis=1)[nearest])
    return _judged(information)


def _judged(information: dict[int, float]) -> pd.DataFrame:
    """``needed`` is the information with which a number of domains would be as good as the chosen one."""
    counts, values = np.array(list(information)), np.array(list(information.values()))
    growth = counts**_LEAST_GROWTH
    worth = np.where(values >= _LEAST_INFORMATION, values / growth, 0)
    needed = np.maximum(worth.max() * growth, _LEAST_INFORMATION)
    chosen = counts == counts[worth.argmax()]
    return pd.DataFrame({"n_domains": counts, "information": values, "needed": needed, "chosen": chosen})


def _information(values: FloatArray, labels: IntArray) -> float:
    """The gain in a Gaussian's log likelihood per spot from knowing the labels; 0 if it is not significant."""
    values = values - values.mean(axis=0)
    members = np.eye(labels.max() + 1)[labels]
    sums, total = members.T @ values, values.T @ values
    # Without a floor, a further domain would gain much by setting aside the few spots on a very sharp border.
    total += _FLOOR * (np.trace(total) or 1) * np.eye(len(total))
    within = total - (sums.T / np.maximum(members.sum(axis=0), 1)) @ sums
    gain = (np.linalg.slogdet(total)[1] - np.linalg.slogdet(within)[1]) / 2
    # Bartlett's approximation to the null of Wilks' lambda.
    n_spots, n_groups = members.shape
    freedom, factor = (n_groups - 1) * len(total), 2 * max(n_spots - 1 - (len(total) + n_groups) / 2, 1)
    if stats.chi2.sf(factor * gain, freedom) > _SIGNIFICANCE:
        return 0.0
    # As in Akaike's criterion, chance counts twice: it raises the fit to these spots and lowers that to new ones.
    return max(float(gain - 2 * freedom / factor), 0)
