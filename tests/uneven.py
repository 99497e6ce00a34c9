"""Tissues whose depth varies in space, and the standard that their calls must meet."""

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse, stats

import svgenes as svg


def field(coords, length, rng):
    """A smooth random pattern with mean 0 and variance 1."""
    waves = np.cos(coords @ rng.normal(0, 1 / length, (2, 60)) + rng.uniform(0, 2 * np.pi, 60)).sum(axis=1)
    return stats.zscore(waves)


def flat_means(rng, n_spots=2000, n_genes=200, level=3.0, spread=0.5):
    """Positions, and the means of genes that follow nothing but depth."""
    coords = rng.uniform(size=(n_spots, 2))
    depth = np.exp(0.4 * field(coords, 0.1, rng)) * rng.lognormal(0, 0.3, n_spots)
    return coords, np.outer(depth, level * rng.lognormal(0, spread, n_genes))


def with_patterns(coords, means, rng, n_spatial=10, strength=0.5):
    means[:, :n_spatial] *= np.exp(strength * np.column_stack([field(coords, 0.15, rng) for _ in range(n_spatial)]))
    return coords, means


def with_markers(coords, means, n_spatial=10, fold=5):
    """The first genes are abundant and raised in the east, enough to distort the totals."""
    means[:, :n_spatial] *= 3 * np.where(coords[:, :1] > 0.6, fold, 1)
    return coords, means


def counted(coords, means, rng):
    counts = rng.poisson(means * rng.gamma(10, 0.1, means.shape))
    adata = ad.AnnData(sparse.csr_matrix(counts, dtype=np.float32), obsm={"spatial": coords})
    adata.var_names = [f"g{number}" for number in range(adata.n_vars)]
    adata.obs["side"] = pd.Categorical(np.where(coords[:, 0] > 0.6, "east", "west"))
    adata.obs["kind"] = pd.Categorical(rng.choice(["A", "B"], len(coords)))
    return adata


def assert_right(adata, n_spatial=10, n_genes=None, *, power=0.9, **arguments):
    """The first genes are found, and few of the others. Return the results in the order of ``var``."""
    svg.tl.detect(adata, **arguments)
    table = svg.get.results(adata).loc[adata.var_names]
    called = table["significant"].to_numpy()[:n_genes]
    assert called[:n_spatial].sum() >= power * n_spatial
    assert called[n_spatial:].sum() <= max(3, 0.12 * called.sum())
    return table


def params(adata):
    return list(adata.uns["svg"].values())[-1]["params"]
