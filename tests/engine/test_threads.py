import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from numba.core import event
from threadpoolctl import threadpool_info

import svgenes as svg
from svgenes._runtime import progress
from svgenes._runtime.threads import count_threads
from tissues import planted


def scores(seed):
    return svg.tl.detect(planted(seed=seed), copy=True).var["svg_score"].to_numpy()


def blas_threads():
    return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]


def test_concurrent_calls_agree_and_give_blas_back():
    expected, before = [scores(seed) for seed in range(4)], blas_threads()
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(scores, range(4))), expected)
    assert blas_threads() == before


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("start", sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods())))
def test_workers_agree(start):
    from tissues import run

    expected = run(planted())["score"]
    with ProcessPoolExecutor(1, multiprocessing.get_context(start)) as pool:
        np.testing.assert_array_equal(pool.submit(run, planted()).result(timeout=120)["score"], expected)


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_abandons_the_remaining_blocks_and_writes_nothing(tissue, monkeypatch):
    method, workers, released = svg.methods.SparkX, [], threading.Event()
    score = method.score
    # Ctrl-C comes once, when both workers hold a block, however the threads are scheduled.
    both_busy = threading.Barrier(2, lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))

    def stuck(*arguments):
        workers.append(threading.current_thread())
        if not released.is_set():
            both_busy.wait(60)
            released.wait(60)
        return score(*arguments)

    monkeypatch.setattr(method, "score", stuck)
    monkeypatch.setattr(method, "block_size", lambda self, section: 1)
    try:
        with pytest.raises(KeyboardInterrupt):
            svg.tl.detect(tissue, "sparkx", n_jobs=2)
    finally:
        released.set()
    for worker in workers:
        worker.join(60)
        assert not worker.is_alive()
    assert len(workers) == 2
    assert "svg" not in tissue.uns


def test_only_long_work_shows_a_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 1000)
    progress.with_progress(lambda advance: None, label="short", total=1)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0.01)
    progress.with_progress(lambda advance: (advance(0.5), time.sleep(0.6)), label="long", total=1)
    assert "long:  50%" in capsys.readouterr().err


def test_the_bar_says_when_it_waits_for_the_compiler(capsys, monkeypatch):
    def work(advance):
        time.sleep(0.6)
        with event.trigger_event("numba:compile"):
            time.sleep(0.6)

    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0.01)
    progress.with_progress(work, label="first", total=1)
    shown = capsys.readouterr().err
    assert shown.index("first: preparing") < shown.index("first: compiling")
    assert " 0%" not in shown


def test_a_log_gets_a_few_plain_lines(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0.01)
    clock = iter([0, 1, 61, 61])
    monkeypatch.setattr(progress, "monotonic", lambda: next(clock, 62))
    progress.with_progress(lambda advance: (advance(0.5), time.sleep(1.2)), label="long", total=1)
    assert capsys.readouterr().err == "long: 50%\n"


def test_scanpys_number_of_jobs_counts_unless_it_is_its_default():
    import scanpy as sc

    assert (sc.settings.n_jobs, count_threads(None)) == (1, count_threads(-1))
    sc.settings.n_jobs = 37
    try:
        assert (count_threads(None), count_threads(3)) == (37, 3)
    finally:
        sc.settings.n_jobs = 1


def test_the_default_gives_the_same_without_the_compiler(tmp_path):
    adata = planted(side=8, n_genes=12)
    adata.write_h5ad(path := tmp_path / "data.h5ad")
    script = (
        "import sys, anndata, svgenes; a = anndata.read_h5ad(sys.argv[1]); svgenes.tl.detect(a); a.write(sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", script, path], env=os.environ | {"NUMBA_DISABLE_JIT": "1"}, check=True)
    svg.tl.detect(adata)
    np.testing.assert_allclose(ad.read_h5ad(path).var["svg_score"], adata.var["svg_score"], rtol=1e-4)


def in_sections(sizes):
    adata = planted(side=30, n_genes=20)[: sum(sizes)].copy()
    adata.obs["section"] = pd.Categorical(np.random.default_rng(0).permutation(np.repeat(range(len(sizes)), sizes)))
    return adata


@pytest.mark.parametrize("layout", ["csr", "csc"])
@pytest.mark.parametrize("method", ["multiscale", "moran"])
def test_sections_give_the_same_on_any_number_of_threads(method, layout):
    adata, tables = in_sections([70, 400, 60, 3, 80, 50, 90, 64]), []
    adata.X = adata.X.asformat(layout)
    for n_jobs in (1, 2, 5):
        svg.tl.detect(adata, method, library_key="section", n_jobs=n_jobs)
        tables.append(svg.get.results(adata, by="library"))
        pd.testing.assert_frame_equal(tables[-1], tables[0], check_exact=True)


@pytest.mark.parametrize(("most_spots", "n_at_once", "n_threads"), [(1000, 4, 1), (250, 2, 2), (150, 1, 4)])
def test_small_sections_share_the_threads_as_far_as_memory_allows(most_spots, n_at_once, n_threads, monkeypatch):
    together, seen, prepare = threading.Barrier(n_at_once), set(), svg.methods.SparkX.prepare

    def watched(self, section, survey):
        together.wait(60)
        seen.add((threading.get_ident(), section.n_jobs))
        return prepare(self, section, survey)

    monkeypatch.setattr("svgenes._engine.run.QUADRATIC_SPOTS", most_spots)
    monkeypatch.setattr(svg.methods.SparkX, "prepare", watched)
    svg.tl.detect(in_sections([100] * 8), "sparkx", library_key="section", size_factors="total", n_jobs=4)
    assert [n_jobs for _, n_jobs in seen] == [n_threads] * n_at_once


def test_a_users_method_prepares_one_section_at_a_time():
    seen = set()

    class Own(svg.methods.SparkX):
        def prepare(self, section, survey):
            seen.add((threading.get_ident(), section.n_jobs))
            return super().prepare(section, survey)

    svg.tl.detect(in_sections([100] * 8), Own(), library_key="section", n_jobs=4)
    assert [n_jobs for _, n_jobs in seen] == [4]
