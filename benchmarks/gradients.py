"""How often tl.gradients is wrong or misses, and what tl.learn_axis and get.top find on real sections."""

import sys
from collections.abc import Callable, Iterator

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse, stats
from scipy.spatial import KDTree

import svgenes as svg
from common import real, report, shuffled

N_DRAWS = 6
LENGTHS = (0.02, 0.05, 0.12, 0.3)


def positions(adata: ad.AnnData) -> np.ndarray:
    """In a frame whose longer side is 1."""
    coords = np.asarray(adata.obsm["spatial"], float)
    return (coords - coords.min(axis=0)) / np.ptp(coords, axis=0).max()


def fields(coords: np.ndarray, length: float, n_fields: int, rng: np.random.Generator) -> np.ndarray:
    """Gaussian random fields of variance 1."""
    phases = coords @ rng.normal(size=(2, 300)) / length
    return np.c_[np.cos(phases), np.sin(phases)] @ rng.normal(size=(600, n_fields)) / np.sqrt(300)


def to_spots(n_spots: int) -> Callable:
    return lambda coords, rng: KDTree(rng.choice(coords, n_spots, replace=False)).query(coords)[0]


AXES = {
    "distance to 3 random spots": to_spots(3),
    "distance to 25 random spots": to_spots(25),
    "distance to 100 random spots": to_spots(100),
    "random straight axis": lambda coords, rng: coords @ rng.normal(size=2),
    "random smooth field": lambda coords, rng: fields(coords, 0.12, 1, rng)[:, 0],
}


def tested(adata: ad.AnnData, along: np.ndarray | None, **arguments: object) -> pd.DataFrame:
    if along is not None:
        adata.obs["axis"] = along
    svg.tl.gradients(adata, "axis", **arguments)
    return svg.get.results(adata).loc[adata.var_names]


def error_rates(runs: list[pd.DataFrame]) -> dict[str, float]:
    pvalues, calls = pd.concat(runs)["pval"].dropna(), np.array([run["significant"].sum() for run in runs])
    rates = {"p < 0.05": (pvalues < 0.05).mean(), "p < 0.001": (pvalues < 0.001).mean()}
    return {"runs": len(runs), **rates, "runs with a call": (calls > 0).sum(), "most calls": calls.max()}


def real_genes() -> Iterator[tuple[str, ad.AnnData, dict]]:
    yield "Visium cortex", real("dlpfc_151673"), {}
    yield "Visium placenta", real("visium_placenta"), {}
    yield "Xenium brain", real("xenium_mouse_brain"), {}
    yield "seqFISH embryo", real("seqfish_embryo"), {}
    yield "CosMx lung", real("cosmx_lung"), {}
    breast = real("xenium_breast")
    commonest = breast.obs["cell_type"].mode()[0]
    yield "Xenium breast, one cell type", breast, {"cell_type_key": "cell_type", "cell_type": commonest}
    yield "Three tumours", real("st_her2_3patients"), {"library_key": "section"}
    cortex = real("dlpfc_4sections")
    cortex.obs["arm"] = np.where(cortex.obs["section"].cat.codes % 2, "a", "b")
    yield "Four cortex sections, two against two", cortex, {"library_key": "section", "condition_key": "arm"}


def null() -> None:
    """Real genes along axes that are drawn at random, for each section on its own."""
    rng, by_tissue, by_axis = np.random.default_rng(0), {}, {}
    for tissue, adata, arguments in real_genes():
        coords, along = positions(adata), np.empty(adata.n_obs)
        sections = pd.factorize(adata.obs["section"])[0] if "section" in adata.obs else np.zeros(adata.n_obs)
        for name, draw in [*AXES.items()] * N_DRAWS:
            for section in np.unique(sections):
                along[sections == section] = stats.zscore(draw(coords[sections == section], rng))
            run = tested(adata, along - along.min(), **arguments)[["pval", "significant"]]
            by_tissue.setdefault(tissue, []).append(run)
            by_axis.setdefault(name, []).append(run)
    rows = [{"case": name, **error_rates(runs)} for name, runs in (by_tissue | by_axis).items()]
    report("gradients_null", pd.DataFrame(rows))


def simulated(scaffold: ad.AnnData, levels: np.ndarray, rng: np.random.Generator) -> ad.AnnData:
    """Negative-binomial counts at a real section's positions and depth, at 0.3 to 3 counts a spot."""
    depth = np.asarray(scaffold.X.sum(axis=1), float).reshape(-1, 1)
    means = levels * depth / depth.mean() * np.geomspace(0.3, 3, 20)[np.arange(levels.shape[1]) % 20]
    counts = sparse.csr_matrix(rng.poisson(means * rng.gamma(5, 0.2, means.shape)).astype(np.float32))
    return ad.AnnData(counts, obsm={"spatial": np.asarray(scaffold.obsm["spatial"])})


