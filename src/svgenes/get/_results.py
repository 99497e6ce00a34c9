"""Stored results as tables."""

import numpy as np
import pandas as pd

from svgenes._checks import require_choice, require_number
from svgenes._engine.combine import in_at_least
from svgenes._engine.significance import rank_and_flag
from svgenes._read.container import table_of
from svgenes._read.selection import Data
from svgenes._results.run import Run
from svgenes._results.store import latest_key, read_run, read_runs
from svgenes._types import Array

#: The tables that the methods' runs can have, and where they come from.
_NEEDS = {
    "gene": "a tool that tests genes",
    "group": "svg.tl.detect with cell_type_key, domain_key or within",
    "library": "svg.tl.detect with library_key",
    "library_group": "svg.tl.detect with library_key, and cell_type_key, domain_key or within",
    "condition": "svg.tl.compare",
}
#: The tables that join sections, and those of the sections behind them.
_BY_SECTION = {"gene": "libraries", "group": "library_groups"}


def results(
    data: Data,
    key: str | None = None,
    *,
    by: str = "gene",
    min_sections: int | None = None,
    table_key: str | None = None,
) -> pd.DataFrame:
    """Return a run's results, best genes first.

    Parameters
    ----------
    data
        An AnnData or a SpatialData on which a tool has run.
    key
        The run: the method's key, or the ``key_added``. By default the latest.
    by
        ``"gene"`` gives one row per gene, indexed by gene. The others give long tables with a ``gene`` column and a
        row for each cell type or domain (``group``), each section (``library``), each pair of them, or each
        ``condition`` of :func:`svgenes.tl.compare`. A tool with further tables names them in its own description.
    min_sections
        Test and rank genes by the evidence that they are spatial in at least this many sections, and not in any one.
        See :doc:`/sections`.
    table_key
        The table of a SpatialData that has several.

    Returns
    -------
    A copy of the table. Its columns are described in :doc:`/results`.

    Examples
    --------
    >>> import svgenes as svg
    >>> adata = svg.datasets.simulate()
    >>> svg.tl.detect(adata)
    >>> list(svg.get.results(adata).columns[:4])
    ['score', 'rank', 'pval', 'padj']
    """
    stored, name = table_of(data, table_key), _table_name(by)
    if by not in _NEEDS:
        others = {each.removesuffix("s") for run in read_runs(stored).values() for each in run.tables} - {"librarie"}
        require_choice("by", by, dict.fromkeys([*_NEEDS, *sorted(others)]))
        name = name if latest_key(stored, having=name) else by
        key = latest_key(stored, having=name) if key is None else key
    run = read_run(stored, key)
    if name not in run.tables:
        raise ValueError(f"{_subject(run)} has no results by {by}; they come from {_NEEDS.get(by, 'another run')}.")
    table = run.tables[name]
    joins_sections = _BY_SECTION.get(by) in run.tables and run.info.joins_sections
    if min_sections is not None:
        if not joins_sections:
            raise ValueError(
                "min_sections applies to svg.tl.detect on several sections, with by='gene' or by='group'. "
                f"{_subject(run)} has no such table."
            )
        n_sections = run.tables[_BY_SECTION[by]]["library"].nunique()
        require_number("min_sections", min_sections, at_most=n_sections, whole=True)
    if joins_sections:
        sections = run.tables[_BY_SECTION[by]]
        if by == "gene":
            table = _across_sections(table, sections, run, min_sections)
        else:
            table = pd.concat(
                _across_sections(rows, sections[sections["group"] == group], run, min_sections)
                for group, rows in table.groupby("group", observed=True)
            )
            table["status"] = table["status"].astype("category")
    if "rank" not in table:
        return table.copy()
    order = [name for name in ("library", "group", "condition") if by != "gene" and name in table]
    return table.sort_values([*order, "rank"], kind="stable", ignore_index=by != "gene")


def _table_name(by: str) -> str:
    return "libraries" if by == "library" else f"{by}s"


def _subject(run: Run) -> str:
    return f"This run of svg.tl.{run.info.function}"


def _across_sections(genes: pd.DataFrame, sections: pd.DataFrame, run: Run, min_sections: int | None) -> pd.DataFrame:
    """One family of tests, with what its sections' rows add; those list the same genes in order, section by section."""

    def by_section(name: str) -> Array:
        return sections[name].to_numpy().reshape(-1, len(genes)).T

    n_significant = by_section("significant").sum(axis=1)
    genes = genes.assign(n_significant=n_significant)
    if min_sections is None:
        return genes

    # A cell type may occur in fewer sections than are asked for.
    padding = ((0, 0), (0, max(min_sections - len(sections) // len(genes), 0)))
    score, log10_p = (np.pad(by_section(name), padding, constant_values=np.nan) for name in ("score", "log10_pval"))
    has_pvalues = bool(run.tables["genes"]["pval"].notna().any())
    columns = in_at_least(min_sections, score, log10_p * np.log(10) if has_pvalues else None)
    status = genes["status"].to_numpy(object, copy=True)
    status[(status == "ok") & np.isnan(columns["score"])] = f"tested in fewer than {min_sections} sections"
    columns |= {"status": status, "effect": genes["effect"].to_numpy(), "selected": n_significant >= min_sections}
    if "passes" in sections:
        columns["passes"] = by_section("passes").sum(axis=1) >= min_sections
    control = genes["control"].to_numpy() if "control" in genes else np.zeros(len(genes), bool)
    return genes.assign(**rank_and_flag(columns, control, run.info.rule) | {"status": pd.Categorical(status)})
