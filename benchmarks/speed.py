"""Seconds for every method, tool, figure and reader, from 300 spots to a million cells.

Each row runs in a forked process, after one untimed call on the smallest input, and is saved when it finishes. With
arguments, only the rows whose names contain one of them are run. The peers that are installed run only if an argument
starts with "peer".
"""

import argparse
import logging
import os
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from io import BytesIO, StringIO
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import shapely
from matplotlib import pyplot as plt
from pyarrow import csv
from scipy.io import mmwrite

import svgenes as svg
from common import RESULTS, real, report, seconds
from published_methods import annotate, inputs_of
from svgenes.io._spreadsheets import write_delimited, write_workbook
from svgenes.methods import all_methods

#: A call that takes longer is stopped and reported as such.
CAP = 20
INPUTS = {
    "300 x 1,000": lambda: svg.datasets.simulate(300, 1000, rng=7),
    "Visium 2,898 x 19,465": lambda: real("visium_placenta"),
    "Slide-seq 10,000 x 19,130": lambda: real("slideseq_cerebellum"),
    "100,000 x 100": lambda: svg.datasets.simulate(100_000, 100, layout="scattered", mean_count=0.3, rng=7),
    "1,000,000 x 20": lambda: svg.datasets.simulate(1_000_000, 20, layout="scattered", mean_count=0.3, rng=7),
}
Call = Callable[[], object]
#: Sets a row's call up for the input of this name. The time that this takes is not counted.
Row = Callable[[str], Call]

#: The runs that tools and figures build on.
STEPS = {
    "detect": svg.tl.detect,
    "markers": partial(svg.tl.detect, domain_key="band"),
    "cell types": partial(svg.tl.detect, cell_type_key="type"),
    "sparkx": partial(svg.tl.detect, method="sparkx"),
    "spade": lambda adata: svg.tl.detect(adata, "spade", features_key="features"),
    "distance": partial(svg.tl.distance, label_key="band", to=0),
    "gradients": partial(svg.tl.gradients, along="distance"),
    "modules": partial(svg.tl.modules, min_genes=2, min_likeness=0.1),
    "auto": partial(svg.tl.domains, n_domains="auto"),
}


def commonest(adata: ad.AnnData, n_genes: int) -> pd.Index:
    return adata.var_names[np.argsort(-adata.X.getnnz(axis=0), kind="stable")[:n_genes]]


@cache
def after(name: str, *steps: str) -> ad.AnnData:
    """An input with these runs. Rows change it only in their own process."""
    if steps:
        STEPS[steps[-1]](adata := after(name, *steps[:-1]).copy())
        return adata
    adata = annotate(INPUTS[name]())
    adata.obs["half"] = adata.obs["band"].astype(int) % 2
    adata.obs["type"] = pd.Categorical(adata.obsm["mixture"].argmax(axis=1))
    return adata


def on(function: Callable, *steps: str, **arguments) -> Row:
    return lambda name: partial(function, after(name, *steps), **arguments)


@cache
def saved(name: str, form: str) -> Path:
    """An input in a file or folder of this form."""
    adata, folder = after(name), Path(tempfile.mkdtemp(dir="."))
    path, (x, y) = folder / form, np.asarray(adata.obsm["spatial"], float).T[:2]
    if form.endswith((".h5ad", ".zarr")):
        getattr(adata, f"write_{path.suffix[1:]}")(path)
    elif form == "transcripts.parquet":
        entries = adata.X.tocoo()
        spots, genes = (np.repeat(each, entries.data.astype(int)) for each in (entries.row, entries.col))
        names = pd.Categorical.from_codes(genes, adata.var_names)
        pd.DataFrame({"gene": names, "x": x[spots], "y": y[spots]}).to_parquet(path)
    elif form == "counts.csv":
        columns = adata.X.astype(np.int32).T.toarray(order="C")
        csv.write_csv(pa.table([list(adata.obs_names), *columns], names=["spot", *adata.var_names]), path)
    elif form == "matrix.mtx":
        mmwrite(path, adata.X.T.astype(np.int32))
        (folder / "barcodes.tsv").write_text("\n".join(adata.obs_names))
        (folder / "features.tsv").write_text("\n".join(adata.var_names))
    else:
        genes = np.array(adata.var_names, "S")
        parts = {"data": adata.X.data.astype(np.int32), "indices": adata.X.indices, "indptr": adata.X.indptr}
        parts |= {"shape": adata.shape[::-1], "barcodes": np.array(adata.obs_names, "S"), "features/name": genes}
        parts |= {"features/id": genes, "features/feature_type": np.full(len(genes), b"Gene Expression")}
        with h5py.File(path, "w") as file:
            for part, values in parts.items():
                file.create_dataset(f"matrix/{part}", data=values, compression="gzip", compression_opts=1)
        pd.DataFrame({"cell_id": adata.obs_names, "x_centroid": x, "y_centroid": y}).to_parquet(
            folder / "cells.parquet"
        )
    if form in {"counts.csv", "matrix.mtx"}:
        csv.write_csv(pa.table({"spot": list(adata.obs_names), "x": x, "y": y}), folder / "positions.csv")
    return path


