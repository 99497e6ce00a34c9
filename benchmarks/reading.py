"""Time and memory of summing molecules into bins, and of reading a table of counts.

Each call runs in a fresh process. The baselines are the plain pandas for the same result.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv, parquet
from scipy import sparse

import svgenes as svg
from common import report
from scale import in_fresh_process, peak_gib

N_GENES, BATCH, PER_SQUARE_MICRON = 500, 2_000_000, 2


def write_molecules(path: Path, n: int) -> None:
    """Xenium's columns, in strips across the slide, with genes of very unequal abundance."""
    rng, side = np.random.default_rng(0), np.sqrt(n / PER_SQUARE_MICRON)
    names = pa.array([f"Gene{number}" for number in range(N_GENES)])
    writer = None
    for strip in range(n // BATCH):
        genes = (N_GENES * rng.random(BATCH) ** 3).astype(np.int32)
        x, y = side * rng.random((2, BATCH), np.float32)
        columns = {"x_location": x.astype("f4"), "y_location": ((strip * side + y) * BATCH / n).astype("f4")}
        table = pa.table({"feature_name": pa.DictionaryArray.from_arrays(genes, names), **columns})
        if writer is None and path.suffix == ".parquet":
            writer = parquet.ParquetWriter(path, table.schema, use_dictionary=["feature_name"])
        writer = writer or csv.CSVWriter(path, table.schema)
        writer.write_table(table)
    writer.close()


def write_tables(path: Path, n_spots: int) -> None:
    rng, spots = np.random.default_rng(0), [f"cell{number}" for number in range(n_spots)]
    counts = {f"Gene{number}": rng.poisson(0.3, n_spots) for number in range(N_GENES)}
    csv.write_csv(pa.table({"cell": spots, **counts}), path)
    pd.DataFrame(rng.random((n_spots, 2)), spots, ["x", "y"]).to_csv(path.with_name("positions.csv"))


def default_size(path):
    svg.io.bin_molecules(path)


def given_size(path):
    svg.io.bin_molecules(path, 10)


def pandas_groupby(path):
    table = pd.read_parquet(path) if path.suffix == ".parquet" else pd.read_csv(path)
    table.groupby([table["x_location"] // 10, table["y_location"] // 10, "feature_name"], observed=True).size()


def read_tables(path):
    svg.io.read(path, positions=path.with_name("positions.csv"))


def pandas_read_csv(path):
    counts = pd.read_csv(path, index_col=0)
    sparse.csr_matrix(counts), pd.read_csv(path.with_name("positions.csv"), index_col=0).loc[counts.index]


def measure(call, path: Path) -> dict:
    svg.io.read, svg.io.bin_molecules  # noqa: B018 - Imports are not timed.
    start, cpu = time.perf_counter(), time.process_time()
    call(path)
    return {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() - cpu, "peak_gib": peak_gib()}


def main() -> None:
    binning = {"bin_molecules(size=10)": given_size, "pandas groupby": pandas_groupby}
    cases = [
        ("molecules.parquet", write_molecules, 100_000_000, {"bin_molecules()": default_size}),
        ("molecules.parquet", write_molecules, 10_000_000, binning),
        ("molecules.csv", write_molecules, 10_000_000, binning),
        ("counts.csv", write_tables, 100_000, {"read(positions=)": read_tables, "pandas read_csv": pandas_read_csv}),
    ]
    rows = []
    for name, write, n_rows, calls in cases:
        with tempfile.TemporaryDirectory() as folder:
            in_fresh_process(write, Path(folder) / name, n_rows)
            for label, call in calls.items():
                measured = in_fresh_process(measure, call, Path(folder) / name)
                rows.append({"file": name, "rows": n_rows, "call": label} | measured)
    report("reading", pd.DataFrame(rows))


if __name__ == "__main__":
    main()
