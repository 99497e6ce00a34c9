"""Working on several sections at once, as a small one alone cannot keep the threads or a cluster busy."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, TypeAlias, TypeVar

import numpy as np

from svgenes._engine.executor import in_tasks
from svgenes._model.source import GeneSource, Opener, SectionData, SharedSource
from svgenes._runtime.cluster import active_client, cluster_map, threads_of
from svgenes._runtime.threads import at_most_threads, thread_map
from svgenes._types import Block, IntArray

Result = TypeVar("Result")
#: Is told each step's share of the work.
Advance: TypeAlias = Callable[[float], None]

#: The spots that a machine works on at once, where memory is in proportion to them, and where it may be to their pairs.
LINEAR_SPOTS = 2**18
QUADRATIC_SPOTS = 2**14
# Part of each section's work holds the GIL, so more would only wait for each other.
_MOST_AT_ONCE = 8
_VALUES_WORTH_A_TASK = 2**20


def unwatched(share: float) -> None:
    """The ``advance`` of work that has no bar."""


def map_sections(
    function: Callable[[SectionData, Advance], Result],
    pieces: Sequence[SectionData],
    *,
    most_spots: int = LINEAR_SPOTS,
    advance: Advance = unwatched,
) -> list[Result]:
    """Return ``function`` of each piece. Large pieces take all threads in turn, and the others share them out."""
    sizes = np.array([piece.section.n_spots for piece in pieces])
    shares, client, n_jobs = sizes / max(sizes.sum(), 1), active_client(), pieces[0].section.n_jobs
    order = np.argsort(-sizes, kind="stable")
    # A third or more of the work that is left would still be running when the rest was done.
    is_small = (3 * sizes[order] < np.cumsum(sizes[order][::-1])[::-1]) & (2 * sizes[order] <= most_spots)
    small = order[np.logical_or.accumulate(is_small)].tolist()
    if len(small) < (2 if client is None else max(len(threads_of(client)), 1) * 2):
        small = []

    def run(number: int, piece: SectionData) -> Result:
        return function(piece, lambda done: advance(shares[number] * done))

    def run_beside_others(n_threads: int, number: int) -> Result:
        with at_most_threads(n_threads):
            return run(number, with_threads(pieces[number], n_threads))

    results = {number: run(number, pieces[number]) for number in sorted({*range(len(pieces))} - {*small})}
    if small and client is None:
        n_at_once = min(n_jobs, len(small), _MOST_AT_ONCE, most_spots // int(sizes[small[0]]))
        results |= zip(small, thread_map(partial(run_beside_others, n_jobs // n_at_once), small, n_at_once))
    elif small:
        for number, result in zip(small, _on_cluster(client, function, [pieces[number] for number in small])):
            results[number] = result
            advance(shares[number])
    return [results[number] for number in range(len(pieces))]


def with_threads(piece: SectionData, n_jobs: int) -> SectionData:
    """The piece, to be worked on by this many threads."""
    published = piece.published and with_threads(piece.published, n_jobs)
    return replace(piece, section=piece.section.with_depth(n_jobs=n_jobs), published=published)


@dataclass(frozen=True, eq=False)
class _Carried:
    """The genes of a section that only the caller's memory held."""

    block: Block
    n_nonzero: IntArray

    def read(self, genes: IntArray) -> Block:
        return self.block[:, genes]


@dataclass(eq=False)
class _StandIn:
    """Opens a piece on a worker. A result that refers to it comes back without the genes, and is given the caller's."""

    open: Opener | None

    def __call__(self) -> AbstractContextManager[GeneSource]:
        assert self.open is not None
        return self.open()


@dataclass(frozen=True, eq=False)
class _Returned:
    """Dask would pickle the parts of a tuple one by one, and the result would have a copy of the stand-in."""

    result: Any
    stand_in: _StandIn


def _on_cluster(
    client: Any, function: Callable[[SectionData, Advance], Result], pieces: Sequence[SectionData]
) -> Iterator[Result]:
    is_tiny = pieces[0].section.n_detected.sum() < _VALUES_WORTH_A_TASK
    batches = in_tasks(client, pieces) if is_tiny else ([piece] for piece in pieces)
    tasks = ([_portable(with_threads(piece, 1)) for piece in batch] for batch in batches)
    for piece, returned in zip(pieces, chain.from_iterable(cluster_map(client, partial(_on_worker, function), tasks))):
        returned.stand_in.open = piece.open
        yield returned.result


def _portable(piece: SectionData) -> SectionData:
    with piece.open() as source:
        if not isinstance(source, SharedSource):
            source = _Carried(source.read(np.arange(len(source.n_nonzero))), source.n_nonzero)
    opener: Any = partial(nullcontext, source)
    return replace(piece, open=opener, published=piece.published and _portable(piece.published))


def _on_worker(function: Callable[[SectionData, Advance], Any], pieces: Sequence[SectionData]) -> list[_Returned]:
    returned = []
    for piece in pieces:
        stand_in = _StandIn(piece.open)
        returned.append(_Returned(function(replace(piece, open=stand_in), unwatched), stand_in))
        stand_in.open = None
    return returned
