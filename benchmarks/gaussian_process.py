"""The Gaussian-process methods: published tables, BOOST-GP against a long sampler, the shortcuts' errors, and time."""

import argparse
import time
from unittest.mock import patch

import anndata as ad
import numpy as np
import pandas as pd
from scipy import special, stats
from scipy.spatial.distance import cdist

import svgenes as svg
from common import DATA, real, report
from svgenes._space.kernels import length_grid
from svgenes.methods.gaussian_process import gpcounts, svca
from svgenes.methods.kernel_free import boosthmi

METHODS = ("spatialde", "nnsvg", "somde", "svca", "spark", "gpcounts", "boostgp")


def results(adata: ad.AnnData, method: str, genes: pd.Index, **options: object) -> pd.DataFrame:
    svg.tl.detect(adata, method, mask_var=adata.var_names.isin(genes), **options)
    return svg.get.results(adata).query("status == 'ok'")


def comparison(ours: pd.DataFrame, calls: pd.Series, adjustment: str) -> dict[str, float]:
    """Their calls beside those that their rule makes of our ``pval_published``, and beside our own."""
    theirs = calls[ours.index]
    alike = stats.false_discovery_control(ours["pval_published"], method=adjustment) < 0.05
    return {
        "genes": len(ours),
        "published calls": theirs.sum(),
        "calls by the published rule": alike.sum(),
        "in both": (alike & theirs).sum(),
        "significant": ours["significant"].sum(),
        "published calls that are significant": (ours["significant"] & theirs).sum(),
        "published calls among as many top genes": theirs[ours["rank"] <= theirs.sum()].sum(),
    }


def published() -> None:
    folder, rows = DATA / "published", []
    bulb, breast, cortex = real("olfactory_bulb"), real("breast_cancer_4_sections"), real("dlpfc_151673")
    layer2 = breast[breast.obs["section"] == breast.obs["section"].cat.categories[1]].copy()
    for name, adata, file in (("bulb", bulb, "mob_rep11"), ("breast layer 2", layer2, "breast_layer2")):
        table = pd.read_csv(folder / f"{file}_spatialde.csv.gz").drop_duplicates("g").set_index("g")
        ours = results(adata, "spatialde", table.index, classify=False)
        # Smaller differences are the noise of their optimiser.
        correlation = stats.spearmanr(ours["llr"].round(2), table["LLR"][ours.index].round(2))[0]
        found = comparison(ours, table["qval"] < 0.05, "bh")
        rows.append({"method": "spatialde", "data": name, "spots": adata.n_obs, "Spearman": correlation, **found})

    table = pd.read_csv(folder / "mob_rep11_spark.tsv.gz", sep="\t")
    ours = results(bulb, "spark", table.index)
    correlation = stats.spearmanr(ours["pval_published"], table["combined_pvalue"][ours.index])[0]
    found = comparison(ours, table["adjusted_pvalue"] < 0.05, "by")
    rows.append({"method": "spark", "data": "bulb", "spots": bulb.n_obs, "Spearman": correlation, **found})

    names = pd.read_csv(folder / "dlpfc_151673_spatialde_significant.csv.gz")["gene_name"]
    ours = results(cortex, "spatialde", cortex.var_names, classify=False)
    found = comparison(ours, pd.Series(cortex.var_names.isin(names), cortex.var_names), "bh")
    rows.append({"method": "spatialde", "data": "DLPFC 151673", "spots": cortex.n_obs, **found})
    report("gaussian_process_published", pd.DataFrame(rows))


