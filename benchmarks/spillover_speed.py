"""The cost of the default test within cell types, beside that of the overall test on the same cells."""

import tracemalloc
from functools import partial

import pandas as pd

import svgenes as svg
from common import report, seconds

tissue = partial(svg.datasets.simulate, category="cell_type", layout="scattered", mean_count=0.3, spillover=0.15)


def measure(n_cells: int, n_types: int) -> dict[str, object]:
    adata = tissue(n_cells, 300, n_cell_types=n_types, n_domains=20, spatial_fraction=0.6)
    overall = seconds(partial(svg.tl.detect, adata))
    by_type = seconds(partial(svg.tl.detect, adata, cell_type_key="cell_type"))
    tracemalloc.start()
    svg.tl.detect(adata, cell_type_key="cell_type")
    peak = tracemalloc.get_traced_memory()[1] / 2**30
    tracemalloc.stop()
    sizes = {"cells": f"{n_cells:,}", "genes": 300, "types": n_types}
    return sizes | {
        "seconds": round(by_type, 1),
        "peak GiB": round(peak, 2),
        "overall test, seconds": round(overall, 1),
    }


if __name__ == "__main__":
    measure(3000, 4)  # Loads the compiled code.
    report("spillover_speed", pd.DataFrame([measure(20_000, 10), measure(200_000, 100), measure(1_000_000, 20)]))
