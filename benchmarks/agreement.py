"""How closely each method, with its default options, orders genes as its authors' program does.

The programs' results come from the folder `reference` beside SVGENES_DATA, or for the newest methods from the tests.
"""

import tomllib
from collections.abc import Iterator

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse

import svgenes as svg
from common import DATA, ROOT, report

REFERENCE = DATA.parent / "reference"
MIXED = {"cell_type_key": "proportions"}
NEWEST = {
    "celina": {"column": "pval", "sign": -1, "options": MIXED},
    "stance": {"column": "p_value", "sign": -1, "options": MIXED},
    "spagft": {"column": "gft_score", "sign": 1},
    "quadsv": {"column": "Q", "sign": 1},
}


def tissue(name: str) -> ad.AnnData:
    counts, spots = (
        pd.read_csv(REFERENCE / "inputs" / name / f"{part}.csv", index_col=0) for part in ("counts", "spots")
    )
    obs = spots[["domain"]].astype("category").rename_axis(None)
    if "row" in spots:
        obs[["array_row", "array_col"]] = spots[["row", "col"]]
    adata = ad.AnnData(sparse.csr_matrix(counts.to_numpy(float)), obs, pd.DataFrame(index=counts.columns))
    adata.obsm["spatial"], adata.obsm["features"] = (
        spots[axes].to_numpy() for axes in (["x", "y"], ["prop_A", "prop_B", "x"])
    )
    adata.obsm["proportions"] = spots.filter(like="prop_").rename(columns=lambda name: name[5:]).rename_axis(None)
    return adata


def originals(method: str, spec: dict) -> Iterator[tuple[str, ad.AnnData, pd.Series]]:
    """Each input that is a fair target, with the original's statistic by gene."""
    paths = {name: REFERENCE / "outputs" / method / f"{name}.csv" for name in ("toy", "bulb", "cortex")}
    if method in NEWEST:
        paths = {"toy": ROOT / "tests" / "data" / "toy" / f"{method}.csv"}
    for name, path in paths.items():
        if path.exists() and spec.get(name, True):
            adata, without_repeats = tissue(name), path.with_suffix(".dedup.csv")
            if without_repeats.exists():
                adata = adata[~pd.DataFrame(adata.obsm["spatial"]).duplicated().to_numpy()].copy()
            table = pd.read_csv(without_repeats if without_repeats.exists() else path, comment="#")
            statistic = (spec["sign"] * table[spec["column"]]).groupby(table["gene"]).max().dropna()
            yield name, adata, statistic.round(spec["decimals"]) if "decimals" in spec else statistic


def pairs_alike(adata: ad.AnnData, method: str, theirs: pd.Series, options: dict) -> float:
    """Of the pairs of genes that the original orders; a tie of ours, or a gene that we skip, counts half."""
    svg.tl.detect(adata, method, mask_var=adata.var_names.isin(theirs.index), **options)
    ours, values = svg.get.results(adata)["score"][theirs.index].to_numpy(), theirs.to_numpy()
    higher, lower = np.nonzero(values[:, None] > values)
    return float(np.mean(np.nan_to_num(np.sign(ours[higher] - ours[lower])) + 1) / 2)


def main() -> None:
    rows = []
    for method, spec in sorted((tomllib.loads((REFERENCE / "parity.toml").read_text()) | NEWEST).items()):
        theirs = spec.get("options", {})
        inputs = {name: value for name, value in theirs.items() if name.endswith("_key")}
        for options in [inputs, theirs][: 1 + (inputs != theirs)]:
            changed = ", ".join(f"{name}={value}" for name, value in options.items() if name not in inputs)
            found = {
                name: pairs_alike(adata, method, values, options) for name, adata, values in originals(method, spec)
            }
            rows.append({"method": method, "options": changed or "default", **found})
    report("agreement", pd.DataFrame(rows).round(3))


if __name__ == "__main__":
    main()
