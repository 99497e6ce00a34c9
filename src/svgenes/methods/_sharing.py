"""Preparing a section once for both runs of a published method."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any, TypeVar, cast

from svgenes._model.section import Section

Prepare = TypeVar("Prepare", bound=Callable[..., Any])


def shared_by_both_runs(prepare: Prepare) -> Prepare:
    """Mark a ``prepare`` whose state, but for its field ``section``, depends on neither the values nor the depth."""

    @wraps(prepare)
    def shared(method: Any, section: Section, survey: None) -> Any:
        bare = section.once(prepare.__qualname__, lambda: replace(prepare(method, section, survey), section=None))
        return replace(bare, section=section)

    return cast(Prepare, shared)