def unrelated(coords: np.ndarray, n_genes: int, rng: np.random.Generator) -> np.ndarray:
    return np.exp(0.6 * np.hstack([fields(coords, length, n_genes // len(LENGTHS), rng) for length in LENGTHS]))


def regression_calls(adata: ad.AnnData, along: np.ndarray) -> np.ndarray:
    """The baseline: an F test of eight bins of the axis on log-normalised values, with spots taken as independent."""
    counts = adata.X.toarray()
    values = np.log1p(counts / np.maximum(counts.sum(axis=1, keepdims=True), 1) * np.median(counts.sum(axis=1)))
    bins = stats.rankdata(along, "ordinal") * 8 // (len(along) + 1)
    return stats.false_discovery_control(stats.f_oneway(*(values[bins == each] for each in range(8))).pvalue) < 0.05


def power() -> None:
    """40 genes that follow the axis among 600 with unrelated patterns."""
    rng, scaffold, rows = np.random.default_rng(1), real("dlpfc_151673"), []
    coords = positions(scaffold)
    for case, fold, own_pattern in [
        ("25 structures", 3, 0),
        ("25 structures", 2, 0),
        ("25 structures, and a broad pattern of its own", 3, 0.5),
        ("one large structure", 3, 0),
        ("straight axis", 3, 0),
    ]:
        for _ in range(4):
            if case.startswith("25"):
                shape = np.exp(-(along := to_spots(25)(coords, rng)) / 0.03)
            elif case.startswith("one"):
                shape = np.exp(-np.maximum(along := np.hypot(*(coords - rng.uniform(0.35, 0.65, 2)).T) - 0.2, 0) / 0.05)
            else:
                shape = 1 - (along := coords[:, 0]) / along.max()
            planted = (1 + (fold - 1) * shape[:, None]) * np.exp(own_pattern * fields(coords, 0.15, 40, rng))
            adata = simulated(scaffold, np.c_[planted, unrelated(coords, 600, rng)], rng)
            found = tested(adata, along)
            row = {"case": case, "fold change": fold, "right shape": (found["shape"][:40] == "falling").mean()}
            for name, calls in (
                ("", found["significant"].to_numpy()),
                ("regression: ", regression_calls(adata, along)),
            ):
                row |= {f"{name}power": calls[:40].mean(), f"{name}false share": calls[40:].sum() / max(calls.sum(), 1)}
            rows.append(row)
    report("gradients_power", pd.DataFrame(rows).groupby(["case", "fold change"], sort=False).mean().reset_index())


def layered() -> Iterator[tuple[str, ad.AnnData, pd.Series]]:
    """Tissues with annotated layers, and each spot's layer in order."""
    bulb = ["GCL", "MCL", "OPL", "GL", "ONL"]
    osmfish = ["Pia Layer 1", "Layer 2-3 lateral", "Layer 3-4", "Layer 4", "Layer 5", "Layer 6", "White matter"]
    for name, key, order in [
        ("dlpfc_151673", "layer", None),
        ("dlpfc_4sections", "layer", None),
        ("starmap_mpfc", "region", None),
        ("osmfish_cortex", "region", osmfish),
        ("olfactory_bulb", "layer", bulb),
    ]:
        adata = real(name)
        yield name, adata, adata.obs[key].cat.set_categories(order or adata.obs[key].cat.categories)


def learned() -> None:
    """The learned axis against annotated layers; and its calls where nothing follows it."""
    rng, rows = np.random.default_rng(2), []
    for name, adata, layers in layered():
        svg.tl.learn_axis(adata)
        known = layers.notna() & adata.obs["axis"].notna()
        row = {
            "section": name,
            "Spearman with layers": abs(stats.spearmanr(adata.obs["axis"][known], layers.cat.codes[known])[0]),
        }
        row["calls"] = tested(adata, None)["significant"].sum()
        scaffold = (
            adata[adata.obs["section"] == adata.obs["section"].iloc[0]].copy() if "section" in adata.obs else adata
        )
        nulls = {
            "shuffled": shuffled(scaffold),
            "unrelated patterns": simulated(scaffold, unrelated(positions(scaffold), 20, rng), rng),
        }
        for kind, null in nulls.items():
            svg.tl.learn_axis(null)
            row[f"calls, {kind}"] = tested(null, None)["significant"].sum()
        del null.obsm["axis_held_out"]
        rows.append(row | {"the same, without holding out": tested(null, None)["significant"].sum()})
    report("gradients_learned_axis", pd.DataFrame(rows))


def top() -> None:
    """In how many annotated regions twelve genes peak."""
    rows = []
    others = [("st_her2_3sections", "region"), ("slideseq_ovary", "cell_subtype"), ("seqfish_embryo", "cell_type")]
    for name, adata, labels in [*layered(), *((name, real(name), real(name).obs[key]) for name, key in others)]:
        svg.tl.detect(adata)
        member = pd.get_dummies(labels).to_numpy(float)
        depth = np.asarray(adata.X.sum(axis=1)).ravel() @ member
        lists = {"first 12 by rank": svg.get.results(adata)[:12], "get.top": svg.get.top(adata)}
        peaks = {kind: (adata[:, genes.index].X.T @ member / depth).argmax(axis=1) for kind, genes in lists.items()}
        rows.append({"section": name, "regions": member.shape[1]} | {kind: len(set(at)) for kind, at in peaks.items()})
    report("top_genes", pd.DataFrame(rows))


if __name__ == "__main__":
    for part in sys.argv[1:] or ("null", "power", "learned", "top"):
        globals()[part]()
