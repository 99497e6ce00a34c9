"""Single cells whose molecules stray in ways that the package's own simulator does not use."""

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse
from scipy.spatial import KDTree

import svgenes as svg


def wave(xy, scale, rng):
    """A smooth random field of unit variance."""
    values = np.cos(xy @ rng.normal(0, 1 / scale, (2, 32)) + rng.uniform(0, 7, 32)).sum(axis=1)
    return (values - values.mean()) / values.std()


def _strayed(counts, xy, spill, route, rng):
    distance, near = (found[:, 1:] for found in KDTree(xy).query(xy, 2 if route == "nearest" else 13))
    chance = np.exp(-(distance**2 - distance[:, :1] ** 2) * len(xy) / 2)
    chance /= chance.sum(axis=1, keepdims=True)
    lost = rng.binomial(counts, spill * (rng.uniform(0, 2, (len(xy), 1)) if route == "uneven" else 1))
    cell, gene = (index.repeat(lost[lost > 0]) for index in np.nonzero(lost))
    target = near[cell, (rng.random((len(cell), 1)) > chance.cumsum(axis=1)[cell, :-1]).sum(axis=1)]
    moved = sparse.coo_array((np.ones(len(cell), int), (target, gene)), counts.shape).toarray()
    return counts + moved - (0 if route == "copied" else lost), cell, target


