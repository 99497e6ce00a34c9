"""Threads that keep their order and stop on Ctrl-C."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache
from numbers import Integral
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")

_interrupted: ContextVar[threading.Event | None] = ContextVar("interrupted", default=None)
_most_threads: ContextVar[int] = ContextVar("most_threads", default=sys.maxsize)


def count_threads(n_jobs: int | None) -> int:
    """Resolve ``n_jobs``: -1 is every core that this process may use, -2 all but one, and None scanpy's setting."""
    if n_jobs is None:
        # scanpy's own default is 1, which therefore says nothing of what the user wants.
        setting = getattr(getattr(sys.modules.get("scanpy"), "settings", None), "n_jobs", 1)
        n_jobs = None if setting == 1 else setting
    if n_jobs is not None and (not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise ValueError(f"n_jobs must be a non-zero integer or None, not {n_jobs!r}.")
    if n_jobs is not None and n_jobs > 0:
        return int(n_jobs)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(cores + 1 + int(n_jobs or -1), 1)


def stop_if_interrupted() -> None:
    """Abandon work whose caller has pressed Ctrl-C. Long loops call this between steps."""
    flag = _interrupted.get()
    if flag is not None and flag.is_set():
        raise CancelledError


@contextmanager
def at_most_threads(count: int) -> Iterator[None]:
    """Hold :func:`thread_map` to a share of the call's threads, while other work has the rest."""
    token = _most_threads.set(count)
    try:
        yield
    finally:
        _most_threads.reset(token)


def thread_map(function: Callable[[Item], Result], items: Iterable[Item], n_jobs: int) -> Iterator[Result]:
    """Yield ``function(item)`` in order, with only a few results held at a time."""

    def checked(item: Item) -> Result:
        stop_if_interrupted()
        return function(item)

    n_jobs = min(n_jobs, _most_threads.get(), len(items) if isinstance(items, Sized) else n_jobs)
    if n_jobs <= 1:
        yield from map(checked, items)
        return
    pool = ThreadPoolExecutor(n_jobs)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(copy_context().run, checked, item))
            if len(pending) > 2 * n_jobs:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def run_interruptibly(work: Callable[[], Result], on_tick: Callable[[], object]) -> Result:
    """Run ``work`` beside the calling thread, which compiled code would otherwise keep from seeing Ctrl-C."""
    flag = threading.Event()
    context = copy_context()
    context.run(_interrupted.set, _interrupted.get() or flag)
    pool = ThreadPoolExecutor(1)
    try:
        future = pool.submit(context.run, work)
        while not wait([future], timeout=0.25).done:
            on_tick()
        return future.result()
    finally:
        flag.set()
        pool.shutdown(wait=False)


@cache
def _blas() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  # scipy ships a BLAS of its own, which must be loaded to be found

    return ThreadpoolController().select(user_api="blas")


class _SerialBlas:
    """Holds BLAS to one thread for as long as any call is running; the limit is global to the process."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.n_calls = 0
        self.limit: Any = None

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self.lock:
            if self.n_calls == 0:
                self.limit = _blas().limit(limits=1)
            self.n_calls += 1
        try:
            yield
        finally:
            with self.lock:
                self.n_calls -= 1
                if self.n_calls == 0:
                    self.limit.restore_original_limits()


serial_blas = _SerialBlas()
