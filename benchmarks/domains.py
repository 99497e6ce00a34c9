"""Domains and transferred labels against published regions, ways to avoid double dipping, and the cost of modules."""

import argparse
from dataclasses import replace
from functools import partial
from unittest import mock

import anndata as ad
import numpy as np
import pandas as pd
import scanpy as sc
from scipy import sparse

import svgenes as svg
from annotated import agreement, count_regions, tuning_sections, unseen_sections, with_truth
from common import real, report, shuffled
from svgenes._tools.ensemble import Ensemble

SEEDS = range(3)


def recovered(adata: ad.AnnData, **options) -> float:
    svg.tl.domains(adata, count_regions(adata), **options)
    return agreement(adata)


def accuracy() -> None:
    rows = []
    for use, sections in (("tuning", tuning_sections()), ("unseen", unseen_sections())):
        for name, adata in sections.items():
            found = [recovered(adata, rng=seed) for seed in range(5)]
            row = {"tissue": adata.uns["tissue"], "section": name, "use": use, "regions": count_regions(adata)}
            row |= {"ensemble": np.mean(found), "range over seeds": np.ptp(found)}
            row["mixture"] = np.mean([recovered(adata, method="mixture", rng=seed) for seed in SEEDS])
            svg.tl.domains(adata, "auto")
            rows.append(row | {"auto: domains": adata.obs["spatial_domain"].nunique(), "auto: ARI": agreement(adata)})
    report("domains", pd.DataFrame(rows).round(2))


def left_out() -> None:
    """Choose among settings of the constants on the other tissues, and score that choice on the one left out."""
    rng, default = np.random.default_rng(0), Ensemble(n_fits=12, n_voters=1000)
    ranges = {"smoothness": (2, 6), "compression": (0.35, 0.8), "floor": (0.005, 0.025), "softness": (1, 2)}
    ranges["excess"] = (1, 2.6)
    sections, rows = tuning_sections(), []
    for _ in range(12):
        setting = replace(default, **{name: rng.uniform(*limits) for name, limits in ranges.items()})
        with mock.patch("svgenes._call.clustering.Ensemble", return_value=setting):
            scores = pd.Series([recovered(adata) for adata in sections.values()])
        rows.append(scores.groupby([adata.uns["tissue"] for adata in sections.values()]).mean())
    scores = pd.DataFrame(rows)
    chosen = {tissue: scores[tissue][scores.drop(columns=tissue).mean(axis=1).idxmax()] for tissue in scores}
    table = pd.DataFrame({"left out": chosen, "worst setting": scores.min(), "best setting": scores.max()})
    report("domains_left_out", table.round(2).reset_index(names="tissue"))


def histology() -> None:
    cortex = {name: adata for name, adata in tuning_sections().items() if adata.uns["tissue"] == "human cortex"}
    rows = []
    for method in ("ensemble", "spagcn"):
        for uses_image in (False, True):
            score = partial(recovered, method=method, histology=uses_image)
            found = {name: np.mean([score(adata, rng=seed) for seed in SEEDS]) for name, adata in cortex.items()}
            rows.append({"method": method, "histology": uses_image, **found, "mean": np.mean(list(found.values()))})
    report("domains_histology", pd.DataFrame(rows).round(3))


def with_batch_effect(adata: ad.AnnData, seed: int) -> ad.AnnData:
    """Each gene keeps a share of its counts, about half and very unequal."""
    rng, adata = np.random.default_rng(seed), adata.copy()
    kept = np.minimum(rng.lognormal(-0.7, 0.6, adata.n_vars), 1)[adata.X.indices]
    adata.X.data = rng.binomial(adata.X.data.astype(int), kept).astype(adata.X.dtype)
    adata.X.eliminate_zeros()
    return adata


def studies() -> None:
    sections = tuning_sections() | unseen_sections()
    layers = {
        "151673": ["L1", "L2", "L3", "L4", "L5"],
        "151675": ["L5", "L6", "WM"],
        "151676": ["L3", "L4", "L5", "L6"],
    }
    parts = [sections[name][sections[name].obs["truth"].isin(kept)].copy() for name, kept in layers.items()]
    cases = {
        "four cortex sections": [adata for adata in sections.values() if adata.uns["tissue"] == "human cortex"],
        "three with different layers": parts,
        "the same, with batch effects": [with_batch_effect(part, seed) for seed, part in enumerate(parts)],
        "three HER2 patients": [sections[name] for name in ("A1", "B1", "D1")],
    }
    if "BZ9" in sections:
        cases["three STARmap mice (two unseen)"] = [sections[name] for name in ("starmap_mpfc", "BZ9", "BZ14")]
    rows = []
    for name, members in cases.items():
        study = ad.concat(members, label="section", index_unique="-")
        rows.append({"study": name, **{method: recovered(study, method=method) for method in ("ensemble", "mixture")}})
    report("domains_studies", pd.DataFrame(rows).round(2))