def cells(
    *,
    n_cells=8000,
    n_genes=160,
    n_types=4,
    spill=0.15,
    route="nearest",
    markers=True,
    depth_spread=0.0,
    dispersion=0.1,
    strength=0.5,
    kinds=("field",),
    hidden=None,
    sampled=1.0,
    seed=0,
):
    """A fifth of the genes vary in one type that expresses them; ``varm["varies"]`` is genes x types of truth.

    ``route`` is "nearest", "kernel", "uneven" (a rate for each cell) or "copied" (the source loses nothing). ``kinds``
    of pattern are "field", "induced" (by a neighbouring type) and "shared" (by all types). The last type may be
    ``hidden``: "unlabelled", "dropped" from the table, or "merged" with the first.
    """
    rng = np.random.default_rng(seed)
    xy = rng.uniform(size=(n_cells, 2))
    kind = np.argmax([1.3 * wave(xy, 0.05, rng) + rng.gumbel(size=n_cells) for _ in range(n_types)], axis=0)
    home = np.arange(n_genes) % n_types
    level = rng.lognormal(0, 0.5, n_genes) * rng.lognormal(0, 0.3 if markers else 0.8, (n_types, n_genes))
    is_marker = markers & (np.arange(n_genes) < 0.6 * n_genes)
    level[:, is_marker] *= np.where(home == np.arange(n_types)[:, None], 3, 0.05)[:, is_marker]
    level *= rng.lognormal(0, depth_spread, (n_types, 1))
    mean = level[kind] * np.exp(rng.normal(0, 0.3, n_cells) + 0.2 * wave(xy, 0.2, rng))[:, None]

    varies, pattern = np.zeros((n_genes, n_types), bool), np.full(n_genes, "", object)
    near = KDTree(xy).query(xy, 11)[1][:, 1:]
    eligible = np.flatnonzero(home < n_types - (hidden is not None))
    for gene, name in zip(rng.permutation(eligible)[: n_genes // 5], np.resize(kinds, n_genes)):
        if name == "shared" and is_marker[gene]:
            continue
        varies[gene, slice(None) if name == "shared" else home[gene]], pattern[gene] = True, name
        if name == "induced":
            log_fold = 4 * strength * (kind[near] == (home[gene] + 1) % n_types).mean(axis=1) ** 0.5
        else:
            log_fold = strength * wave(xy, rng.uniform(0.04, 0.15), rng)
        mean[:, gene] *= np.where(varies[gene, kind], np.exp(log_fold - log_fold.mean()), 1)
    counts = rng.poisson(mean * rng.gamma(1 / dispersion, dispersion, mean.shape))
    counts, source, target = _strayed(counts, xy, spill, route, rng)

    adata = ad.AnnData(sparse.csr_matrix(counts, dtype=np.float32), obsm={"spatial": xy})
    adata.obs["foreign"] = np.bincount(target, kind[source] != kind[target], n_cells) / counts.sum(axis=1).clip(1)
    is_last, names = kind == n_types - 1, [f"type {number}" for number in range(n_types)]
    codes = np.where(is_last, {"unlabelled": -1, "merged": 0}.get(hidden, kind), kind)
    adata.obs["cell_type"] = pd.Categorical.from_codes(codes, names)
    adata.varm["varies"], adata.var["pattern"] = pd.DataFrame(varies, adata.var_names, names), pattern
    return adata[(rng.random(n_cells) < sampled) & ~(is_last & (hidden == "dropped"))].copy()


def judged(adata, method="multiscale", *, ignore=(), **arguments):
    """The share of the (gene, type) calls that are false, and the share of the true ones that are made."""
    svg.tl.detect(adata, method, **(arguments or {"cell_type_key": "cell_type"}))
    table = svg.get.results(adata, by="group")
    table = table[~table["group"].isin(ignore)]
    is_true = adata.varm["varies"].stack().loc[list(zip(table["gene"], table["group"]))].to_numpy()
    called = table["significant"].to_numpy()
    return (called & ~is_true).sum() / max(called.sum(), 1), called[is_true].mean() if is_true.any() else np.nan


def spots(
    *, n_spots=4000, n_genes=300, n_types=5, error=0.3, route="noise", strength=0.7, markers=True, mixing=0.0, seed=0
):
    """Mixtures whose ``obsm["proportions"]`` are wrong by "noise", by "region", or by a real "deconvolution".

    A larger ``mixing`` makes the spots more alike in their shares.
    """
    rng = np.random.default_rng(seed)
    xy = rng.uniform(size=(n_spots, 2))
    fields = np.column_stack([wave(xy, 0.08, rng) for _ in range(n_types)])
    shares = rng.gamma(0.6 * np.exp(fields) + mixing) + 1e-9
    shares /= shares.sum(axis=1, keepdims=True)
    home = np.arange(n_genes) % n_types
    level = rng.lognormal(-0.3, 0.5, n_genes) * rng.lognormal(0, 0.3 if markers else 0.8, (n_types, n_genes))
    is_marker = markers & (np.arange(n_genes) < 0.5 * n_genes)
    level[:, is_marker] *= np.where(home == np.arange(n_types)[:, None], 4, 0.05)[:, is_marker]
    mean, varies = shares @ level, np.zeros((n_genes, n_types), bool)
    for gene in rng.permutation(n_genes)[: n_genes // 5]:
        fold = np.exp(strength * wave(xy, rng.uniform(0.04, 0.15), rng))
        mean[:, gene] += shares[:, home[gene]] * level[home[gene], gene] * (fold / fold.mean() - 1)
        varies[gene, home[gene]] = True
    counts = rng.poisson(mean * rng.lognormal(0, 0.3, (n_spots, 1)) * rng.gamma(10, 0.1, mean.shape))

    if route == "deconvolution":
        reference, given = level * rng.lognormal(0, 2 * error, level.shape), np.ones_like(shares)
        for _ in range(15):
            given *= counts / (given @ reference) @ reference.T / reference.sum(axis=1)
    else:
        regional = np.column_stack([wave(xy, 0.1, rng) for _ in range(n_types)])
        given = ((1 - error) * shares + error / n_types) * np.exp(
            2 * error * (regional if route == "region" else rng.normal(size=shares.shape))
        )
    adata, names = (
        ad.AnnData(sparse.csr_matrix(counts, dtype=np.float32)),
        [f"type {number}" for number in range(n_types)],
    )
    adata.obsm["spatial"] = xy
    adata.obsm["proportions"] = pd.DataFrame(given / given.sum(axis=1, keepdims=True), adata.obs_names, names)
    adata.varm["varies"] = pd.DataFrame(varies, adata.var_names, names)
    return adata
