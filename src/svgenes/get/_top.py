"""A short list of a run's genes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

import numpy as np
import pandas as pd

from svgenes._call.reading import features_of, read_inputs
from svgenes._checks import require_choice, require_number
from svgenes._read.annotations import Labels
from svgenes._read.container import table_of
from svgenes._read.layout import Spots
from svgenes._read.one_cell_type import read_spots
from svgenes._read.selection import Data
from svgenes._read.study import Inputs
from svgenes._results.positions import ALL_GONE, positions_now
from svgenes._results.profiles import profiles_of
from svgenes._results.run import Run
from svgenes._results.store import read_run
from svgenes._runtime.messages import report
from svgenes._stats.blocks import with_values
from svgenes._tools.chosen import ChosenGenes
from svgenes._tools.distinct import CURVE_POWER, MAP_POWER, curve_variance, distinct_first
from svgenes._tools.patches import SharedPatterns
from svgenes._types import Block, IntArray
from svgenes.get._results import results

_MOST_CANDIDATES = 1500
#: A group's only call may be a false one, which should not displace another group's firm ones.
_FIRM_PADJ = 0.01
_already_read: ContextVar[list[Inputs]] = ContextVar("already_read")


def top(
    data: Data, n: int = 12, key: str | None = None, *, group: str | None = None, table_key: str | None = None
) -> pd.DataFrame:
    """Return a short list of strong genes that covers the tissue's distinct patterns.

    The first rows of :func:`results` often show one pattern many times. This list starts with the run's best gene,
    and then adds the strongest gene whose map is unlike those already listed. See :doc:`/top_genes`.

    Parameters
    ----------
    data
        An AnnData or a SpatialData on which a tool has ranked genes or other features.
    n
        The most genes to list. Only significant genes are listed, so there may be fewer, or none. Control probes,
        genes that follow the imaging tiles and genes that are no longer in the table are never listed.
    key
        The run: the method's key, or the ``key_added``. By default the latest.
    group
        List the genes of this cell type or domain. Without it, the groups of such a run take turns.
    table_key
        The table of a SpatialData that has several.

    Returns
    -------
    The rows of :func:`results` for these genes, indexed by gene, best first.

    Examples
    --------
    >>> import svgenes as svg
    >>> adata = svg.datasets.simulate()
    >>> svg.tl.detect(adata)
    >>> len(svg.get.top(adata, 4))
    4
    """
    require_number("n", n, whole=True)
    run = read_run(table_of(data, table_key), key)
    chosen = shortlist(data, run, n, groups=None if group is None else [group], table_key=table_key)
    rows = results(data, key, by="gene" if group is None else "group", table_key=table_key)
    if group is not None:
        rows = rows[rows["group"] == str(group)]
        rows = rows.drop(columns="gene").set_axis(pd.Index(rows["gene"].astype(str), name="gene"))
    # Ranks are unique, which names need not be.
    return rows[rows["rank"].isin(chosen["rank"])]


def shortlist(
    data: Data,
    run: Run,
    n_genes: int,
    *,
    groups: Sequence[str] | None = None,
    table_key: str | None = None,
    fill: bool = False,
) -> pd.DataFrame:
    """The chosen genes in order: ``position`` in the table, ``row`` in the run, ``group`` (or None) and ``rank``.

    With ``fill``, the best of the other tested genes follow when the significant ones run out.
    """
    if "genes" not in run.tables:
        raise ValueError(f"This run of svg.tl.{run.info.function} has no table of genes.")
    names = (genes := run.tables["genes"]).index
    if genes["rank"].isna().all():
        reasons = ", ".join(f"{reason}: {n:,}" for reason, n in genes["status"].value_counts().items() if n)
        raise ValueError(f"This run tested no gene, so there is none to list ({reasons}).")
    positions = positions_now(table_of(data, table_key), names) if run.info.of_genes else np.arange(len(names))
    if not (positions[genes["rank"].notna()] >= 0).any():
        raise ValueError(ALL_GONE)
    listable = {group: _listable(rows, group) for group, rows in _by_group(run, positions, groups)}
    significant = {group: rows[rows["significant"]] for group, rows in listable.items()}
    shares = _take_turns(list(significant.values()), n_genes)["group"].value_counts(dropna=False)

    # All markers of a domain have the one pattern, so there the ranking is the best list.
    has_a_choice = len(shares) and shares.max() > 1 and run.info.question.key != "domain"
    if has_a_choice and "profiles" in run.tables:
        significant = {None: _distinct_profiles(run, significant[None], n_genes)}
    elif has_a_choice:
        try:
            inputs = _read_as_run(data, run, table_key)
        except (KeyError, ValueError) as error:
            report(f"svgenes: listing genes by rank alone, as the run's data cannot be read again. {error}")
        else:
            significant = {group: _distinct(inputs, group, rows, n_genes) for group, rows in significant.items()}
    chosen = _take_turns(list(significant.values()), n_genes)
    if fill:
        others = _take_turns([rows[~rows["position"].isin(chosen["position"])] for rows in listable.values()], n_genes)
        chosen = pd.concat([chosen, others], ignore_index=True)[:n_genes]
    return chosen[["position", "row", "group", "rank"]]


def _by_group(run: Run, positions: IntArray, groups: Sequence[str] | None) -> list[tuple[str | None, pd.DataFrame]]:
    """The rows that each group may list, with their positions."""
    genes = run.tables["genes"].assign(position=positions, row=np.arange(len(positions)))
    if groups is None:
        if "groups" not in run.tables or "group" not in genes:
            return [(None, genes)]
        # A gene stands for the group in which it is strongest. The group with the best gene goes first.
        best_first = genes.dropna(subset="group").sort_values("rank")
        by_group = best_first.groupby("group", observed=True, sort=False)
        return [(str(name), rows) for name, rows in by_group] or [(None, genes)]
    if "groups" not in run.tables:
        raise ValueError("This run has no groups; they come from cell_type_key, domain_key or within.")
    tables = {str(name): rows for name, rows in run.tables["groups"].groupby("group", observed=True)}
    for group in groups:
        require_choice("group", str(group), tables)
    of_the_gene = {name: genes[name].to_numpy() for name in ("position", "row", "follows_tiles") if name in genes}
    return [(str(group), tables[str(group)].assign(**of_the_gene)) for group in groups]


def _listable(rows: pd.DataFrame, group: str | None) -> pd.DataFrame:
    barred = rows[rows.columns.intersection(["control", "follows_tiles"])].eq(True).any(axis=1).to_numpy()
    rows = rows[~barred & (rows["position"] >= 0) & rows["rank"].notna()]
    rows = rows[["position", "row", "rank", "significant"]].assign(group=group, is_weak=rows["padj"] > _FIRM_PADJ)
    return rows.sort_values("rank", ignore_index=True)


def _take_turns(lists: Sequence[pd.DataFrame], n_genes: int) -> pd.DataFrame:
    """Each list's first gene, then each one's second, and so on, without naming a gene twice; weak calls come last."""
    together = pd.concat([rows.reset_index(drop=True) for rows in lists]).sort_index(kind="stable")
    if len(lists) > 1:
        together = together.sort_values("is_weak", kind="stable")
    return together.drop_duplicates("position", ignore_index=True)[:n_genes]


@contextmanager
def reading_once() -> Iterator[None]:
    """Let the short lists of one run share their pass over the matrix. The object must not change meanwhile."""
    token = _already_read.set([])
    try:
        yield
    finally:
        _already_read.reset(token)


def _read_as_run(data: Data, run: Run, table_key: str | None) -> Inputs:
    """The run's values, in a piece for each section and group."""
    selection = replace(run.info.selection, table_key=table_key, mask_var=None, covariates=None, domain_key=None)
    if not (read := _already_read.get([])):
        read.append(read_inputs(_by_main_type(read_spots(data, replace(selection, features=features_of(run))))))
    return read[0]


