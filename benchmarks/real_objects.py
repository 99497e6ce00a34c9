"""True and false calls on objects as labs hold them. The tissues are those of the tests, with other seeds."""

import logging
import sys
from functools import partial

import numpy as np
import pandas as pd

import svgenes as svg
from common import ROOT, report

sys.path[:0] = [str(ROOT / "tests"), str(ROOT / "tests" / "io")]
from test_background import N_GENES, imaged  # noqa: E402
from test_depth import with_one_programme  # noqa: E402
from test_values import FORMS, in_form  # noqa: E402

from uneven import counted, field, flat_means, with_markers  # noqa: E402

SEEDS = range(10, 15)


def small_panel(seed):
    rng = np.random.default_rng(seed)
    coords, means = flat_means(rng, n_genes=50, level=0.3)
    means[:, :5] *= 50 * np.exp(0.8 * field(coords, 0.15, rng))[:, None]
    return counted(coords, means, rng), 5


def strong_markers(seed):
    rng = np.random.default_rng(seed)
    return counted(*with_markers(*flat_means(rng, level=0.5)), rng), 10


def dropped_genes(seed):
    svg.tl.detect(adata := with_one_programme(np.random.default_rng(seed)))
    return adata[:, :100].copy(), 60


def background(seed, **options):
    return imaged(seed, **options)[0], 10


def values(form, seed):
    return in_form(form, seed), 10


def faint_sets(seed, *, as_scores):
    rng = np.random.default_rng(seed)
    coords, means = flat_means(rng, n_genes=1000, level=0.6)
    sets = {}
    for number in range(5):
        means[:, 50 * number : 50 * number + 50] *= np.exp(0.055 * field(coords, 0.15, rng))[:, None]
        sets[f"faint{number}"] = [f"g{gene}" for gene in range(50 * number, 50 * number + 50)]
    adata = counted(coords, means, rng)
    sets |= {f"flat{number}": rng.choice(adata.var_names[250:], 50, replace=False) for number in range(200)}
    counts = adata.to_df()
    logged = np.log1p(1e4 * counts.div(counts.sum(axis=1), axis=0))
    adata.obsm["scores"] = pd.DataFrame({name: logged[genes].mean(axis=1) for name, genes in sets.items()})
    adata.uns["features"] = "scores" if as_scores else sets
    return adata, 5


SITUATIONS = [
    ("5 of 50 genes hold most counts", small_panel, {}),
    *(
        ("Strong markers shift the totals", strong_markers, {"method": key})
        for key in ("multiscale", "moran", "sparkx")
    ),
    ("Strong markers shift the totals", strong_markers, {"method": "moran", "size_factors": "published"}),
    ("Genes dropped after a run", dropped_genes, {}),
    (f"Background by field, {N_GENES} genes", background, {}),
    ("Background by place, uneven probes", partial(background, by="place", probe_spread=0.5), {}),
    *((f"Values: {form}", partial(values, form), {}) for form in FORMS),
    ("Sets of 50 faint genes", partial(faint_sets, as_scores=False), {}),
    ("Scores of those sets", partial(faint_sets, as_scores=True), {}),
]

if __name__ == "__main__":
    logging.disable(logging.WARNING)
    rows = []
    for name, make, arguments in SITUATIONS:
        spatial, flat = [], []
        for seed in SEEDS:
            adata, n_spatial = make(seed)
            svg.tl.detect(adata, features=adata.uns.pop("features", None), **arguments)
            table = list(adata.uns["svg"].values())[-1]["genes"]
            table = table[~table["control"]] if "control" in table else table
            spatial.append(table[:n_spatial])
            flat.append(table[n_spatial:])
        spatial, flat = pd.concat(spatial), pd.concat(flat)
        rows.append(
            {
                "situation": name,
                "arguments": ", ".join(f'{key}="{value}"' for key, value in arguments.items()),
                "spatial found": f"{spatial['significant'].sum()} of {len(spatial)}",
                "flat called": f"{flat['significant'].sum()} of {len(flat)}",
                "% of flat with p < 0.05": round(100 * (flat["pval"] < 0.05).mean(), 1),
            }
        )
    report("real_objects", pd.DataFrame(rows))
