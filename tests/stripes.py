"""Sections of striped regions, whose genes mean the same in every section."""

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse

_N_GENES, _N_MARKERS, _HEIGHT = 120, 8, 20


def striped(regions, *, width=8, fold=4, batch=0.0, seed=0):
    """A stripe of a square lattice for each letter. Genes 0 to 7 mark A, the next eight B, and so on.

    ``batch`` is the standard deviation of the logarithm of each gene's efficiency in this section.
    """
    rng = np.random.default_rng(seed)
    x, y = np.divmod(np.arange(len(regions) * width * _HEIGHT), _HEIGHT)
    letters = np.array(list(regions))[x // width]
    is_marker = np.array([ord(letter) - ord("A") for letter in letters])[:, None] == np.arange(_N_GENES) // _N_MARKERS
    level = np.random.default_rng(99).lognormal(0.5, 0.3, _N_GENES) * rng.lognormal(0, batch, _N_GENES)
    counts = rng.poisson(rng.lognormal(0, 0.2, (len(x), 1)) * level * np.where(is_marker, fold, 1))
    obs = pd.DataFrame({"domain": pd.Categorical(letters)}, index=[f"spot{number}" for number in range(len(x))])
    var = pd.DataFrame(index=[f"g{number}" for number in range(_N_GENES)])
    return ad.AnnData(sparse.csr_matrix(counts, dtype=np.float32), obs, var, obsm={"spatial": np.c_[x, y] + 0.5})
