"""Peak memory of the tools and the command line on a matrix that stays on disk. Their times are in speed.py.

The tools are given every gene, which is the most that they could have to hold.
"""

from contextlib import chdir
from pathlib import Path

import anndata as ad
import h5py
import numpy as np
import pandas as pd

import svgenes as svg
from common import report
from scale import in_fresh_process, peak_gib, tissue
from svgenes.__main__ import main

N_CELLS, N_GENES, PER_CELL = 300_000, 2000, 900


def tool(name: str, path: Path) -> float:
    getattr(svg.tl, name)(ad.read_h5ad(path, backed="r"), mask_var=np.ones(N_GENES, bool))
    return peak_gib()


def command(words: str, path: Path) -> float:
    with chdir(path.parent):
        if main([*words.split(), path.name]):
            raise RuntimeError(f"svgenes {words} failed")
    return peak_gib()


if __name__ == "__main__":
    calls = [("svg.tl.", tool, name) for name in ("detect", "domains", "modules", "negative_control")]
    calls += [("svgenes ", command, words) for words in ("detect --output copy.h5ad", "report")]
    with tissue(N_CELLS, N_GENES, PER_CELL) as path:
        with h5py.File(path) as file:
            size = (file["X/data"].nbytes + file["X/indices"].nbytes) / 2**30
        rows = [(prefix + name, size, in_fresh_process(run, name, path)) for prefix, run, name in calls]
    report("streaming", pd.DataFrame(rows, columns=["call", "matrix, GiB", "peak of the process, GiB"]).round(2))
