"""Whole studies: atlases, input on disk, growth, workers, and the comparison of conditions.

python benchmarks/scale.py {atlas,hd,growth,lazy,sections,workers,compare,real} [--fraction F]

Inputs are written by one fresh process and measured in another, whose peak resident memory is reported. Tables are
saved only at full size. `hd` needs 8 GB in the temporary folder.
"""

import argparse
import resource
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

import anndata as ad
import h5py
import numpy as np
import pandas as pd
from scipy import optimize, sparse

import svgenes as svg
from common import real, report
from common import seconds as shortest

N_DOMAINS = 8
TICKETS = 2**18


def in_fresh_process(function: Callable, *arguments, **options):
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(function, *arguments, **options).result()


def write_tissue(path: Path, n_spots: int, n_genes: int, per_spot: float, *, grid=False, n_sections=1) -> None:
    """About ``per_spot`` non-zeros a spot, at uneven depth. The last fifth of the genes differ between domains."""
    rng = np.random.default_rng(0)
    obs = pd.DataFrame(index=np.arange(n_spots).astype(str))
    if grid:
        side = int(np.ceil(np.sqrt(n_spots)))
        obs["array_row"], obs["array_col"] = np.divmod(np.arange(n_spots, dtype=np.int32), side)
        coords = obs[["array_col", "array_row"]].to_numpy(float) / side
    else:
        coords = rng.random((n_spots, 2))
    if n_sections > 1:
        obs["section"] = pd.Categorical(rng.integers(n_sections, size=n_spots).astype(str))
    x, y = coords.T
    domain = ((3 * x + np.sin(7 * y)) * 4).astype(np.int32) % N_DOMAINS
    depth = np.exp(0.3 * np.sin(5 * x + 3 * y) + rng.normal(0, 0.3, n_spots))

    planted = np.arange(n_genes) >= 0.8 * n_genes
    share = rng.lognormal(0, 1, n_genes)
    share /= share.sum()
    by_domain = share * np.where(planted, rng.lognormal(0, 0.5, (N_DOMAINS, n_genes)), 1)
    by_domain[:, planted] *= share[planted].sum() / by_domain[:, planted].sum(axis=1, keepdims=True)
    # A molecule draws a ticket, and each gene holds tickets in proportion to its share.
    owners = np.concatenate([np.cumsum(row).searchsorted((np.arange(TICKETS) + 0.5) / TICKETS) for row in by_domain])
    owners = owners.astype(np.int32)
    rates = depth[rng.integers(n_spots, size=500), None] * by_domain[np.arange(500) % N_DOMAINS]
    gain = optimize.brentq(lambda gain: -np.expm1(-gain * rates).sum(axis=1).mean() - per_spot, 0, 100 * per_spot)

    var = pd.DataFrame({"planted": planted}, index=[f"g{number}" for number in range(n_genes)])
    ad.AnnData(obs=obs, var=var, obsm={"spatial": 6500 * coords}).write_h5ad(path)
    step = min(2**31 // n_genes - 1, int(2**21 / gain) + 1)
    with h5py.File(path, "r+") as file:
        ad.io.write_elem(
            file, "X", sparse.csr_matrix((0, n_genes), dtype=np.float32), dataset_kwargs={"chunks": (2**16,)}
        )
        stored = ad.io.sparse_dataset(file["X"])
        for start in range(0, n_spots, step):
            molecules = rng.poisson(gain * depth[start : start + step])
            edges = np.arange(len(molecules) + 1, dtype=np.int32) * n_genes
            tickets = rng.integers(TICKETS, size=molecules.sum(), dtype=np.int32)
            keys = owners[np.repeat(domain[start : start + step] * TICKETS, molecules) + tickets]
            keys, counts = np.unique(keys + np.repeat(edges[:-1], molecules), return_counts=True)
            rows = counts.astype(np.float32), keys % n_genes, keys.searchsorted(edges).astype(np.int32)
            stored.append(sparse.csr_matrix(rows, shape=(len(molecules), n_genes)))


@contextmanager
def tissue(*arguments, **options) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        in_fresh_process(write_tissue, path := Path(folder) / "tissue.h5ad", *arguments, **options)
        yield path


def peak_gib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def load(path: Path, storage: str) -> ad.AnnData:
    if storage == "read_lazy":
        return ad.experimental.read_lazy(h5py.File(path), load_annotation_index=False)
    return ad.read_h5ad(path, backed="r" if storage == "backed" else None)


def warm_up(folder: Path, storage: str, method="multiscale") -> None:
    """Load the kernels, as they are on any call after the first; also those that only a large file needs."""
    write_tissue(small := folder / "small.h5ad", 60_000 if method == "multiscale" else 1000, 40, 10)
    svg.tl.detect(load(small, storage), method)
    if storage != "memory":
        with mock.patch("svgenes._matrix.matrix._MOST_LOADED", 0):
            svg.tl.detect(load(small, storage), method)


def measure(path: Path, storage: str) -> dict:
    """Time one call. Memory includes the input."""
    warm_up(path.parent, storage)
    idle, adata = peak_gib(), load(path, storage)
    start, cpu = time.perf_counter(), time.process_time()
    svg.tl.detect(adata)
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    with h5py.File(path) as file:
        n_nonzero = len(file["X/data"])
    planted, found = np.asarray(adata.var["planted"]), np.asarray(adata.var["spatially_variable"])
    return {
        "storage": storage,
        "spots": adata.n_obs,
        "genes": adata.n_vars,
        "nonzeros": n_nonzero,
        "seconds": seconds,
        "cpu_seconds": cpu,
        "peak_gib": peak_gib(),
        "added_gib": peak_gib() - idle,
        "planted_found": found[planted].mean(),
        "flat_found": found[~planted].mean(),
    }


def atlas(fraction: float) -> pd.DataFrame:
    with tissue(int(3_940_000 * fraction), 550, 55) as path:
        return pd.DataFrame([in_fresh_process(measure, path, "memory")])


def hd(fraction: float) -> pd.DataFrame:
    with tissue(int(10_000_000 * fraction), 18_000, 30, grid=True) as path:
        return pd.DataFrame([in_fresh_process(measure, path, storage) for storage in ("backed", "read_lazy")])


def growth(fraction: float) -> pd.DataFrame:
    """Ten times the cells, the genes or the (interleaved) sections, each of which is ten times the non-zeros."""
    n_spots, rows = int(200_000 * fraction), []
    sizes = {"base": (1, 1, 1), "10x cells": (10, 1, 1), "10x genes": (1, 10, 1), "10x sections": (10, 1, 10)}
    for name, (spots, genes, n_sections) in sizes.items():
        with tissue(n_spots * spots, 500 * genes, 50 * genes, n_sections=n_sections) as path:
            rows += [{"size": name} | in_fresh_process(measure, path, storage) for storage in ("memory", "backed")]
    table = pd.DataFrame(rows).sort_values("storage", ascending=False, kind="stable")
    measures = ["nonzeros", "seconds", "added_gib"]
    ratios = table[measures] / table.groupby("storage")[measures].transform("first")
    return table[["size", "storage", *measures]].join(ratios.add_suffix("_ratio"))


def lazy(fraction: float) -> pd.DataFrame:
    """The same table from memory, and from Zarr stores of both formats with their default codecs."""
    with tissue(int(1_000_000 * fraction), 500, 50) as path, warnings.catch_warnings(action="ignore"):
        tables = {"memory": (adata := load(path, "memory"))}
        for version in (2, 3):
            with ad.settings.override(zarr_write_format=version):
                adata.write_zarr(store := path.with_name(f"{version}.zarr"))
            tables[f"read_lazy, Zarr {version}"] = ad.experimental.read_lazy(store)
        times = pd.Series({name: shortest(partial(svg.tl.detect, table), 3) for name, table in tables.items()})
    return pd.DataFrame({"seconds": times, "ratio": times / times["memory"]}).rename_axis("storage").reset_index()


def speedup(one: float, two: float) -> dict:
    return {"one_seconds": one, "two_seconds": two, "speedup": one / two}


def sections(fraction: float) -> pd.DataFrame:
    """One thread against two, on 100 sections like the cores of a tissue array, and like early spot arrays."""
    rows = []
    for method, n_spots, n_genes, per_spot in (
        ("multiscale", 2000, 300, 50),
        ("multiscale", 500, 4000, 600),
        ("moran", 2000, 300, 50),
    ):
        with tissue(int(100 * n_spots * fraction), n_genes, per_spot, n_sections=100) as path:
            detect = partial(svg.tl.detect, load(path, "memory"), method, library_key="section")
        two, one = (shortest(partial(detect, n_jobs=n_jobs), 2) for n_jobs in (2, 1))
        rows.append({"method": method, "spots_a_section": n_spots, "genes": n_genes} | speedup(one, two))
    return pd.DataFrame(rows)


def workers(fraction: float) -> pd.DataFrame:
    """One single-threaded Dask worker against two, on a backed file. The caller has as many threads as workers."""
    from distributed import Client

    cases = [
        ("multiscale", 1, int(500_000 * fraction), 2000, 200),
        ("multiscale", 24, int(500_000 * fraction), 2000, 200),
        ("nnsvg", 1, int(4000 * fraction), 4000, 1200),
    ]
    options = {"threads_per_worker": 1, "dashboard_address": "127.0.0.1:0", "host": "127.0.0.1"}
    times = defaultdict(list)
    with ExitStack() as stack:
        paths = [stack.enter_context(tissue(*size, n_sections=n_sections)) for _, n_sections, *size in cases]
        for n_workers in (1, 2):
            with Client(n_workers=n_workers, **options):
                for case, path in zip(cases, paths):
                    detect = partial(svg.tl.detect, load(path, "backed"), case[0], n_jobs=n_workers)
                    detect(mask_obs=np.arange(case[2]) % 10 == 0)  # Every worker loads its kernels.
                    times[case].append(shortest(detect))
    names = ("method", "sections", "spots", "genes")
    return pd.DataFrame(dict(zip(names, case)) | speedup(*both) for case, both in times.items())


def two_arms(n_sections: int, seed: int, *, depth=1.0, cells=1, shared=0.0) -> ad.AnnData:
    """300 genes: flat, patterned alike in both arms, the same but four times as abundant in arm B, and different.

    A pattern is a wave whose direction, phase and strength (s.d. 20%) change from section to section. A different
    gene's wave has a third of its amplitude in one arm. Arm B has ``depth`` times the counts a cell and ``cells`` times
    the cells on the same area. ``shared`` is the s.d. of a factor on all of a section's amplitudes.
    """
    rng = np.random.default_rng(seed)
    kind = np.repeat(["flat", "alike", "level", "different"], [160, 80, 30, 30])
    level, wavelength = rng.lognormal(0.5, 1, len(kind)), np.exp(rng.uniform(np.log(0.15), 0, len(kind)))
    strength = np.where(kind == "flat", 0, rng.uniform(0.4, 1.2, len(kind)))
    weaker_in = np.where(kind == "different", rng.choice(["A", "B"], len(kind)), "")
    sections = {}
    for arm in "AB":
        for number in range(n_sections):
            n_spots = int(rng.integers(700, 900) * (cells if arm == "B" else 1))
            coords, angle = rng.random((n_spots, 2)), rng.uniform(0, np.pi, len(kind))
            phase = coords @ np.array([np.cos(angle), np.sin(angle)]) / wavelength + rng.random(len(kind))
            amplitude = strength * rng.lognormal(0, 0.2, len(kind)) * rng.lognormal(0, shared)
            mean = level * np.exp(amplitude * np.where(weaker_in == arm, 1 / 3, 1) * np.sin(2 * np.pi * phase))
            mean *= rng.lognormal(0.5 * coords[:, :1], 0.3) * rng.lognormal(0, 0.2)
            if arm == "B":
                mean *= depth * np.where(kind == "level", 4, 1)
            counts = sparse.csr_matrix(rng.poisson(mean * rng.gamma(5, 0.2, mean.shape)).astype(np.float32))
            section = sections[f"{arm}{number}"] = ad.AnnData(counts, obsm={"spatial": coords})
            section.obs["arm"] = arm
    adata = ad.concat(sections, label="section", index_unique="-")
    adata.var["kind"] = kind
    return adata


SCENARIOS = {
    "arms alike": {},
    "a fifth of the depth": {"depth": 0.2},
    "4x the cells": {"cells": 4},
    "both": {"depth": 0.2, "cells": 4},
    "sections vary as a whole": {"shared": 0.2},
}


def compare(fraction: float) -> pd.DataFrame:
    """The false discovery rate is the mean over studies of the share of false calls, at a nominal 0.05."""
    rows = []
    for n_sections, n_studies in ((3, 40), (10, 16)):
        for name, options in SCENARIOS.items():
            studies = []
            for seed in range(max(int(n_studies * fraction), 2)):
                adata = two_arms(n_sections, seed, **options)
                svg.tl.compare(adata, library_key="section", condition_key="arm")
                table = svg.get.results(adata).join(adata.var)
                true, found = table["kind"] == "different", table["significant"]
                small = (table["pval"] < 0.05).groupby(table["kind"]).mean()[["flat", "alike", "level"]]
                scores = {"fdr": (found & ~true).sum() / max(found.sum(), 1), "power": found[true].mean()}
                studies.append(scores | small.add_suffix("_below_0.05").to_dict())
            scores = pd.DataFrame(studies)
            row = {"sections_an_arm": n_sections, "scenario": name, "studies": len(scores), "fdr": None}
            rows.append(row | {"fdr_se": scores["fdr"].sem()} | scores.mean().to_dict())
    return pd.DataFrame(rows)


def real_studies(fraction: float) -> pd.DataFrame:
    rows = []
    for name in ("dlpfc_4sections", "st_her2_3sections"):
        adata = real(name)
        svg.tl.detect(adata)
        n_sections = svg.get.results(adata, by="library")["library"].nunique()
        for least in range(1, n_sections + 1):
            table = svg.get.results(adata, min_sections=least)
            row = {"study": name, "min_sections": least, "tested": table["pval"].notna().sum()}
            rows.append(row | {"significant": table["significant"].sum(), "best": " ".join(table.index[:8])})
    return pd.DataFrame(rows)


if __name__ == "__main__":
    commands = {
        "atlas": atlas,
        "hd": hd,
        "growth": growth,
        "lazy": lazy,
        "sections": sections,
        "workers": workers,
        "compare": compare,
        "real": real_studies,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("--fraction", type=float, default=1.0, help="of the spots; for compare, of the studies")
    given = parser.parse_args()
    results = commands[given.command](given.fraction)
    if given.fraction == 1:
        report(f"scale_{given.command}", results)
    else:
        print(results.to_string(index=False, float_format="%.4g".__mod__))