def reading(form: str, name: str) -> Call:
    path = saved(name, form)
    positions = path.with_name("positions.csv")
    return partial(svg.io.read, path, positions=positions if positions.exists() else None)


def stored_as(form: str, function: Callable, name: str) -> Call:
    """The time includes opening a file."""
    if form == "backed h5ad":
        path = saved(name, "input.h5ad")
        return lambda: function(ad.read_h5ad(path, backed="r"))
    if form == "lazy Zarr":
        path = saved(name, "input.zarr")
        return lambda: function(ad.experimental.read_lazy(path))
    adata = after(name).copy()
    if form != "SpatialData":
        adata.X = adata.X.tocsc() if form == "CSC" else adata.X.toarray()
        return partial(function, adata)
    from spatialdata import SpatialData
    from spatialdata.models import ShapesModel, TableModel

    adata.obs["region"], adata.obs["instance"] = pd.Categorical(["cells"] * adata.n_obs), np.arange(adata.n_obs)
    cells = ShapesModel.parse(np.asarray(adata.obsm.pop("spatial"), float), geometry=0, radius=1.0)
    table = TableModel.parse(adata, region="cells", region_key="region", instance_key="instance")
    return partial(function, SpatialData(shapes={"cells": cells}, tables={"table": table}))


def to_a_polygon(adata: ad.AnnData) -> None:
    coords = np.asarray(adata.obsm["spatial"], float)
    svg.tl.distance(adata, to=shapely.Point(coords.mean(axis=0)).buffer(np.ptp(coords) / 4, quad_segs=250))


def drawn(figure: Callable, data: object, **arguments) -> None:
    figure(data, show=False, **arguments)
    plt.gcf().savefig(BytesIO(), format="png")
    plt.close()


@cache
def scores() -> pd.DataFrame:
    return svg.benchmark.run(["multiscale", "sparkx"], metrics="ranking")


def command_line(command: str, name: str) -> Call:
    words = [sys.executable, "-m", "svgenes", command, saved(name, "input.h5ad"), "--force"]
    # An installed package has its bytecode saved.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    return partial(subprocess.run, words, check=True, capture_output=True, env=environment)


