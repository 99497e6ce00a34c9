"""Every method against the others of its category.

`technologies` scores them on four simulated tissues with the faults of real ones. It saves the figures, and the
measurements from which `svg.get.recommend` advises. `real` scores them on real sections, where no truth is known.
With method keys as further arguments, only those are run and nothing is saved.
"""

import argparse
from collections.abc import Iterator

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import svgenes as svg
from common import RESULTS, ROOT, real, report
from svgenes.methods import all_methods

DEFAULT = "multiscale"
# The smaller network takes an eighth of the operations of the default one.
CONFIGURED = {"spade": svg.methods.Spade(model="timm/resnet18.a1_in1k")}
AGAINST_TRUTH = ["calibration", "fdr", "power", "ranking"]
HEADLINES = ["average precision", "power", "true genes called", "FDR"]


def with_tested_genes(adata: ad.AnnData, n_genes: int) -> ad.AnnData:
    """Mark genes drawn at random from those seen in 1% of the spots. The others still count towards depth."""
    common = np.flatnonzero(adata.X.getnnz(axis=0) >= 0.01 * adata.n_obs)
    adata.var["tested"] = np.isin(np.arange(adata.n_vars), np.random.default_rng(0).permutation(common)[:n_genes])
    return adata


def middle_of(adata: ad.AnnData, n_spots: int) -> ad.AnnData:
    distance = np.linalg.norm(adata.obsm["spatial"] - np.median(adata.obsm["spatial"], axis=0), axis=1)
    return adata[np.sort(np.argsort(distance)[:n_spots])].copy()


def rounds(part: str, category: str) -> Iterator[dict]:
    """The arguments of each benchmark."""
    if part == "technologies":
        yield {"datasets": "technologies", "metrics": AGAINST_TRUTH, "graphs": True}
    elif category == "cell_type":
        ovary = with_tested_genes(middle_of(real("slideseq_ovary"), 3000), 300)
        yield {"datasets": {"ovary": ovary}, "mask_var": "tested", "metrics": "calibration"}
    else:
        cortex = real("dlpfc_4sections")
        pair = ad.concat([middle_of(cortex[cortex.obs["section"] == name], 1000) for name in ("151673", "151674")])
        metrics = ["calibration", "agreement"]
        yield {"datasets": {"DLPFC": with_tested_genes(pair, 300)}, "mask_var": "tested", "domain_key": "layer"} | {
            "metrics": metrics,
            "library_key": "section",
        }


def default_behind(scores: pd.DataFrame) -> pd.DataFrame:
    """Where the best method beats the default by over two standard errors."""
    rows = []
    for (category, dataset), tissue in scores.groupby(["category", "dataset"], sort=False):
        inflated = tissue.query("metric == 'FDR' and value > 0.1")["method"]
        called = tissue.query("metric == 'true genes called'").set_index("method")["value"]
        bold = called.index[called >= 0.75 * called.get(DEFAULT, 0)]
        for metric, part in tissue.groupby("metric", sort=False):
            # Calling nothing gives an FDR of zero, and calling everything finds every gene.
            if metric == "FDR":
                part = part[part["method"].isin(bold) & (DEFAULT in set(inflated))]
            elif metric == "true genes called":
                part = part[(part["method"] == DEFAULT) | ~part["method"].isin(inflated)]
            if DEFAULT in set(part["method"]):
                part = part.set_index("method").sort_values("value", ascending=not part["higher_is_better"].iloc[0])
                best, default = part.iloc[0], part.loc[DEFAULT]
                if abs(best["value"] - default["value"]) > 2 * np.hypot(best["error"], default["error"]):
                    rows.append((category, dataset, metric, default["value"], best.name, best["value"]))
    return pd.DataFrame(rows, columns=["category", "dataset", "metric", DEFAULT, "best method", "its value"])


def figure(scores: pd.DataFrame) -> plt.Figure:
    """One category: its methods, their average precision on each technology, and the summaries by kind."""
    own = scores[scores["graph"].fillna("published") == "published"]
    by_tissue = own.query("metric == 'average precision'").assign(metric=lambda rows: rows["dataset"])
    kinds = [by for by in ("methodology", "test", "graph") if scores[by].notna().any()]
    summaries = [svg.benchmark.summarise(scores[scores["metric"].isin(HEADLINES)], by) for by in kinds]
    height = max(2.2 + 0.22 * own["method"].nunique(), 2.1 * len(kinds))
    whole = plt.figure(figsize=(8 + 0.55 * own["metric"].nunique(), height), layout="constrained")
    left, middle, right = whole.subfigures(1, 3, width_ratios=[2 + 0.55 * own["metric"].nunique(), 3.4, 4.4])
    panels = [(own, left.subplots(), "mean over the technologies"), (by_tissue, middle.subplots(), "average precision")]
    panels += zip(summaries, np.ravel(right.subplots(len(kinds))), (f"by {by}" for by in kinds))
    for table, ax, title in panels:
        svg.pl.benchmark(table, ax=ax).set_title(title, fontsize="medium")
    whole.suptitle(scores["category"].iloc[0].capitalize())
    return whole


def save_advice(scores: pd.DataFrame) -> None:
    own = scores[scores["graph"].fillna("published") == "published"].rename(columns={"dataset": "technology"})
    wide = own.pivot(index=["category", "technology", "method"], columns="metric", values=["value", "error"])
    columns = {
        "precision": ("value", "average precision"),
        "precision_error": ("error", "average precision"),
        "called": ("value", "true genes called"),
        "fdr": ("value", "FDR"),
        "fdr_error": ("error", "FDR"),
    }
    table = pd.DataFrame({name: wide[column] for name, column in columns.items()})
    table.to_csv(ROOT / "src" / "svgenes" / "get" / "measured.csv", float_format="%.3f")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["technologies", "real"])
    parser.add_argument("methods", nargs="*")
    parser.add_argument("--category", choices=["overall", "cell_type", "domain"], help="rerun this category alone")
    parser.add_argument("--update", action="store_true", help="save these methods' scores among the earlier ones")
    args = parser.parse_args()
    infos = [method.info for method in all_methods() if method.info.key in args.methods or not args.methods]
    parts = []
    for category in [args.category] if args.category else ["overall", "cell_type", "domain"]:
        if methods := [CONFIGURED.get(info.key, info.key) for info in infos if info.category == category]:
            parts += [svg.benchmark.run(methods, category=category, **each) for each in rounds(args.part, category)]
    scores, name = pd.concat(parts, ignore_index=True), f"compare_{args.part}"

    if args.update:
        earlier = pd.read_csv(RESULTS / f"{name}.csv")
        scores = pd.concat([earlier, scores]).drop_duplicates(["category", "dataset", "method", "metric"], keep="last")
    elif args.methods or args.category:
        table = scores.pivot_table("value", ["category", "dataset", "metric"], "method", sort=False)
        print(table.round(3).to_string(), default_behind(scores).round(3).to_string(index=False), sep="\n\n")
        return
    scores.to_csv(RESULTS / f"{name}.csv", index=False, float_format="%.4g")
    if args.part == "real":
        print(default_behind(scores).round(3).to_string(index=False))
    else:
        report(f"{name}_behind", default_behind(scores))
        save_advice(scores)
        for category, part in scores.groupby("category"):
            figure(part).savefig(RESULTS / f"compare_{category.split()[0].replace('-', '_')}.png", dpi=110)


if __name__ == "__main__":
    main()
