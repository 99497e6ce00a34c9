"""The same call on a real cluster of processes, on loopback."""

import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar

import anndata as ad
import dask
import h5py
import numpy as np
import pandas as pd
import pytest
from distributed import Client

import svgenes as svg
import tissues
from svgenes._engine import executor
from svgenes._matrix import storage
from svgenes.methods.multiscale.overall import Multiscale
from svgenes.methods.nonparametric.sparkx import SparkX


@pytest.fixture(scope="module")
def client():
    # Without a dashboard, Dask still takes port 8787, which another test process may hold.
    options = {"dashboard_address": "127.0.0.1:0", "host": "127.0.0.1", "silence_logs": 50, "memory_limit": None}
    with Client(n_workers=2, threads_per_worker=1, set_as_default=False, **options) as client:
        client.amm.stop()  # It drops an idle worker's copy of the state, which would then be counted twice.
        yield client


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "DISK_STRIPE", 3000)
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("SVGENES_SCRATCH", str(tmp_path / "scratch"))
    adata = tissues.planted()
    adata.obs["section"] = pd.Categorical(np.tile(["a", "b"], adata.n_obs // 2))
    adata.write_h5ad(tmp_path / "data.h5ad")
    yield adata
    assert not list((tmp_path / "scratch").iterdir())


def scores(data, method, **arguments):
    svg.tl.detect(data, method, **arguments)
    return svg.get.results(data, by="library")[["score", "pval", "effect"]].to_numpy()


@pytest.mark.parametrize("form", ["memory", "backed", "writable", "lazy", "changed"])
def test_the_cluster_gives_the_local_answer(client, study, form, tmp_path):
    expected, path = scores(study.copy(), "multiscale"), tmp_path / "data.h5ad"
    data = {
        "memory": lambda: study,
        "backed": lambda: ad.read_h5ad(path, backed="r"),
        "writable": lambda: ad.read_h5ad(path, backed="r+"),
        "lazy": lambda: ad.experimental.read_lazy(h5py.File(path)),
        "changed": lambda: ad.experimental.read_lazy(h5py.File(path)),
    }[form]()
    if form == "changed":
        data.X = data.X.astype(float)
    n_done = client.run(lambda dask_worker: dask_worker.state.executed_count)
    with client.as_current():
        np.testing.assert_array_equal(scores(data, "multiscale"), expected)
    assert sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values()) > sum(n_done.values())


def test_tasks_of_several_blocks_keep_the_genes_in_order(client, study, tmp_path, monkeypatch):
    expected = scores(study, "multiscale")
    monkeypatch.setattr(Multiscale, "block_size", lambda self, section: 1)
    monkeypatch.setattr(executor, "_LEAST_TASKS_PER_THREAD", 3)
    with client.as_current():
        found = scores(ad.read_h5ad(tmp_path / "data.h5ad", backed="r"), "multiscale")
    np.testing.assert_allclose(found, expected, rtol=1e-9)


def watched(folder, action=lambda number: None):
    """SPARK-X in blocks of two genes, leaving a file for each block scored and each copy of its state received."""

    class Receipt:
        def __reduce__(self):
            return received, ()

    def received():
        (folder / f"state-{os.getpid()}-{time.time_ns()}").touch()
        return Receipt()

    @dataclass(frozen=True, kw_only=True)
    class Watched(SparkX):
        info: ClassVar = SparkX.info

        def block_size(self, section):
            return 2

        def prepare(self, section, survey):
            return super().prepare(section, survey), Receipt()

        def score(self, state, block):
            (folder / f"block-{os.getpid()}-{time.time_ns()}").touch()
            action(len(list(folder.glob("block-*"))))
            return super().score(state[0], block)

    return Watched()


def test_workers_read_their_own_blocks_and_get_the_state_once(client, study, tmp_path, monkeypatch):
    def refuse(*arguments):
        raise AssertionError("The client read the matrix.")

    def wait_for_both(number):
        for _ in range(300):
            if len({path.name.split("-")[1] for path in tmp_path.glob("block-*")}) == 2:
                break
            time.sleep(0.1)

    monkeypatch.setattr("svgenes._matrix.storage.sparse_stripe", refuse)
    monkeypatch.setattr("svgenes._matrix.spill._read_into", refuse)
    with client.as_current():
        data = ad.read_h5ad(tmp_path / "data.h5ad", backed="r")
        svg.tl.detect(data, watched(tmp_path, wait_for_both), library_key=False)
    processes = [path.name.split("-")[1] for path in tmp_path.glob("block-*")]
    assert len(processes) == study.n_vars // 2
    assert set(processes) == set(map(str, client.run(os.getpid).values()))
    assert len(list(tmp_path.glob("state-*"))) <= 2


@pytest.mark.usefixtures("ctrl_c")
def test_errors_and_interrupts_leave_no_tasks(client, study, tmp_path):
    data, caller = ad.read_h5ad(tmp_path / "data.h5ad", backed="r"), os.getpid()

    def interrupt(number):
        with suppress(FileExistsError):
            (tmp_path / "interrupted").touch(exist_ok=False)
            os.kill(caller, signal.SIGINT)
            time.sleep(0.5)

    for action, error in ((lambda number: 1 / 0, ZeroDivisionError), (interrupt, KeyboardInterrupt)):
        with client.as_current(), pytest.raises(error):
            svg.tl.detect(data, watched(tmp_path, action))
        for _ in range(300):
            if not (tasks := client.cluster.scheduler.tasks):
                break
            time.sleep(0.1)
        assert not tasks
    assert "svg" not in data.uns


def test_killing_a_worker_changes_nothing(client, study, tmp_path):
    def die(number):
        if number > 5:
            with suppress(FileExistsError):
                (tmp_path / "killed").touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)

    expected, before = scores(study, "sparkx"), set(client.run(os.getpid).values())
    with client.as_current():
        found = scores(ad.read_h5ad(tmp_path / "data.h5ad", backed="r"), watched(tmp_path, die))
    assert len(before - set(client.run(os.getpid, on_error="ignore").values())) == 1
    np.testing.assert_allclose(found, expected, rtol=1e-12)