def peer(package: str, name: str) -> Call:
    """Each with its own published preprocessing and graph, on the genes that it does not abort on."""
    import scanpy as sc

    counts, module = after(name), import_module(package)
    counts = counts[counts.X.getnnz(axis=1) > 0, counts.X.getnnz(axis=0) > 0].copy()
    coords = counts.obsm["spatial"] = np.asarray(counts.obsm["spatial"], float)

    def logged() -> ad.AnnData:
        return sc.pp.log1p(sc.pp.normalize_total(counts, copy=True), copy=True)

    def squidpy() -> None:
        module.gr.spatial_neighbors_knn(adata := logged())
        module.gr.spatial_autocorr(adata, mode="moran")

    def sm_rust() -> None:
        module.gr.spatial_neighbors(adata := logged(), n_neighs=6)
        module.gr.spatial_autocorr(adata, mode="moran")

    def sonic() -> None:
        # It asks for a bandwidth in the unit of the coordinates: here, twice the mean spacing.
        bandwidth = 2 * np.sqrt(np.ptp(coords, axis=0).prod() / len(coords))
        detector = module.Detector(adata := logged(), kernel_method="matern", backend="nufft", bandwidth=bandwidth)
        detector.setup_data(adata, obsm_key="spatial").compute_qstat(show_progress=False)

    def hotspot() -> None:
        model = module.Hotspot(ad.AnnData(counts.X.tocsc(), obsm={"spatial": coords}), latent_obsm_key="spatial")
        model.create_knn_graph(approx_neighbors=False)
        model.compute_autocorrelations()

    return {
        "squidpy": squidpy,
        "sm_rust": sm_rust,
        "sonic": sonic,
        "hotspot": hotspot,
        "flashs": lambda: module.FlashS().fit_test(coords, counts.X),
        "scbsp": lambda: module.granp(coords, counts.X),
        "sinfonia": lambda: module.spatially_variable_genes(logged(), n_top_genes=10),
    }[package]


def tools() -> dict[str, Row]:
    tl, get = svg.tl, svg.get
    return {
        "tl.locate, 20 genes": on(lambda adata: tl.locate(adata, commonest(adata, 20))),
        "tl.distance, to a label": on(STEPS["distance"]),
        "tl.distance, to a polygon": on(to_a_polygon),
        "tl.learn_axis": on(tl.learn_axis, "detect"),
        "tl.gradients": on(STEPS["gradients"], "distance"),
        "tl.domains": on(tl.domains, "detect"),
        "tl.domains, auto": on(STEPS["auto"], "detect"),
        "tl.domains, mixture": on(tl.domains, "detect", method="mixture"),
        "tl.domains, spagcn": on(tl.domains, method="spagcn"),
        "tl.domain_markers": on(tl.domain_markers),
        "tl.transfer": lambda name: partial(tl.transfer, after(name, "detect"), after(name), "band"),
        "tl.boundary_genes": on(tl.boundary_genes, domain_key="band"),
        "tl.export_markers": on(tl.export_markers, "markers"),
        "tl.modules": on(tl.modules, "detect"),
        "tl.modules, like": on(lambda adata: tl.modules(adata, like=list(commonest(adata, 2)))),
        "tl.compare": on(tl.compare, library_key="band", condition_key="half"),
        "tl.consensus": on(tl.consensus, methods=["multiscale", "moran", "hotspot"]),
        "tl.negative_control": on(tl.negative_control),
        "get.results": on(get.results, "detect"),
        "get.top": on(get.top, "detect"),
        "get.methods": lambda name: get.methods,
        "get.recommend": on(get.recommend),
        "datasets.simulate": on(lambda adata: svg.datasets.simulate(*adata.shape, mean_count=adata.X.mean())),
        "datasets.simulate, template": on(lambda adata: svg.datasets.simulate(template=adata)),
        "benchmark.run, multiscale": on(partial(svg.benchmark.run, ["multiscale"]), category="overall"),
        "benchmark.summarise": lambda name: partial(svg.benchmark.summarise, scores(), "methodology"),
    }


def figures() -> dict[str, Row]:
    def figure(kind: str, *steps: str, **arguments) -> tuple[str, Row]:
        return f"pl.{kind}", on(partial(drawn, getattr(svg.pl, kind)), *steps, **arguments)

    return dict(
        [
            figure("genes", "detect", n_genes=12),
            figure("profile", "distance", "gradients"),
            figure("spillover", "cell types"),
            figure("fit", "spade"),
            figure("sections", "detect", library_key="band"),
            figure("volcano", "detect"),
            figure("scales", "detect"),
            figure("domains", domain_key="band"),
            figure("domain_evidence", "detect", "auto"),
            figure("modules", "detect", "modules"),
            figure("qq", "detect"),
            figure("agreement", "detect", "sparkx"),
            ("pl.benchmark", lambda name: partial(drawn, svg.pl.benchmark, scores())),
            ("pl.report", on(svg.pl.report, "detect", "modules", path="report.html", overwrite=True)),
        ]
    )


