"""The progress bar."""

import sys
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from time import monotonic
from typing import Any, TypeVar

from numba.core import event
from tqdm import tqdm

from svgenes._runtime.cleanup import cleaning_up
from svgenes._runtime.cluster import choose_executor
from svgenes._runtime.memory import reuse_freed_memory
from svgenes._runtime.reuse import reusing
from svgenes._runtime.threads import run_interruptibly, serial_blas

Result = TypeVar("Result")

_DELAY_SECONDS = 2.0
_LOG_EVERY_SECONDS = 60.0
_inside_bar: ContextVar[bool] = ContextVar("inside_bar", default=False)


class _Bar(tqdm):
    monitor_interval = 0  # The waiting thread redraws the bar, so tqdm needs no thread of its own.


class _Progress(event.Listener):
    """Counts the work done and numba's compilations, and shows both: as a bar, or in a log as a line a minute."""

    def __init__(self, label: str, total: float, hidden: bool) -> None:
        self.label, self.total, self.done, self.n_compiling = label, total, 0.0, 0
        is_redrawn = sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in type(sys.stderr).__module__)
        self.bar = _Bar(total=total, delay=_DELAY_SECONDS, miniters=0, smoothing=0, disable=hidden or not is_redrawn)
        self.next_line = float("inf") if hidden or is_redrawn else monotonic() + _LOG_EVERY_SECONDS

    def on_start(self, event: Any) -> None:
        self.n_compiling += 1

    def on_end(self, event: Any) -> None:
        self.n_compiling -= 1

    def advance(self, amount: float) -> None:
        self.done = min(self.done + amount, self.total)

    def show(self) -> None:
        stage = (
            "compiling, which only the first call does" if self.n_compiling > 0 else "" if self.done else "preparing"
        )
        if monotonic() > self.next_line:
            print(f"{self.label}: {stage or format(self.done / self.total, '.0%')}", file=sys.stderr)
            self.next_line = monotonic() + _LOG_EVERY_SECONDS
        self.bar.desc = self.label
        self.bar.bar_format = "{desc}: " + (
            stage + " {elapsed}" if stage else "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
        )
        self.bar.update(self.done - self.bar.n)


def with_progress(work: Callable[[Callable[[float], None]], Result], *, label: str, total: float) -> Result:
    """Run ``work(advance)`` so that Ctrl-C stops it, with BLAS on one thread and a bar once it has taken a while.

    Only the outermost of nested calls draws a bar, and chooses between threads and a cluster.
    """
    reuse_freed_memory()
    progress = _Progress(label, total, hidden=_inside_bar.get())
    context = copy_context()
    context.run(_inside_bar.set, True)
    context.run(choose_executor)
    listener = event.install_listener("numba:compile", progress)
    with progress.bar, listener, serial_blas(), cleaning_up(context), reusing(context):
        result = context.run(run_interruptibly, lambda: work(progress.advance), progress.show)
        progress.advance(total)
        progress.show()
    return result