def test_a_call_inside_a_task_runs_on_its_own_threads(study):
    def task(adata):
        return svg.tl.detect(adata, "sparkx", copy=True).var["svg_score"].to_numpy()

    options = {"processes": False, "dashboard_address": "127.0.0.1:0", "host": "127.0.0.1", "silence_logs": 50}
    expected = task(study)
    with Client(n_workers=1, threads_per_worker=1, protocol="tcp://", **options) as threaded:
        np.testing.assert_array_equal(threaded.submit(task, study).result(timeout=60), expected)


def test_the_executor_is_logged_and_threads_can_be_asked_for(client, study, caplog):
    caplog.set_level("INFO", "svgenes")
    with client.as_current():
        svg.tl.detect(study, "sparkx")
        n_done = client.run(lambda dask_worker: dask_worker.state.executed_count)
        with dask.config.set(scheduler="threads"):
            svg.tl.detect(study, "sparkx")
    assert client.run(lambda dask_worker: dask_worker.state.executed_count) == n_done
    assert [text for text in caplog.messages if text.startswith("Running")] == [
        f"Running on the Dask cluster at {client.scheduler.address}.",
        "Running on threads.",
    ]


@pytest.mark.parametrize("method", ["multiscale", "sparkx"])
@pytest.mark.parametrize("backed", [None, "r"])
def test_many_sections_go_to_the_workers_whole(client, method, backed, tmp_path, monkeypatch):
    def refuse(*arguments):
        raise AssertionError("The client worked on a section.")

    adata = tissues.planted(side=30, n_genes=24)
    adata.var_names = [*adata.var_names[:-4], *(f"NegControlProbe_{number}" for number in range(4))]
    adata.obs["section"] = pd.Categorical((np.arange(adata.n_obs) % 6).astype(str))
    adata.write_h5ad(tmp_path / "data.h5ad")
    expected = scores(adata, method)
    monkeypatch.setattr("svgenes._read.depth.DepthReader.settle", refuse)
    monkeypatch.setattr("svgenes._engine.run._run_steps", refuse)
    with client.as_current():
        np.testing.assert_array_equal(scores(ad.read_h5ad(tmp_path / "data.h5ad", backed=backed), method), expected)
