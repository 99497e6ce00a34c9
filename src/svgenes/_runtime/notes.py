"""Keeping what a call told its user, so that it can be stored with the run."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_notes: ContextVar[list[str] | None] = ContextVar("notes", default=None)


@contextmanager
def taking_notes() -> Iterator[list[str]]:
    """Collect what is passed to :func:`note`, also from the call's threads."""
    notes: list[str] = []
    token = _notes.set(notes)
    try:
        yield notes
    finally:
        _notes.reset(token)


def note(text: str) -> bool:
    """Store a sentence with the run that is being made. False if this call has said it before."""
    notes = _notes.get()
    is_new = notes is None or text not in notes
    if notes is not None and is_new:
        notes.append(text)
    return is_new
