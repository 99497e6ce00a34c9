"""Sharing what ``Section.once`` made between runs, sections and calls that have the same positions.

It is found by a digest of everything that it may depend on, so a change to the user's object cannot make it stale.
"""

import hashlib
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import cache, partial
from typing import Any

from svgenes._model.section import Section
from svgenes._runtime.cleanup import after_call
from svgenes.methods import Method

_MOST_BYTES = 2**27
_SWITCH = "SVGENES_KEEP_GEOMETRY"
#: The fields of a section that geometry must not depend on. A field that is added later counts until it is listed.
_OF_VALUES = {"is_counts", "kind", "depth", "depth_source", "reference", "totals", "controls", "n_detected"}
_IGNORED = _OF_VALUES | {"rows", "n_jobs", "memo", "purpose"}

#: By method and digest, the geometry and its bytes, oldest first. Each step on it is atomic, so threads need no lock.
_kept: dict[tuple[type, bytes], tuple[dict[str, Any], int]] = {}


def is_built_in(method: Method) -> bool:
    """Nothing says what a user's own method depends on, or whether it can prepare two sections at once."""
    return type(method).__module__.startswith("svgenes.")


@contextmanager
def shared_geometry(method: Method, section: Section) -> Iterator[dict[str, Any]]:
    """A ``memo`` for a run on this section, with what an earlier run on its positions has made."""
    key = cache(partial(_key, method, section))
    is_known = any(kind is type(method) for kind, _ in _kept.copy())
    memo, size = _kept.pop(key(), ({}, 0)) if is_known else ({}, 0)
    _trim(_MOST_BYTES)  # The newest is kept whatever its size, but only until another is made.
    n_found, own = len(memo), dict(memo)
    try:
        yield own
        if own and is_built_in(method):
            _kept[key()] = dict(own), size if len(own) == n_found else sum(map(len, _as_bytes(own)))
            after_call(_trim_after_call, or_now=True)
    finally:
        own.clear()  # Geometry may hold its section, and so this; the cycle would keep it from being freed.


def _key(method: Method, section: Section) -> tuple[type, bytes]:
    given = [getattr(section, field.name) for field in fields(section) if field.name not in _IGNORED]
    digest = hashlib.sha256()
    for part in _as_bytes((method.options, given)):
        digest.update(part)
    return type(method), digest.digest()


def _as_bytes(value: object) -> list[bytes | memoryview]:
    """Without copying its arrays."""
    arrays: list[pickle.PickleBuffer] = []
    return [pickle.dumps(value, protocol=5, buffer_callback=arrays.append), *(array.raw() for array in arrays)]


def _trim_after_call() -> None:
    _trim(0 if os.environ.get(_SWITCH) == "0" else _MOST_BYTES)


def _trim(most_bytes: int) -> None:
    for key, (_, size) in reversed(_kept.copy().items()):
        if size > most_bytes:
            _kept.pop(key, None)
        else:
            most_bytes -= size