def _by_main_type(spots: Spots) -> Spots:
    if spots.proportions is None:
        return spots
    return replace(spots, cell_types=None, mixtures=None, within=Labels(spots.proportions.argmax(axis=1), spots.groups))


def _distinct_profiles(run: Run, rows: pd.DataFrame, n_genes: int) -> pd.DataFrame:
    """Along an axis, a gene's pattern is its curve and not its map."""
    profiles = profiles_of(run, rows["row"].to_numpy()[:_MOST_CANDIDATES])
    taken = distinct_first(*curve_variance(profiles.fitted, profiles.errors), n_genes, CURVE_POWER)
    return pd.concat([rows.iloc[taken], rows.iloc[_MOST_CANDIDATES:]])


def _distinct(inputs: Inputs, group: str | None, rows: pd.DataFrame, n_genes: int) -> pd.DataFrame:
    """The rows to list, in the order of choice."""
    pieces = [piece for piece in inputs.pieces if piece.group in {group, None} and piece.section.n_spots > 1]
    if len(rows) < 3 or not pieces:
        return rows
    candidates = rows["position"].to_numpy()[:_MOST_CANDIDATES]
    ascending = np.sort(candidates)

    chosen = (ChosenGenes(piece.section, piece.open, ascending).changed(_measured) for piece in pieces)
    patterns = SharedPatterns.of(chosen)
    order = np.searchsorted(ascending, candidates)
    # Values that are not counts have units of their own, so their variances cannot be compared.
    power = MAP_POWER if pieces[0].section.is_counts else 0
    taken = distinct_first(patterns.products[np.ix_(order, order)], patterns.error[order], n_genes, power)
    return pd.concat([rows.iloc[taken], rows.iloc[_MOST_CANDIDATES:]])


def _measured(block: Block, genes: IntArray) -> Block:
    """A gene that was not measured in a section has no pattern there."""
    return with_values(block, np.nan_to_num(block.data, posinf=0, neginf=0))
