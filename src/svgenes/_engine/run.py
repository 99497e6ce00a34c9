"""Running a method's steps over the pieces of a study."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from svgenes._engine.all_genes import AllGenes, gene_blocks
from svgenes._engine.executor import map_blocks
from svgenes._engine.geometry import is_built_in, shared_geometry
from svgenes._engine.own_genes import only_own_genes
from svgenes._engine.permutation import Permutations, effective_spots
from svgenes._engine.sections import LINEAR_SPOTS, QUADRATIC_SPOTS, Advance, map_sections
from svgenes._model.source import GeneSource, SectionData
from svgenes._runtime.threads import stop_if_interrupted
from svgenes._stats.blocks import gene_sums
from svgenes._types import Array, Block, BoolArray, Columns, IntArray
from svgenes.methods import Method, Section, UntestableSectionError
from svgenes.methods._base import OK

MASKED = "masked"
#: The columns that make a call. Where a published preprocessing would mislead, they come from the run with our depth.
_DECIDING = ("log_pval", "passes", "selected", "status")


@dataclass(frozen=True, eq=False)
class GeneRoles:
    """What each gene of the matrix is to a run."""

    #: ``mask_var``.
    wanted: BoolArray
    finite: BoolArray
    control: BoolArray
    #: The genes proper: neither control probes nor of another modality.
    counted: BoolArray


@dataclass(frozen=True, eq=False)
class Outcome:
    """A method's results on one piece, with a row for every gene of the matrix."""

    piece: SectionData
    columns: Columns
    description: dict[str, Any] = field(default_factory=dict)
    #: Why the whole piece was skipped, if it was.
    skipped: str | None = None
    #: The tables of the method's ``explain`` step.
    explained: Mapping[str, Sequence[Mapping[str, Any]]] = field(default_factory=dict)
    #: What the method raised on single genes.
    errors: list[Exception] = field(default_factory=list)

    def with_genes_of(self, other: "Outcome", genes: BoolArray) -> "Outcome":
        """With the rows of these genes from another run on the same section, such as another modality's."""
        columns, positions = dict(self.columns), np.flatnonzero(genes)
        has_same_groups = self.piece.section.groups == other.piece.section.groups
        for name, values in other.columns.items():
            if name in columns and columns[name].shape == values.shape:
                columns[name] = columns[name].copy()
                columns[name][positions] = values[positions]
            elif name not in columns and has_same_groups:
                columns[name] = _spread(values[positions], positions, len(genes))
        return replace(self, columns=columns)


def run_method(
    method: Method,
    pieces: Sequence[SectionData],
    roles: GeneRoles,
    n_perms: int | None,
    advance: Advance,
) -> list[Outcome]:
    """Run the method on each piece alone. ``advance`` is told each step's share of all the work."""
    most_spots = LINEAR_SPOTS if method.info.family == "multiscale" else QUADRATIC_SPOTS
    most_spots = most_spots if is_built_in(method) else 0
    outcomes = map_sections(
        partial(_run_or_skip, method, roles, n_perms), pieces, most_spots=most_spots, advance=advance
    )
    outcomes = [replace(outcome, piece=piece) for piece, outcome in zip(pieces, outcomes)]
    if all(outcome.skipped for outcome in outcomes):
        where = f" any of the {len(pieces)} parts" if len(pieces) > 1 else " these data"
        raise UntestableSectionError(f"{method.info.key} cannot test{where}: {outcomes[0].skipped}.")
    if errors := [error for outcome in outcomes for error in outcome.errors]:
        if not any((outcome.columns["status"] == OK).any() for outcome in outcomes):
            raise errors[0]
        message = f"{method.info.key} failed on {len(errors)} of its tests, first with {errors[0]!r}; see `status`."
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return outcomes


def _run_or_skip(
    method: Method, roles: GeneRoles, n_perms: int | None, piece: SectionData, advance: Advance
) -> Outcome:
    try:
        _check_layout(method, piece.section)
        outcome = _run_both(method, piece, roles, n_perms, advance)
    except UntestableSectionError as error:
        status = np.where(roles.wanted, str(error), MASKED).astype(object)
        outcome = Outcome(piece, {"status": status, "score": np.full(len(status), np.nan)}, skipped=str(error))
    # A worker would send the published piece back with its genes.
    return replace(outcome, piece=replace(piece, published=None))


def _run_both(method: Method, piece: SectionData, roles: GeneRoles, n_perms: int | None, advance: Advance) -> Outcome:
    """With a misleading preprocessing of its own, a method gives its published statistic and, run again, its calls."""
    with shared_geometry(method, piece.section) as memo:
        if (first := piece.published) is None:
            return _run_piece(method, _with(piece, memo=memo), roles, n_perms, advance, dict)
        half = partial(_scaled, advance, 0.5)
        is_alike = np.array_equal(piece.section.rows, first.section.rows)
        first = _with(first, memo=memo if is_alike else None, purpose="statistic")
        to_show = partial(_with_published, _run_piece(method, first, roles, None, half, None).columns)
        return _run_piece(method, _with(piece, memo=memo, purpose="calls"), roles, n_perms, half, to_show)


def _with(piece: SectionData, **fields: Any) -> SectionData:
    return replace(piece, section=piece.section.with_depth(**fields))