def transfer() -> None:
    sections = tuning_sections() | unseen_sections()
    first, second, third, fourth = (sections[f"15167{digit}"] for digit in "3456")
    rng = np.random.default_rng(0)
    cases = {
        "cortex, adjacent": [(first, second), (second, first), (third, fourth), (fourth, third)],
        "cortex, 300 µm apart": [(first, third), (fourth, second)],
        "cortex, adjacent, batch effect": [(third, with_batch_effect(fourth, 0))],
        "cortex, adjacent, a quarter of the genes shared": [
            tuple(adata[:, rng.random(adata.n_vars) < 0.5].copy() for adata in (first, second))
        ],
        **{
            f"cortex, reference without {layer}": [(first[first.obs["truth"] != layer].copy(), second)]
            for layer in ("WM", "L1", "L5")
        },
        "HER2, between patients": [(sections["H1"], sections[name]) for name in ("A1", "B1", "D1")],
    }
    if "BZ9" in sections:
        mice = [sections[name] for name in ("starmap_mpfc", "BZ9", "BZ14")]
        cases["STARmap, between mice (unseen)"] = [(one, other) for one in mice for other in mice if one is not other]
    rows = []
    for name, pairs in cases.items():
        scores = []
        for reference, adata in pairs:
            obs = svg.tl.transfer(adata, reference, "truth", copy=True).obs.dropna(subset="truth")
            found, is_known = obs["truth_transferred"].astype(str), obs["truth"].isin(reference.obs["truth"])
            score = {"right": (found == obs["truth"].astype(str))[is_known].mean()}
            score["known, unassigned"] = (found == "unassigned")[is_known].mean()
            scores.append(score | {"lacking, unassigned": (found == "unassigned")[~is_known].mean()})
        rows.append({"case": name, "pairs": len(pairs), **pd.DataFrame(scores).mean()})
    report("transfer", pd.DataFrame(rows).round(3))


def leiden(adata: ad.AnnData, genes: np.ndarray) -> float:
    """scanpy's usual steps, at the resolution that comes nearest to the number of regions."""
    adata = adata.copy()
    sc.pp.normalize_total(adata)
    adata = sc.pp.scale(sc.pp.log1p(adata[:, genes].copy(), copy=True), max_value=10, copy=True)
    sc.pp.pca(adata, 30, svd_solver="randomized")
    sc.pp.neighbors(adata, transformer="sklearn")
    low, high = 0.0, 2.0
    for _ in range(8):
        sc.tl.leiden(adata, resolution=(low + high) / 2, flavor="igraph", n_iterations=2)
        if (found := adata.obs["leiden"].nunique()) == count_regions(adata):
            break
        low, high = ((low + high) / 2, high) if found < count_regions(adata) else (low, (low + high) / 2)
    return agreement(adata, "leiden")


def genes() -> None:
    """The best 1,000 genes by each criterion, where there are many more to choose from."""
    sections = {"151673": with_truth(real("dlpfc_151673"), "layer", "human cortex")}
    sections |= {name: adata for name, adata in tuning_sections().items() if adata.n_vars > 10_000}
    rows = []
    for name, adata in sections.items():
        svg.tl.detect(adata)
        logged = sc.pp.log1p(sc.pp.normalize_total(adata, copy=True), copy=True)
        variable = sc.pp.highly_variable_genes(logged, n_top_genes=1000, inplace=False)["highly_variable"].to_numpy()
        lists = {"detected": (adata.var["svg_rank"] <= 1000).to_numpy(), "highly variable": variable}
        row = {f"domains, {kind}": recovered(adata, mask_var=mask) for kind, mask in lists.items()}
        rows.append({"section": name, **row, **{f"Leiden, {kind}": leiden(adata, m) for kind, m in lists.items()}})
    table = pd.DataFrame(rows)
    table.loc[len(table)] = ["mean", *table.drop(columns="section").mean()]
    report("domains_genes", table.round(2))


def draw_and_test(drawing: ad.AnnData, testing: ad.AnnData) -> pd.DataFrame:
    testing = testing.copy()
    testing.obs["labels"] = svg.tl.domains(drawing, 4, copy=True).obs["spatial_domain"]
    svg.tl.detect(testing, domain_key="labels")
    return svg.get.results(testing).loc[testing.var_names]


def with_counts(adata: ad.AnnData, counts: sparse.spmatrix) -> ad.AnnData:
    return ad.AnnData(sparse.csr_matrix(counts), obs=adata.obs, var=adata.var, obsm=adata.obsm)


def same_counts(adata: ad.AnnData) -> np.ndarray:
    return draw_and_test(adata, adata)["significant"].to_numpy()


def split_each_count(adata: ad.AnnData) -> np.ndarray:
    half = adata.X.copy()
    half.data = np.random.default_rng(0).binomial(half.data.astype(int), 0.5).astype(half.dtype)
    return draw_and_test(with_counts(adata, half), with_counts(adata, adata.X - half))["significant"].to_numpy()


def split_by_spot(adata: ad.AnnData) -> np.ndarray:
    return svg.tl.domain_markers(adata, 4, copy=True).var["domain_marker"].to_numpy()


def double_dipping() -> None:
    """Shuffled sections have no domains, but keep real cell types, dispersion and depth."""
    ways = {
        "same counts": same_counts,
        "each count split in two": split_each_count,
        "counts split by spot (domain_markers)": split_by_spot,
    }
    tissues = {"DLPFC": real("dlpfc_151673"), "CosMx lung": real("cosmx_lung")}
    planted = [
        svg.datasets.simulate(2000, 500, category="domain", spatial_fraction=12 / 500, n_domains=4, rng=seed)
        for seed in SEEDS
    ]
    rows = []
    for way, find_markers in ways.items():
        row = {"way": way}
        for name, tissue in tissues.items():
            row[f"{name}, shuffled"] = np.mean([find_markers(shuffled(tissue, seed)).sum() for seed in SEEDS])
            row[f"{name}, real"] = find_markers(tissue).sum()
        found = [each.var["is_spatial"][find_markers(each)] for each in planted]
        row["12 planted, true"] = np.mean([truth.sum() for truth in found])
        row["12 planted, false"] = np.mean([(~truth).sum() for truth in found])
        rows.append(row)
    report("double_dipping", pd.DataFrame(rows).round(1))


if __name__ == "__main__":
    every = (accuracy, left_out, histology, studies, transfer, genes, double_dipping)
    parts = {part.__name__: part for part in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", choices=parts, nargs="+")
    for name in parser.parse_args().parts:
        parts[name]()
