"""Shared by the benchmark scripts: the real sections, a timer, and where results go."""

import os
import time
from collections.abc import Callable
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd

from tables import refresh

# A repeated call would otherwise be timed without its geometry.
os.environ.setdefault("SVGENES_KEEP_GEOMETRY", "0")

ROOT = Path(__file__).resolve().parents[1]
DATA = Path(os.environ.get("SVGENES_DATA", ROOT.parent / "shared" / "data"))
RESULTS = ROOT / "benchmarks" / "results"


def real(name: str) -> ad.AnnData:
    return ad.read_h5ad(DATA / f"{name}.h5ad")


def shuffled(adata: ad.AnnData, seed: int = 0) -> ad.AnnData:
    """A null copy: whole spots change places."""
    null = adata.copy()
    null.X = adata.X[np.random.default_rng(seed).permutation(adata.n_obs)]
    return null


def seconds(call: Callable[[], object], repeats: int = 1) -> float:
    """The shortest wall time of some calls."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def report(name: str, table: pd.DataFrame) -> None:
    """Print a table, and keep it as the one current copy, and show it in the manual."""
    RESULTS.mkdir(exist_ok=True)
    table.to_csv(RESULTS / f"{name}.csv", index=False, float_format="%.4g")
    refresh()
    print(f"\n{name}\n{table.to_string(index=False, float_format='%.4g'.__mod__)}", flush=True)
