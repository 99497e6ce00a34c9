"""False and true (gene, type) calls when molecules stray between cells, or proportions are wrong.

The tissues are those of the tests, which misplace molecules in other ways than the method or the simulator assume.
"""

import sys

import numpy as np
import pandas as pd

from common import ROOT, report

sys.path.append(str(ROOT / "tests"))
from spilled_tissues import cells, judged, spots

MECHANISMS = {
    "no spill-over": {"spill": 0},
    "15% to the nearest cell": {},
    "30% to the nearest cell": {"spill": 0.3},
    "30% by distance": {"spill": 0.3, "route": "kernel"},
    "30% copied, not moved": {"spill": 0.3, "route": "copied"},
    "30%, bursty genes": {"spill": 0.3, "dispersion": 1},
    "30%, types without clear markers": {"spill": 0.3, "markers": False},
    "15%, a rate for each cell, types of unequal depth": {"route": "uneven", "depth_spread": 0.7},
    "30%, 20 types on 20,000 cells": {"spill": 0.3, "n_types": 20, "n_cells": 20_000},
    "15%, genes induced by a neighbouring type": {"kinds": ("induced",)},
    "25%, a quarter of the cells in the table": {"spill": 0.25, "n_cells": 24_000, "sampled": 0.25},
    "15%, one type without a label": {"hidden": "unlabelled"},
    "30%, one type missing from the table": {"spill": 0.3, "hidden": "dropped"},
}
N_TISSUES = 3
METHODS = {"multiscale": "multiscale", "C-SIDE": "cside", "CTSV": "ctsv", "spVC": "spvc"}


def by_mechanism(name: str) -> dict[str, object]:
    rows = []
    for seed in range(N_TISSUES):
        tissue = cells(**MECHANISMS[name], seed=seed)
        rows.append([*judged(tissue), tissue.obs["foreign"].mean(), tissue.obs["svg_contamination"].mean()])
    columns = ["false calls", "found", "contamination", "estimated"]
    return {"tissue": name, **dict(zip(columns, np.mean(rows, axis=0).round(2)))}


def by_method() -> pd.DataFrame:
    tissues = {f"cells, {share:.0%} spill-over": (cells(spill=share), "cell_type") for share in (0, 0.15, 0.3)}
    errors = {"exact": {"error": 0}, "noisy": {}, "regionally biased": {"route": "region"}}
    errors["deconvolved"] = {"route": "deconvolution"}
    tissues |= {f"spots, {name} proportions": (spots(**own), "proportions") for name, own in errors.items()}
    rows = []
    for name, (tissue, key) in tissues.items():
        found = {title: judged(tissue, method, cell_type_key=key) for title, method in METHODS.items()}
        if key == "cell_type":
            found["Moran's I within a type"] = judged(tissue, "moran", within=key)
        rows.append({"tissue": name} | {title: "{:.2f} / {:.2f}".format(*pair) for title, pair in found.items()})
    return pd.DataFrame(rows)


if __name__ == "__main__":
    report("spillover_mechanisms", pd.DataFrame(map(by_mechanism, MECHANISMS)))
    report("spillover_methods", by_method())