def files() -> dict[str, Row]:
    def table(name: str) -> pd.DataFrame:
        return svg.get.results(after(name, "detect")).reset_index()

    return {
        "io.read, h5ad": partial(reading, "input.h5ad"),
        "io.read, Zarr": partial(reading, "input.zarr"),
        "io.read, 10x HDF5": partial(reading, "cell_feature_matrix.h5"),
        "io.read, Matrix Market": partial(reading, "matrix.mtx"),
        "io.read, CSV": partial(reading, "counts.csv"),
        "io.bin_molecules": lambda name: partial(svg.io.bin_molecules, saved(name, "transcripts.parquet")),
        "writing the genes as CSV": lambda name: partial(write_delimited, table(name), Path("genes.csv")),
        "writing the genes as XLSX": lambda name: partial(write_workbook, {"genes": table(name)}, Path("genes.xlsx")),
        "command line: detect": partial(command_line, "detect"),
        "command line: report": partial(command_line, "report"),
    }


def rows() -> dict[str, Row]:
    found = {}
    for method in all_methods():
        key, category = method.info.key, method.info.category
        found[key if key not in found else f"{key}, {category}"] = on(svg.tl.detect, method=key, **inputs_of(method))
    found["multiscale, cell_type labels"] = on(STEPS["cell types"])
    for form in ("CSC", "dense", "SpatialData", "backed h5ad", "lazy Zarr"):
        found[f"multiscale, {form}"] = partial(stored_as, form, svg.tl.detect)
    found |= tools()
    for tool, form in (("domains", "SpatialData"), ("modules", "lazy Zarr"), ("negative_control", "backed h5ad")):
        found[f"tl.{tool}, {form}"] = partial(stored_as, form, getattr(svg.tl, tool))
    peers = ("flashs", "squidpy", "sm_rust", "sonic", "hotspot", "scbsp", "sinfonia")
    return found | figures() | files() | {f"peer: {name}": partial(peer, name) for name in peers if find_spec(name)}


def measure(warm_up: Call, calls: list[Call], pipe: Connection) -> None:
    """Send each call's seconds."""
    os.setpgrp()  # So that stopping this process stops those that it started.
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        with suppress(ValueError):
            warm_up()
        pipe.send(None)
        for call in calls:
            try:
                pipe.send(f"{seconds(call):.2g}")
            except (ValueError, MemoryError):
                pipe.send("refused")


def cells_of(row: Row) -> list[str]:
    calls, cells = [row(name) for name in INPUTS], []
    while len(cells) < len(calls):
        ours, theirs = get_context("fork").Pipe()
        process = get_context("fork").Process(target=measure, args=(calls[0], calls[len(cells) :], theirs))
        process.start()
        theirs.close()
        try:
            ours.recv()
            while len(cells) < len(calls) and ours.poll(CAP):
                cells.append(ours.recv())
            cells += [f"over {CAP}"] * (len(cells) < len(calls))
        except EOFError:
            cells.append("failed")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*")
    chosen = parser.parse_args().rows
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    plt.switch_backend("agg")
    table = pd.read_csv(RESULTS / "speed.csv", index_col="call", dtype=str)[list(INPUTS)]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name, row in (known := rows()).items():
            parts = [part for part in chosen if part.startswith("peer") == name.startswith("peer")]
            if any(part in name for part in parts) or not (chosen or name.startswith("peer")):
                try:
                    table.loc[name] = cells = cells_of(row)
                except (KeyError, ValueError) as error:  # The other rows can still be measured.
                    table.loc[name] = cells = ["failed"] * len(INPUTS)
                    print(f"{name} could not be set up: {error}")
                print(name, *cells, sep=" | ", flush=True)
                # A peer that is not installed here keeps its row.
                order = [*known, *(each for each in table.index if each.startswith("peer") and each not in known)]
                with redirect_stdout(StringIO()):
                    report("speed", table.reindex(order).dropna().reset_index())


if __name__ == "__main__":
    main()
