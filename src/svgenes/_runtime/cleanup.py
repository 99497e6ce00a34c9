"""Cleaning up in the calling thread, which sees Ctrl-C at once while the work may still be in a kernel."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import Context, ContextVar

_pending: ContextVar[ExitStack | None] = ContextVar("pending_cleanup", default=None)


@contextmanager
def cleaning_up(context: Context) -> Iterator[None]:
    """On exit, run whatever code running in ``context`` has passed to :func:`after_call`."""
    with ExitStack() as stack:
        context.run(_pending.set, stack)
        yield


def after_call(action: Callable[[], object], *, or_now: bool = False) -> None:
    """Run ``action`` when the tool's call ends, however it ends. Outside a call, it is by default left to its owner."""
    if (stack := _pending.get()) is not None:
        stack.callback(action)
    elif or_now:
        action()
