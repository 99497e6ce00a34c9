"""Calibration and power of the test of length scales in ``tl.compare``.

python benchmarks/compare_scales.py
"""

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse

import svgenes as svg
from common import report

KINDS = np.repeat(["flat", "alike", "level", "strength", "scale"], [120, 80, 30, 30, 40])
SCENARIOS = {
    "arms alike": {},
    "a fifth of the depth": {"depth": 0.2},
    "4x the cells": {"density": 4},
    "half the area": {"area": 0.5},
    "sections vary as a whole": {"shared": 0.15},
}
_WAVES = 12


def two_arms(n_sections: int, seed: int, *, depth=1.0, density=1, area=1.0, shared=0.0) -> ad.AnnData:
    """Each section draws its own random field for each gene, with a strength and a length that vary by 20% and 10%.

    In one arm a "level" gene is four times as abundant, a "strength" gene has half the amplitude, and a "scale" gene
    twice the length. Arm B has ``depth`` times the counts a cell, ``density`` times the cells on an area, and ``area``
    times the area. ``shared`` is the s.d. of a factor on all of a section's lengths.
    """
    rng, n_genes = np.random.default_rng(seed), len(KINDS)
    level, length = rng.lognormal(0.5, 1, n_genes), np.exp(rng.uniform(np.log(0.03), np.log(0.12), n_genes))
    strength = np.where(KINDS == "flat", 0, rng.uniform(0.3, 0.8, n_genes))
    changed_in = rng.choice(["A", "B"], n_genes)
    sections = {}
    for arm in "AB":
        kind = np.where(changed_in == arm, KINDS, "")
        own_depth, own_density, own_area = (depth, density, area) if arm == "B" else (1, 1, 1)
        for number in range(n_sections):
            coords = rng.random((int(rng.integers(1300, 1700) * own_density * own_area), 2)) * np.sqrt(own_area)
            lengths = (
                length * np.where(kind == "scale", 2, 1) * rng.lognormal(0, 0.1, n_genes) * rng.lognormal(0, shared)
            )
            field = np.zeros((len(coords), n_genes), np.float32)
            for _ in range(_WAVES):
                phase = coords @ (rng.normal(size=(2, n_genes)) / lengths) + rng.uniform(0, 2 * np.pi, n_genes)
                field += np.cos(phase.astype(np.float32))
            amplitude = strength * np.where(kind == "strength", 0.5, 1) * rng.lognormal(0, 0.2, n_genes)
            mean = own_depth * level * np.where(kind == "level", 4, 1) * np.exp(amplitude * np.sqrt(2 / _WAVES) * field)
            mean *= rng.lognormal(0.5 * coords[:, :1], 0.3)
            counts = sparse.csr_matrix(rng.negative_binomial(5, 5 / (5 + mean)).astype(np.float32))
            section = sections[f"{arm}{number}"] = ad.AnnData(counts, obsm={"spatial": coords})
            section.obs["arm"] = arm
    adata = ad.concat(sections, label="section", index_unique="-")
    adata.var["kind"], adata.var["true_effect"] = KINDS, (KINDS == "scale") * np.where(changed_in == "B", 1, -1)
    return adata


def scores(n_sections: int, seeds: range, options: dict) -> dict[str, float]:
    """The false discovery rate is the mean over studies of the share of false calls, at a nominal 0.05."""
    tables = []
    for seed in seeds:
        adata = two_arms(n_sections, seed, **options)
        svg.tl.compare(adata, library_key="section", condition_key="arm")
        tables.append(svg.get.results(adata).join(adata.var).assign(study=seed))
    table = pd.concat(tables, ignore_index=True)
    true, found = table["kind"] == "scale", table["scale_significant"]
    null = table[~true].dropna(subset="scale_pval")
    shares = (found & ~true).groupby(table["study"]).sum() / found.groupby(table["study"]).sum().clip(lower=1)
    return {
        "studies": len(seeds),
        "fdr": shares.mean(),
        "power": found[true].mean(),
        "log2_ratio_found": (table["scale_effect"] * table["true_effect"])[true].mean(),
        "null_below_0.05": (null["scale_pval"] < 0.05).mean(),
        "null_below_0.001": (null["scale_pval"] < 0.001).mean(),
        "strength_below_0.05": (null.loc[null["kind"] == "strength", "scale_pval"] < 0.05).mean(),
    }


if __name__ == "__main__":
    # The constants of the test were chosen on seeds below 100.
    rows = [
        {"sections_an_arm": n_sections, "scenario": name} | scores(n_sections, range(100, 100 + n_studies), options)
        for n_sections, n_studies in ((3, 20), (6, 10))
        for name, options in SCENARIOS.items()
    ]
    report("compare_scales", pd.DataFrame(rows))
