import multiprocessing
import signal
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info

import svgenes as svg
from svgenes._runtime import progress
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
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 1000)
    progress.with_progress(lambda advance: None, label="short", total=1)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0.01)
    progress.with_progress(lambda advance: (advance(0.5), time.sleep(0.6)), label="long", total=1)
    assert "long:  50%" in capsys.readouterr().err
