"""Negative controls, control probes and consensus on real sections, and the simulator's cost."""

import argparse
from functools import partial

import pandas as pd

import svgenes as svg
from common import real, report, seconds, shuffled

CONTROLLED = {
    "multiscale": {"method": "multiscale"},
    "hotspot": {"method": "hotspot"},
    "moran": {"method": "moran"},
    'moran, size_factors="published"': {"method": "moran", "size_factors": "published"},
    "sparkx": {"method": "sparkx"},
    'sparkx, size_factors="published"': {"method": "sparkx", "size_factors": "published"},
}


def controls() -> None:
    cortex, rows = real("dlpfc_151673"), []
    for name, arguments in CONTROLLED.items():
        summary = svg.tl.negative_control(cortex, **arguments)
        calls = {f"calls: {kind}": count for kind, count in summary["n_significant"].items()}
        rows.append({"method": name, **calls, "empirical FDR: depth": round(summary.loc["depth", "empirical_fdr"], 2)})
    report("negative_controls", pd.DataFrame(rows))

    brain = real("xenium_mouse_brain")
    svg.tl.detect(brain)
    results = svg.get.results(brain).join(brain.var["feature_types"])
    counts = {"padj < 0.05": results["padj"] < 0.05, "effect above the floor": results["effect_above_controls"] > 0}
    table = pd.DataFrame({"columns": 1, **counts}).groupby(results["feature_types"], observed=True).sum()
    report("control_probes", table.rename_axis("kind").reset_index())

    null, rows = shuffled(cortex), []
    for min_methods in (1, 2, 3):
        svg.tl.consensus(null, ["multiscale", "hotspot", "moran"], min_methods=min_methods)
        pval = null.var["svg_pval"].dropna()
        shares = {f"% below {level}": round(100 * (pval < level).mean(), 2) for level in (0.05, 0.001)}
        rows.append({"min_methods": min_methods, "genes": len(pval), **shares})
    report("consensus", pd.DataFrame(rows))


def simulator() -> None:
    simulate, cortex = svg.datasets.simulate, real("dlpfc_151673")
    calls = {
        "2,000 spots x 500 genes": simulate,
        "1,000,000 cells x 500 genes": partial(simulate, 1_000_000, layout="scattered"),
        "DLPFC as template, 3,639 spots x 8,513 genes": partial(simulate, template=cortex),
    }
    times = {name: round(seconds(call, repeats=2), 2) for name, call in calls.items()}
    report("simulator", pd.DataFrame(times.items(), columns=["tissue", "seconds"]))


if __name__ == "__main__":
    parts = {"controls": controls, "simulator": simulator}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