def _with_published(published: Columns, adjusted: Columns) -> Columns:
    # The second run may skip columns that only describe; but if it tested nothing, the first must not make the calls.
    is_tested = (adjusted["status"] == OK).any()
    kept = {name for name in published if name in adjusted or (is_tested and not name.endswith(_DECIDING))}
    columns = adjusted | {name: values for name, values in published.items() if name in kept}
    is_described = published["status"] == OK  # Genes that the first run could not test are described by the second.
    for name in (kept & adjusted.keys()) - {"status", "pval_published", "group_pval_published"}:
        if published[name].shape == adjusted[name].shape:
            columns[name] = np.where(is_described, published[name].T, adjusted[name].T).T
    was_emptied = np.isin(adjusted["status"], ["all zero", "constant"]) & (published["status"] == OK)
    adjusted = adjusted | {"status": np.where(was_emptied, "too few counts", adjusted["status"])}
    if "group_effect" in adjusted:  # A fold change must point the way that its call does.
        columns |= {name: adjusted[name] for name in ("effect", "group_effect") if name in adjusted}
    for prefix in ("", "group_"):
        columns |= {prefix + name: adjusted[prefix + name] for name in _DECIDING if prefix + name in adjusted}
        if (score := adjusted.get(prefix + "score")) is not None:
            theirs = columns[prefix + "score"]
            columns[prefix + "score"] = np.where(np.isnan(theirs) | np.isnan(score), score, theirs)
            columns[prefix + "adjusted_score"] = score
        if prefix + "log_pval" in published:
            columns.setdefault(prefix + "pval_published", np.exp(published[prefix + "log_pval"]))
    return columns


def _scaled(advance: Advance, weight: float, share: float) -> None:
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
    roles: GeneRoles,
    n_perms: int | None,
    advance: Advance,
    to_show: Callable[[Columns], Columns] | None,
) -> Outcome:
    """``to_show`` makes the columns that users will see; without it the run is only a step towards another."""
    roles = roles if piece.finite is None else replace(roles, finite=piece.finite)
    with piece.open() as source, np.errstate(all="ignore"):
        state, columns, errors = _run_steps(method, piece, source, roles, n_perms, advance)
        if to_show is None:
            return Outcome(piece, columns)
        columns = to_show(columns)
        explained = method.explain(state, columns, source.read) if (columns["status"] == OK).any() else {}
        return Outcome(piece, columns, dict(method.describe(state)), explained=explained, errors=errors)


def _run_steps(
    method: Method,
    piece: SectionData,
    source: GeneSource,
    roles: GeneRoles,
    n_perms: int | None,
    advance: Advance,
) -> tuple[Any, Columns, list[Exception]]:
    """Return the method's state, its columns for every gene of the matrix, and what it raised on single genes."""
    section = piece.section
    detected = source.n_nonzero > 0
    size = method.block_size(section)
    all_genes = AllGenes.of(section, source, roles.finite & roles.counted, size)
    survey = method.survey(section, all_genes)
    stop_if_interrupted()
    state = method.prepare(section, survey)

    candidates = np.flatnonzero(roles.wanted & roles.finite & detected)
    blocks = gene_blocks(candidates, size)
    permutations = Permutations(section.n_spots, n_perms, section.seed) if n_perms else None
    status = np.select([~roles.wanted, ~roles.finite, ~detected], [MASKED, "NaN or infinite values", "all zero"], OK)
    status = status.astype(object)
    scored: list[Columns] = []
    errors: list[Exception] = []
    score = partial(_score_block, method, state, permutations, piece.follow_tiles)
    for genes, (block_status, parts, raised) in zip(blocks, map_blocks(score, source, blocks, section.n_jobs)):
        status[genes] = block_status
        scored += parts
        errors += raised
        advance(len(genes) / len(candidates))

    tested = np.flatnonzero(status == OK)
    columns = {"score": np.empty(0)}
    if scored:
        joined = {name: np.concatenate([part[name] for part in scored]) for name in scored[0]}
        ours = {name: joined.pop(name) for name in ("mean", "follows_tiles") if name in joined}
        columns = method.finish(state, joined) | ours
        columns = only_own_genes(method.info, columns, section, all_genes, source, gene_blocks(tested, size))
        status[tested] = _status_of(columns)
    public = {name: values for name, values in columns.items() if not name.startswith("_") and name != "status"}
    succeeded = status[tested] == OK
    everything = {name: _spread(values[succeeded], tested[succeeded], len(status)) for name, values in public.items()}
    return state, everything | {"status": status}, errors


def _score_block(
    method: Method,
    state: Any,
    permutations: Permutations | None,
    follow_tiles: Callable[[Block], BoolArray] | None,
    block: Block,
) -> tuple[Array, list[Columns], list[Exception]]:
    """Return every gene's status, the columns of those that are ok, and what the method raised on the others."""
    try:
        status, columns = _score_genes(method, state, permutations, block)
    except (CancelledError, MemoryError, UntestableSectionError):
        raise
    except Exception as error:  # noqa: BLE001  # A user's method can raise anything, and one gene must not end the run.
        if block.shape[1] == 1:
            return np.array([f"failed with {type(error).__name__}"], object), [], [error]
        stop_if_interrupted()
        halves = np.array_split(np.arange(block.shape[1]), 2)
        left, right = (_score_block(method, state, permutations, follow_tiles, block[:, half]) for half in halves)
        return np.r_[left[0], right[0]], left[1] + right[1], left[2] + right[2]
    if not (is_ok := status == OK).any():
        return status, [], []
    columns.setdefault("mean", gene_sums(block)[is_ok] / block.shape[0])
    if follow_tiles is not None:
        columns["follows_tiles"] = follow_tiles(block)[is_ok]
    return status, [columns], []


def _score_genes(method: Method, state: Any, permutations: Permutations | None, block: Block) -> tuple[Array, Columns]:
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
    return constant | (np.diff(block.indptr) == 0)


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
