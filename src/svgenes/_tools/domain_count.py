"""How many domains a tissue has, judged on spots that had no part in drawing them."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import stats
from scipy.spatial import KDTree

from svgenes._tools.embedding import Embedding
from svgenes._tools.ensemble import Ensemble
from svgenes._tools.neighborhoods import Neighborhoods
from svgenes._types import FloatArray, IntArray

_CANDIDATES = (*range(2, 13), 14, 16, 18, 20, 24, 28)
_NODES_PER_DOMAIN = 10
_ENSEMBLE = Ensemble(n_fits=6, n_voters=800)
_SIGNIFICANCE = 1e-4
_LEAST_INFORMATION = 0.02
#: A further domain must add this share of the most information that any number gives.
_PRICE = 0.035


def domain_evidence(drawing: Sequence[Neighborhoods], testing: Sequence[Neighborhoods]) -> pd.DataFrame:
    """A row for each number of domains, from two interleaved halves of each section."""
    embedding = Embedding.of(drawing)
    scores, held_out = embedding.scores(drawing), np.vstack(embedding.scores(testing, pooling=0)).astype(float)
    starts = np.cumsum([0, *map(len, drawing)])
    nearest = np.concatenate(
        [start + KDTree(own.coords).query(other.coords)[1] for start, own, other in zip(starts, drawing, testing)]
    )
    information = {1: 0.0}
    for n_domains in _CANDIDATES:
        if n_domains * _NODES_PER_DOMAIN > starts[-1] or _has_levelled_off(information):
            break
        votes = _ENSEMBLE.votes(drawing, scores, n_domains, _ENSEMBLE.steps(drawing, scores, n_domains))
        information[n_domains] = _information(held_out, votes.argmax(axis=1)[nearest])
    table = pd.DataFrame({"n_domains": list(information), "information": list(information.values())})
    price = max(_PRICE * table["information"].max(), _LEAST_INFORMATION)
    table["net_information"] = table["information"] - price * (table["n_domains"] - 1)
    return table.assign(chosen=table.index == table["net_information"].idxmax())


def _has_levelled_off(information: dict[int, float]) -> bool:
    counts, values = np.array(list(information)), np.array(list(information.values()))
    best = np.argmax(values - max(_PRICE * values.max(), _LEAST_INFORMATION) * counts)
    return bool(len(values) - best > 5)


def _information(values: FloatArray, labels: IntArray) -> float:
    """The gain in a Gaussian's log likelihood per spot from knowing the labels, beyond chance; 0 if not significant."""
    values = values - values.mean(axis=0)
    members = np.eye(labels.max() + 1)[labels]
    sums, total = members.T @ values, values.T @ values
    total += 1e-9 * (np.trace(total) or 1) * np.eye(len(total))
    within = total - (sums.T / np.maximum(members.sum(axis=0), 1)) @ sums
    gain = (np.linalg.slogdet(total)[1] - np.linalg.slogdet(within)[1]) / 2
    # Bartlett's approximation to the null of Wilks' lambda.
    n_spots, n_groups = members.shape
    freedom, factor = (n_groups - 1) * len(total), 2 * max(n_spots - 1 - (len(total) + n_groups) / 2, 1)
    return float(gain - freedom / factor) if stats.chi2.sf(factor * gain, freedom) < _SIGNIFICANCE else 0.0
