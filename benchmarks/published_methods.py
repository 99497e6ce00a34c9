"""Every method's false positives on real sections with shuffled spots, and its cost on 100,000 cells x 50 genes.

The part "approximations" compares the shortcuts that some methods take on large sections with their exact results.
With method keys as arguments, only those are run and nothing is saved.
"""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from unittest.mock import patch

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse

import svgenes as svg
from common import real, report, shuffled
from svgenes.methods import Method, all_methods

# Genes rise and fall together with depth, so one shuffle is nearly one draw: each section's genes share out several.
SHUFFLES = {"olfactory_bulb": 30, "dlpfc_151673": 3, "slideseq_cerebellum": 1}
#: By method: its options, the number of spots beyond which it takes a shortcut, and values of that to try.
SHORTCUTS = {
    "haystack": ({}, "nonparametric.haystack._MOST_UNGROUPED", {"random sets made of groups": 20_000}),
    "scgco": ({}, "graph.scgco._MOST_FOR_QHULL", {"triangles in another order": 0}),
    "spagene": ({"variant": "sparse"}, "graph.spagene._MOST_SPARSE_NODES", {"pools of 2": 15_000, "pools of 20": 1500}),
    "spagft": ({}, "graph.spagft._MOST_NODES", {"pools of 2": 15_000, "pools of 10": 3000, "pools of 50": 600}),
}


def annotate(adata: ad.AnnData) -> ad.AnnData:
    """Give every category of method its input: four bands, three cell types and two features that follow them."""
    rng = np.random.default_rng(0)
    place = pd.DataFrame(np.asarray(adata.obsm["spatial"], float)[:, :2]).rank(pct=True).to_numpy()
    adata.obs["band"] = pd.Categorical(np.minimum(4 * place[:, 1], 3).astype(int))
    weights = rng.gamma(0.5 + 2 * np.c_[place, 1 - place[:, 0]])
    adata.obsm["mixture"] = weights / weights.sum(axis=1, keepdims=True)
    adata.obsm["features"] = place + rng.normal(0, 0.3, place.shape)
    return adata


def null_copies(name: str) -> list[ad.AnnData]:
    section = annotate(real(name))
    return [shuffled(section, seed) for seed in range(SHUFFLES[name])]


def inputs_of(method: type[Method]) -> dict[str, str]:
    inputs = {"overall": {}, "cell_type": {"cell_type_key": "mixture"}, "domain": {"domain_key": "band"}}
    return inputs[method.info.category] | ({"features_key": "features"} if method().needs_histology else {})


def validity(method: type[Method], nulls: dict[str, list[ad.AnnData]], n_genes: int) -> dict[str, object]:
    has_pvalues = method.info.pvalues or method.info.default_perms
    if not has_pvalues and not method.can_shuffle():
        return {}
    arguments = inputs_of(method) | ({} if has_pvalues else {"n_perms": 999})
    row, pooled = {}, []
    for name, copies in nulls.items():
        sample = np.random.default_rng(0).permutation(np.flatnonzero(copies[0].X.getnnz(axis=0)))[:n_genes]
        found = []
        for null, genes in zip(copies, np.array_split(sample, len(copies))):
            svg.tl.detect(null, method.info.key, mask_var=np.isin(np.arange(null.n_vars), genes), **arguments)
            found.append(svg.get.results(null)["pval"].dropna())
        pooled.append(pd.concat(found))
        row[f"{name} % < 0.05"] = 100 * (pooled[-1] < 0.05).mean()
    pvalues = pd.concat(pooled)
    return row | {
        "tests": len(pvalues),
        "% < 0.05": 100 * (pvalues < 0.05).mean(),
        "% < 0.001": 100 * (pvalues < 0.001).mean(),
    }


def cost(method: type[Method]) -> dict[str, float]:
    if (method.info.max_spots or 100_000) < 100_000:
        return {}
    rng = np.random.default_rng(0)
    coords = rng.uniform(0, 3000, (100_000, 2))
    waves = np.cos(coords @ rng.normal(0, 0.005, (2, 50))) * (np.arange(50) < 15)
    counts = rng.poisson(rng.lognormal(0, 0.4, (len(coords), 1)) * rng.lognormal(-1, 1, 50) * np.exp(0.5 * waves))
    adata = annotate(ad.AnnData(sparse.csr_matrix(counts, dtype=np.float32), obsm={"spatial": coords}))
    svg.tl.detect(adata[:400, :10].copy(), method.info.key, **inputs_of(method))
    wall, cpu = time.perf_counter(), time.process_time()
    svg.tl.detect(adata, method.info.key, **inputs_of(method))
    return {
        "seconds": time.perf_counter() - wall,
        "CPU seconds": time.process_time() - cpu,
        "peak GiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    }


def approximations(method: type[Method]) -> list[dict[str, object]]:
    if (key := method.info.key) not in SHORTCUTS:
        return []
    options, limit, trials = SHORTCUTS[key]
    adata = svg.datasets.simulate(30_000, 1000, layout="scattered", mean_count=0.1, rng=0)

    def results(data: ad.AnnData, most: int) -> pd.DataFrame:
        with patch(f"svgenes.methods.{limit}", most):
            return svg.get.results(svg.tl.detect(data, key, copy=True, **options)).loc[adata.var_names]

    exact, rows = results(adata, adata.n_obs), []
    for name, most in trials.items():
        found = results(adata, most)
        rows.append(
            {
                "method": key,
                "shortcut": name,
                "rank correlation of scores": exact["score"].corr(found["score"], "spearman"),
                "called without it": exact["significant"].sum(),
                "called with it": found["significant"].sum(),
                "called by both": (exact["significant"] & found["significant"]).sum(),
                "shuffled % < 0.05": 100 * (results(shuffled(adata, 0), most)["pval"] < 0.05).mean(),
            }
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["validity", "cost", "approximations"])
    parser.add_argument("methods", nargs="*")
    parser.add_argument("--genes", type=int, default=4500, help="genes drawn at random from each section")
    args = parser.parse_args()
    methods = [method for method in all_methods() if method.info.key in args.methods or not args.methods]
    nulls = {name: null_copies(name) for name in SHUFFLES} if args.part == "validity" else {}
    rows = []
    for method in methods:
        if args.part == "approximations":
            rows += approximations(method)
            continue
        if args.part == "validity":
            measured = validity(method, nulls, args.genes)
        else:
            # A process each, so that the peak memory is the method's own.
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                measured = pool.submit(cost, method).result()
        if measured:
            rows.append({"method": method.info.key, "category": method.info.category, **measured})
            print(
                *(f"{name}: {value:.3g}" if isinstance(value, float) else value for name, value in rows[-1].items()),
                flush=True,
            )
    if not args.methods:
        report(f"methods_{args.part}", pd.DataFrame(rows))


if __name__ == "__main__":
    main()
