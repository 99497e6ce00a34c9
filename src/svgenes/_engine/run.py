"""Running a method's steps over the pieces of a study."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np

from svgenes._engine.executor import map_blocks, sum_by_spot
from svgenes._engine.permutation import Permutations, effective_spots
from svgenes._model.source import GeneSource, SectionData
from svgenes._runtime.threads import stop_if_interrupted
from svgenes._types import Array, Block, BoolArray, Columns, FloatArray, IntArray
from svgenes.methods import Method, Section, UntestableSectionError
from svgenes.methods._base import OK

Result = TypeVar("Result")

MASKED = "masked"


@dataclass(frozen=True, eq=False)
class GeneRoles:
    """What each gene of the matrix is to a run."""

    #: ``mask_var``.
    wanted: BoolArray
    finite: BoolArray
    control: BoolArray


@dataclass(frozen=True, eq=False)
class Outcome:
    """A method's results on one piece, with a row for every gene of the matrix."""

    piece: SectionData
    columns: Columns
    description: dict[str, Any] = field(default_factory=dict)
    #: Why the whole piece was skipped, if it was.
    skipped: str | None = None


def run_method(
    method: Method,
    pieces: Sequence[SectionData],
    roles: GeneRoles,
    n_perms: int | None,
    advance: Callable[[float], None],
) -> list[Outcome]:
    """Run the method on each piece alone. ``advance`` is told each step's share of all the work."""
    n_spots = sum(piece.section.n_spots for piece in pieces)
    outcomes = []
    for piece in pieces:
        weight = piece.section.n_spots / n_spots
        try:
            _check_layout(method, piece.section)
            with piece.open() as source, np.errstate(all="ignore"):
                on_step = partial(_scaled, advance, weight)
                outcomes.append(_run_piece(method, piece, source, roles, n_perms, on_step))
        except UntestableSectionError as error:
            status = np.where(roles.wanted, str(error), MASKED).astype(object)
            columns = {"status": status, "score": np.full(len(status), np.nan)}
            outcomes.append(Outcome(piece, columns, skipped=str(error)))
    if all(outcome.skipped for outcome in outcomes):
        where = f" any of the {len(pieces)} parts" if len(pieces) > 1 else " these data"
        raise UntestableSectionError(f"{method.info.key} cannot test{where}: {outcomes[0].skipped}.")
    return outcomes


def _scaled(advance: Callable[[float], None], weight: float, share: float) -> None:
    advance(weight * share)


def _check_layout(method: Method, section: Section) -> None:
    if section.n_spots < method.info.min_spots:
        raise UntestableSectionError(f"fewer than {method.info.min_spots} spots")
    if not section.coords.any():
        raise UntestableSectionError("all spots are at one position")
    if section.graph is not None and section.graph.nnz == 0:
        raise UntestableSectionError("the graph has no edges between its spots")
    if section.covariates is not None and section.n_spots <= 2 * (section.covariates.shape[1] + 1):
        raise UntestableSectionError("too many covariate columns for the number of spots")


def _run_piece(
    method: Method,
    piece: SectionData,
    source: GeneSource,
    roles: GeneRoles,
    n_perms: int | None,
    advance: Callable[[float], None],
) -> Outcome:
    section = piece.section
    detected = source.n_nonzero > 0
    background = np.flatnonzero(detected & roles.finite & ~roles.control)
    size = method.block_size(section)
    survey = method.survey(section, _Genes(source, background, size, section.n_spots, section.n_jobs))
    stop_if_interrupted()
    state = method.prepare(section, survey)

    candidates = np.flatnonzero(roles.wanted & roles.finite & detected)
    blocks = gene_blocks(candidates, size)
    permutations = Permutations(section.n_spots, n_perms, section.seed) if n_perms else None
    status = np.select([~roles.wanted, ~roles.finite, ~detected], [MASKED, "NaN or infinite values", "all zero"], OK)
    status = status.astype(object)
    scored: list[Columns] = []
    results = map_blocks(partial(_score_block, method, state, permutations), source, blocks, section.n_jobs)
    for genes, (block_status, columns) in zip(blocks, results):
        status[genes] = block_status
        if (block_status == OK).any():
            scored.append(columns)
        advance(len(genes) / len(candidates))

    tested = np.flatnonzero(status == OK)
    columns = {"score": np.empty(0)}
    if scored:
        columns = method.finish(state, {name: np.concatenate([part[name] for part in scored]) for name in scored[0]})
        status[tested] = _status_of(columns)
    public = {name: values for name, values in columns.items() if not name.startswith("_") and name != "status"}
    succeeded = status[tested] == OK
    everything = {name: _spread(values[succeeded], tested[succeeded], len(status)) for name, values in public.items()}
    return Outcome(piece, everything | {"status": status}, method.describe(state))


