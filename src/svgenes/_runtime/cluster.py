"""Running tasks on the user's ``dask.distributed`` cluster, whose scheduler places and retries them."""

import ctypes
import logging
import os
import pickle
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar
from uuid import uuid4

import numpy as np

from svgenes._runtime.cleanup import after_call
from svgenes._runtime.memory import reuse_freed_memory
from svgenes._runtime.threads import serial_blas, stop_if_interrupted

Item = TypeVar("Item")
Result = TypeVar("Result")

_TASKS_PER_THREAD = 4
_RECOUNT_EVERY = 16
_POLL_SECONDS = 0.5
_LOCAL_SCHEDULERS = ("threads", "threading", "sync", "synchronous", "single-threaded")
_DASKS_TRIM_THRESHOLD = "65536"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

logger = logging.getLogger("svgenes")
#: Holds the client, or None, once a call has chosen.
_chosen: ContextVar[tuple[Any, ...]] = ContextVar("executor", default=())


def choose_executor() -> None:
    """Decide, for the call that runs in this context, between the user's cluster and threads."""
    if not _chosen.get():
        client = active_client()
        _chosen.set((client,))
        where = "threads" if client is None else f"the Dask cluster at {client.scheduler.address}"
        logger.info("Running on %s.", where)


def active_client() -> Any:
    """The client that takes this call's work, or None for threads."""
    if chosen := _chosen.get():
        return chosen[0]
    # Nobody has a client without having imported distributed.
    if (distributed := sys.modules.get("distributed")) is None:
        return None
    if sys.modules["dask"].config.get("scheduler", None) in _LOCAL_SCHEDULERS:
        return None
    with suppress(ValueError):
        distributed.get_worker()
        return None  # A task that waited for further tasks would hold the very thread that they need.
    try:
        client = distributed.default_client()
    except ValueError:
        return None
    return client if client.status == "running" else None


def cluster_map(client: Any, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield ``function(item)`` in order. The function is sent once, and only a few results wait at a time."""
    shared, name = send_once(client, function), f"svgenes-{uuid4().hex}"
    pending: deque[Any] = deque()
    threads: list[str] = []

    def release() -> None:
        for future in (*pending, shared):
            future.release()

    def oldest() -> Result:
        result = result_of(pending[0])
        pending.popleft().release()
        return result

    after_call(release)  # A traceback would keep this generator, and so its tasks, alive.
    try:
        for number, item in enumerate(items):
            if number % _RECOUNT_EVERY == 0:  # Workers come and go on a batch system.
                threads = threads_of(client)
            # Until Dask has seen two tasks for every thread, it would put them all where the function is.
            hint = {}
            if number < 2 * len(threads):
                hint = {"workers": [threads[number % len(threads)]], "allow_other_workers": True}
            with large_graphs_allowed():
                pending.append(client.submit(_call, shared, _Opaque(item), key=(name, number), **hint))
            while len(pending) > _TASKS_PER_THREAD * max(len(threads), 1):
                yield oldest()
        while pending:
            yield oldest()
    finally:
        release()


def send_once(client: Any, value: object) -> Any:
    """A future of ``value``. Unlike scattered data it is a task, so the scheduler restores it if its workers die."""
    import cloudpickle

    # Arrays travel beside the pickle, as each hop would otherwise copy them twice more.
    buffers: list[pickle.PickleBuffer] = []
    pickled = cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    arrays = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
    with large_graphs_allowed():
        return client.submit(_unpickle, pickled, _Opaque(arrays), key=f"svgenes-state-{uuid4().hex}")


def large_graphs_allowed() -> Any:
    """Silence Dask's advice to scatter a large argument."""
    import dask

    return dask.config.set({"distributed.admin.large-graph-warning-threshold": sys.maxsize})


def result_of(future: Any) -> Any:
    """Wait for a task, but not beyond Ctrl-C."""
    from distributed import wait

    while not future.done():
        stop_if_interrupted()
        with suppress(TimeoutError):
            wait(future, timeout=_POLL_SECONDS)
    stop_if_interrupted()
    return future.result()


def threads_of(client: Any) -> list[str]:
    """The workers' addresses in turns, each as often as it has threads."""
    turns = [(turn, worker) for worker, n_threads in client.nthreads().items() for turn in range(n_threads)]
    return [worker for _, worker in sorted(turns)]


class _Opaque:
    """Keeps Dask from searching an argument for keys and tasks, and from taking it apart."""

    def __init__(self, item: Any) -> None:
        self.item = item


def _unpickle(pickled: bytes, arrays: _Opaque) -> Any:
    # Copies are aligned and writable, which a network buffer need not be.
    return pickle.loads(pickled, buffers=[array.copy() for array in arrays.item])


@cache
def _reuse_freed_memory_on_worker() -> None:
    """By Dask's default, the C library maps every temporary array anew, which takes two fifths of the default's time.

    These are the limits that the library would reach by itself. A value of the user's own is left alone.
    """
    if sys.platform == "linux" and os.environ.get("MALLOC_TRIM_THRESHOLD_") == _DASKS_TRIM_THRESHOLD:
        with suppress(AttributeError):  # Only the GNU library has, and needs, this.
            ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**26)
            ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**25)
    reuse_freed_memory()


def _call(function: Callable[[Any], Result], argument: _Opaque) -> Result:
    _reuse_freed_memory_on_worker()
    with serial_blas():
        return function(argument.item)
