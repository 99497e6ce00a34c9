"""The progress bar."""

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import TypeVar

from tqdm import tqdm

from svgenes._runtime.cleanup import cleaning_up
from svgenes._runtime.threads import run_interruptibly, serial_blas

Result = TypeVar("Result")

_DELAY_SECONDS = 2.0
_inside_bar: ContextVar[bool] = ContextVar("inside_bar", default=False)


class _Bar(tqdm):
    monitor_interval = 0  # The waiting thread redraws the bar, so tqdm needs no thread of its own.


def with_progress(work: Callable[[Callable[[float], None]], Result], *, label: str, total: float) -> Result:
    """Run ``work(advance)`` so that Ctrl-C stops it, with BLAS on one thread and a bar once it has taken a while.

    Only the outermost of nested calls draws a bar.
    """
    done = 0.0

    def advance(amount: float) -> None:
        nonlocal done
        done += amount

    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    hidden = _inside_bar.get()
    context = copy_context()
    context.run(_inside_bar.set, True)
    bar = _Bar(
        desc=label, total=total, delay=_DELAY_SECONDS, miniters=0, smoothing=0, bar_format=layout, disable=hidden
    )
    with bar, serial_blas(), cleaning_up(context):
        result = context.run(run_interruptibly, lambda: work(advance), lambda: bar.update(min(done, total) - bar.n))
        bar.update(total - bar.n)
    return result
