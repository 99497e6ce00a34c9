"""Finding methods that are one test under two names."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import pandas as pd
from scipy.sparse.csgraph import connected_components

from svgenes._types import IntArray

_FEWEST_GENES = 30
#: The rank correlations from which two methods are one: among the genes that neither calls, and among all.
_ALIKE_ON_NOISE, _ALIKE_THROUGHOUT = 0.95, 0.998


def votes_of(results: Sequence[pd.DataFrame]) -> IntArray:
    """Number the methods' tables of genes so that near copies share a number.

    Any two sound methods agree on strong genes. Only copies also agree on the order of the genes that are noise.
    """
    alike = np.zeros((len(results), len(results)), bool)
    for first, second in combinations(range(len(results)), 2):
        pair = results[first], results[second]
        column = "log10_pval" if all(each["pval"].notna().any() for each in pair) else "score"
        values = pd.DataFrame(np.column_stack([each[column] for each in pair])).dropna()
        is_called = (pair[0]["significant"].to_numpy() | pair[1]["significant"].to_numpy())[values.index]
        alike[first, second] = _reaches(values[~is_called], _ALIKE_ON_NOISE) or _reaches(values, _ALIKE_THROUGHOUT)
    return connected_components(alike, directed=False)[1]


def _reaches(values: pd.DataFrame, correlation: float) -> bool:
    return len(values) >= _FEWEST_GENES and values.corr("spearman").to_numpy()[0, 1] >= correlation