def gene_blocks(genes: IntArray, size: int) -> list[IntArray]:
    """Consecutive runs of at most ``size`` genes."""
    return [genes[start : start + size] for start in range(0, len(genes), size)]


def _score_block(method: Method, state: Any, permutations: Permutations | None, block: Block) -> tuple[Array, Columns]:
    """Return every gene's status, and the columns of those that are ok."""
    status = np.where(_is_constant(block), "constant", OK).astype(object)
    varying = status == OK
    if not varying.any():
        return status, {}
    if not varying.all():
        block = block[:, varying]
    with np.errstate(all="ignore"):
        columns = method.score(state, block)
        status[varying] = _status_of(columns)
        succeeded = status[varying] == OK
        if not succeeded.all():
            columns = {name: values[succeeded] for name, values in columns.items()}
        if permutations and succeeded.any():
            block = block if succeeded.all() else block[:, succeeded]
            columns |= permutations.test(method.shuffled(state, block), block.shape[1], effective_spots(block))
    return status, {name: values for name, values in columns.items() if name != "status"}


def _is_constant(block: Block) -> BoolArray:
    constant = np.diff(block.indptr) == block.shape[0]
    for gene in np.flatnonzero(constant):
        constant[gene] = np.ptp(block.data[block.indptr[gene] : block.indptr[gene + 1]]) == 0
    return constant


def _status_of(columns: Columns) -> Array:
    """The method's own verdict on each gene; a result that is not a number is never passed off as ok."""
    failed = ~np.isfinite(columns["score"])
    if "log_pval" in columns:
        failed |= ~np.isfinite(columns["log_pval"])
    status = np.asarray(columns.get("status", np.full(len(failed), OK)), dtype=object)
    return np.where(failed & (status == OK), "fit failed", status)


def _spread(values: Array, genes: IntArray, n_genes: int) -> Array:
    """Place the tested genes' values among blanks."""
    blanks: dict[str, tuple[Any, type]] = {"b": (False, bool), "U": ("", object), "O": ("", object)}
    blank, dtype = blanks.get(values.dtype.kind, (np.nan, float))
    spread: Array = np.full((n_genes, *values.shape[1:]), blank, dtype)
    spread[genes] = values
    return spread


@dataclass(frozen=True, eq=False)
class _Genes:
    """The whole matrix, as ``survey`` sees it."""

    source: GeneSource
    positions: IntArray
    block_size: int
    n_spots: int
    n_jobs: int

    @property
    def n_nonzero(self) -> IntArray:
        return self.source.n_nonzero[self.positions]

    def map(self, function: Callable[[Block], Result], where: BoolArray | None = None) -> Iterator[Result]:
        blocks = gene_blocks(self.positions if where is None else self.positions[where], self.block_size)
        return map_blocks(partial(_without_float_warnings, function), self.source, blocks, self.n_jobs)

    def totals(self, where: BoolArray) -> FloatArray:
        return sum_by_spot(self.source, gene_blocks(self.positions[where], self.block_size), self.n_spots, self.n_jobs)


def _without_float_warnings(function: Callable[[Block], Result], block: Block) -> Result:
    with np.errstate(all="ignore"):
        return function(block)