def sampled_probability(counts: np.ndarray, coords: np.ndarray, prior_scale: float, n_steps: int = 6000) -> np.ndarray:
    """Genes x chains: the share of steps that a Metropolis sampler of BOOST-GP's model spends in the spatial model.

    Both models have prior probability 1/2. The log mean, intercept included, is ``sd * factor @ noise``.
    """
    rng, n_chains, n_spots = np.random.default_rng(0), 16, len(coords)
    kernels = [np.exp(-cdist(coords, coords, "sqeuclidean") / (2 * length**2)) for length in length_grid(coords)]
    values, vectors = np.linalg.eigh(np.array([np.eye(n_spots), *kernels]) + 1)
    values = np.maximum(values, 1e-8)
    factors, inverses = ((vectors * values[:, None] ** power) @ vectors.mT for power in (0.5, -0.5))
    log_prior = np.log([9, 0.5, *8 * [1], 0.5])
    observed = np.repeat(counts, n_chains, axis=0)
    n = len(observed)

    def log_mean(model: np.ndarray, sd: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return sd[:, None] * (noise @ factors)[model, np.arange(n)]

    def log_likelihood(x: np.ndarray, size: np.ndarray) -> np.ndarray:
        r = size[:, None]
        log_nb = special.gammaln(observed + r) - special.gammaln(r) + r * np.log(r) + observed * x
        log_nb -= (observed + r) * np.log(r + np.exp(x))
        return np.where(observed == 0, np.logaddexp(0, log_nb), log_nb).sum(axis=1)

    state = {
        "model": np.zeros(n, int),
        "sd": np.full(n, 0.6),
        "noise": np.zeros((n, n_spots)),
        "size": np.full(n, 10.0),
    }
    spatial = np.zeros(n)

    def propose(current: np.ndarray, log_odds: np.ndarray | float = 0, **changes: np.ndarray) -> np.ndarray:
        new = state | changes
        proposed = log_likelihood(log_mean(new["model"], new["sd"], new["noise"]), new["size"])
        accepted = np.log(rng.random(n)) < proposed - current + log_odds
        for name, value in changes.items():
            state[name][accepted] = value[accepted]
        return np.where(accepted, proposed, current)

    fit = log_likelihood(log_mean(state["model"], state["sd"], state["noise"]), state["size"])
    for step in range(n_steps):
        for turn in (0.1, 0.2, 0.3):
            fit = propose(fit, noise=np.cos(turn) * state["noise"] + np.sin(turn) * rng.normal(size=(n, n_spots)))
        fit = propose(fit, size=np.exp(rng.uniform(0, np.log(100), n)))
        other = np.clip(state["model"] + rng.choice([-1, 1], n), 0, 10)
        fit = propose(fit, log_prior[other] - log_prior[state["model"]], model=other)
        # Gibbs steps for the model and the variance, given the log means.
        whitened = log_mean(state["model"], state["sd"], state["noise"]) @ inverses
        rate, shape = prior_scale + (whitened**2).sum(axis=2) / 2, 3 + n_spots / 2
        log_mass = (log_prior - np.log(values).sum(axis=1) / 2)[:, None] - shape * np.log(rate)
        state["model"] = np.argmax(log_mass + rng.gumbel(size=log_mass.shape), axis=0)
        state["sd"] = np.sqrt(rate[state["model"], np.arange(n)] / rng.gamma(shape, size=n))
        state["noise"] = whitened[state["model"], np.arange(n)] / state["sd"][:, None]
        spatial += (state["model"] > 0) * (step >= n_steps // 4)
    return spatial.reshape(-1, n_chains) / (n_steps - n_steps // 4)


def sampler() -> None:
    rng = np.random.default_rng(0)
    coords = np.indices((6, 6)).reshape(2, -1).T.astype(float)
    kernel = np.exp(-cdist(coords, coords, "sqeuclidean") / (2 * 1.5**2))
    effects = np.r_[rng.normal(size=(6, 36)), rng.multivariate_normal(np.zeros(36), kernel, 6, method="eigh")]
    counts = rng.poisson(np.exp(1.2 + 0.7 * effects) * rng.gamma(20, 1 / 20, (12, 36))) * (rng.random((12, 36)) > 0.2)
    adata = ad.AnnData(counts.T.astype(float), obsm={"spatial": coords})
    ours = results(adata, "boostgp", adata.var_names, size_factors=None, prior=0.5).loc[adata.var_names]
    prior_scale = 2 * np.mean([np.log(gene[gene > 0]).var(ddof=1) for gene in counts])
    chains = sampled_probability(counts, coords, prior_scale)
    table = {
        "truth": np.repeat(["independent", "spatial"], 6),
        "svgenes": ours["posterior_probability"].to_numpy(),
        "sampler": chains.mean(axis=1),
        "sampler's standard error": stats.sem(chains, axis=1),
    }
    report("boostgp_sampler", pd.DataFrame(table))


def likeness(found: pd.DataFrame, expected: pd.DataFrame) -> dict[str, float]:
    found = found.loc[expected.index]
    return {
        "Spearman": stats.spearmanr(found["score"], expected["score"])[0],
        "calls without": expected["significant"].sum(),
        "calls with": found["significant"].sum(),
        "in both": (found["significant"] & expected["significant"]).sum(),
    }


def screening() -> None:
    rows = []
    for name, adata in (("Visium", real("dlpfc_151673")), ("Slide-seq", real("slideseq_ovary"))):
        genes = adata.var_names[:: adata.n_vars // 300]
        for module, limit in ((svca, "_FEW_GENES"), (gpcounts, "_FEW_VALUES"), (boosthmi, "_FEW_VALUES")):
            method = module.__name__.rpartition(".")[2]
            found = results(adata, method, genes)
            with patch.object(module, limit, np.inf):
                whole = results(adata, method, genes)
            error, strong = (found["score"] - whole["score"]).abs(), whole["score"] > 3
            errors = {
                "90% error up to 3": error[~strong].quantile(0.9),
                "90% relative error above 3": (error / whole["score"])[strong].quantile(0.9),
            }
            rows.append({"method": method, "data": name, **likeness(found, whole), **errors})
    report("gaussian_process_screening", pd.DataFrame(rows))


def pooling() -> None:
    brain, rows = real("xenium_mouse_brain"), []
    for method in ("nnsvg", "spark"):
        whole = results(brain, method, brain.var_names, max_sites=500_000)
        for size in (2, 10, 40):
            pooled = results(brain, method, brain.var_names, max_sites=brain.n_obs // size + 1)
            share = (pooled["score"] / whole["score"])[whole["significant"]].median()
            rows.append({"method": method, "cells per site": size, **likeness(pooled, whole), "score kept": share})
    report("gaussian_process_pooling", pd.DataFrame(rows))


def timing(methods: list[str]) -> None:
    cortex, rows = real("dlpfc_151673"), []
    for method in methods or METHODS:
        svg.tl.detect(cortex[:300, :300].copy(), method)  # Compiles.
        wall, cpu = time.perf_counter(), time.process_time()
        svg.tl.detect(cortex, method)
        spent = {"seconds": time.perf_counter() - wall, "CPU seconds": time.process_time() - cpu}
        rows.append({"method": method, **spent, "significant": svg.get.results(cortex)["significant"].sum()})
        print(rows[-1], flush=True)
    if not methods:
        report("gaussian_process_time", pd.DataFrame(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["published", "sampler", "screening", "pooling", "time"])
    parser.add_argument("methods", nargs="*", help="for time: only these, and nothing is saved")
    args = parser.parse_args()
    parts = {"published": published, "sampler": sampler, "screening": screening, "pooling": pooling}
    parts.get(args.part, lambda: timing(args.methods))()


if __name__ == "__main__":
    main()
