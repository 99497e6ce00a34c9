"""Regions of high and low expression: accuracy beside esda, flat genes, and speed.

python benchmarks/locate.py {accuracy,null,speed}

Needs esda. Its statistics get log-normalised counts, 18 neighbours and Benjamini and Hochberg's correction by gene.
"""

import argparse
import warnings
from itertools import product

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse, stats

import svgenes as svg
from common import real, report, seconds, shuffled

REPEATS = 10


class Esda:
    """Getis and Ord's Gi* with its normal tail, and local Moran with the normal fit to 199 permutations."""

    def __init__(self, adata):
        from libpysal.weights import KNN

        counts = sparse.csr_array(adata.X)
        totals = np.maximum(counts.sum(axis=1), 1)
        self.values = (sparse.diags_array(np.median(totals) / totals) @ counts).log1p().tocsc().astype(float)
        self.weights = KNN.from_array(np.asarray(adata.obsm["spatial"], float), k=18, silence_warnings=True)

    def getis_ord(self, gene):
        from esda import G_Local

        z = G_Local(self.column(gene), self.weights, transform="B", star=True, permutations=0).Zs
        return np.sign(z) * self.called(z)

    def local_moran(self, gene):
        from esda import Moran_Local

        found = Moran_Local(self.column(gene), self.weights, permutations=199, seed=0, n_jobs=1)
        return (found.q == 1) * 1 * self.called(found.z_sim) - (found.q == 3) * 1 * self.called(found.z_sim)

    def column(self, gene):
        return self.values[:, [gene]].toarray().ravel()

    @staticmethod
    def called(z):
        return stats.false_discovery_control(2 * stats.norm.sf(np.abs(np.nan_to_num(z)))) < 0.05


def all_calls(adata, genes):
    """By method, spots x genes of -1, 0 and 1. esda is slow, and gets only the first ten genes."""
    svg.tl.locate(adata, adata.var_names[genes])
    peer = Esda(adata)
    calls = {"locate": adata.obsm["svg_hotspots"].to_numpy()}
    with warnings.catch_warnings(action="ignore"):
        for name, method in (("Getis-Ord", peer.getis_ord), ("local Moran", peer.local_moran)):
            calls[name] = np.column_stack([method(gene) for gene in genes[:10]])
    return calls


def shape(name, coords, rng):
    """Which spots a pattern covers."""
    unit = (coords - coords.min(axis=0)) / np.ptp(coords, axis=0).max()
    inner = unit[np.argsort(np.linalg.norm(unit - unit.mean(axis=0), axis=1))[: len(unit) // 2]]
    distances = np.linalg.norm(unit - rng.choice(inner, 5)[:, None], axis=2)
    waves = np.cos(unit @ rng.normal(0, 9, (2, 30)) + rng.uniform(0, 7, 30)).sum(axis=1)
    field, share = {
        "focus": (distances[0], 0.03),
        "five foci": (distances.min(axis=0), 0.1),
        "ring": (np.abs(distances[0] - 0.25), 0.1),
        "patches": (waves, 0.2),
    }[name]
    return field < np.quantile(field, share)


def with_genes(coords, depth, rates, rng, dispersion=0.1):
    """These genes, then 100 flat ones that measure the depth."""
    means = depth[:, None] / depth.mean() * np.c_[rates, np.full((len(depth), 100), 3)]
    counts = rng.poisson(means * rng.gamma(1 / dispersion, dispersion, means.shape))
    return ad.AnnData(sparse.csr_matrix(counts.astype(np.float32)), obsm={"spatial": coords})


def layouts(rng):
    cortex = real("dlpfc_151673")
    yield "Visium, real depth", np.asarray(cortex.obsm["spatial"], float), np.ravel(cortex.X.sum(axis=1))
    yield "10,000 cells", rng.uniform(size=(10_000, 2)), rng.lognormal(0, 0.4, 10_000)


def accuracy():
    rng, rows = np.random.default_rng(1), []
    cases = [("focus", 1, 3), ("five foci", 1, 3), ("ring", 1, 3), ("patches", 0.2, 4), ("patches", 5, 0.3)]
    for (layout, coords, depth), (name, mean, fold) in product(layouts(rng), cases):
        truth = np.column_stack([shape(name, coords, rng) for _ in range(REPEATS)])
        adata = with_genes(coords, depth, mean * np.where(truth, fold, 1), rng)
        row = {"Tissue": layout, "Pattern": name, "Counts a spot": mean, "Fold": fold}
        for method, calls in all_calls(adata, np.arange(REPEATS)).items():
            called = calls == np.sign(fold - 1)
            row[f"Overlap: {method}"] = ((called & truth).sum(axis=0) / (called | truth).sum(axis=0)).mean()
            row[f"False: {method}"] = ((called & ~truth).sum(axis=0) / np.maximum(called.sum(axis=0), 1)).mean()
        rows.append(row)
    table = pd.DataFrame(rows).round(3)
    report("locate_accuracy", table[[*table.columns[:4], *table.columns[4::2], *table.columns[5::2]]])


def nulls(rng):
    _, coords, depth = next(layouts(rng))
    size = (len(depth), 100)
    for name, rates, dispersion in (
        ("1 count a spot", np.ones(size), 0.01),
        ("overdispersed", np.full(size, 2), 3),
        ("sparse", np.full(size, 0.02), 0.1),
        ("high in 2% of spots", np.where(rng.uniform(size=size) < 0.02, 50, 0.2), 0.1),
    ):
        yield f"Real Visium depth, {name}", with_genes(coords, depth, rates, rng, dispersion), np.arange(100)
    for name in ("dlpfc_151673", "olfactory_bulb", "cosmx_lung", "slideseq_cerebellum"):
        adata = shuffled(real(name))
        commonest = np.argsort(-np.ravel(adata.X.sum(axis=0)))[:1000]
        yield f"{name}, shuffled", adata, rng.choice(commonest, 100, replace=False)


def null():
    rows = []
    for name, adata, genes in nulls(np.random.default_rng(2)):
        shares = {
            f"{method} ({calls.shape[1]} genes)": calls.any(axis=0).mean()
            for method, calls in all_calls(adata, genes).items()
        }
        rows.append({"Flat genes": name, **shares})
    report("locate_null", pd.DataFrame(rows))


def speed():
    cortex, rows = real("dlpfc_151673"), []
    genes = np.argsort(-np.ravel(cortex.X.sum(axis=0)))[:100]

    def timed(name, call, adata, n_genes, repeats=2):
        rows.append({"Call": name, "Spots": adata.n_obs, "Genes": n_genes, "Seconds": seconds(call, repeats)})

    timed("locate", lambda: svg.tl.locate(cortex, cortex.var_names[genes]), cortex, 100)
    peer = Esda(cortex)
    with warnings.catch_warnings(action="ignore"):
        timed("esda, Getis-Ord", lambda: [peer.getis_ord(gene) for gene in genes[:10]], cortex, 10)
        timed("esda, local Moran", lambda: [peer.local_moran(gene) for gene in genes[:10]], cortex, 10)
    report("locate_speed", pd.DataFrame(rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("accuracy", "null", "speed"))
    globals()[parser.parse_args().part]()
