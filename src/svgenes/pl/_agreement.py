"""How far runs agree."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

from svgenes._checks import require_number
from svgenes._read.container import table_of
from svgenes._read.selection import Data
from svgenes._results.store import ranking_keys, read_run
from svgenes.pl._panels import AxesArgument, Drawn, finish, labelled_grid, make_panels
from svgenes.pl._runs import located, without_controls


def agreement(
    data: Data,
    keys: Sequence[str] | None = None,
    *,
    n_top_genes: int | None = None,
    table_key: str | None = None,
    ax: AxesArgument = None,
    show: bool | None = None,
) -> Drawn:
    """Show the rank correlation of runs, and the overlap of their genes.

    Arguments not listed are those of :func:`genes`.

    Parameters
    ----------
    data
        An AnnData or a SpatialData.
    keys
        The runs; by default all that answer the latest question that has several. Genes that were dropped from the
        table since still count.
    n_top_genes
        Compare this many of each run's best genes, in place of its significant ones.

    Returns
    -------
    Two axes, unless the figure is shown: Spearman's correlation, and the Jaccard index.

    Examples
    --------
    >>> import svgenes as svg
    >>> adata = svg.datasets.simulate()
    >>> for method in ("multiscale", "moran", "sparkx"):
    ...     svg.tl.detect(adata, method)
    >>> len(svg.pl.agreement(adata, show=False))
    2
    """
    table = table_of(data, table_key)
    if n_top_genes is not None:
        require_number("n_top_genes", n_top_genes, whole=True)
    keys = _comparable_keys(table) if keys is None else keys
    if isinstance(keys, str) or len(keys) < 2:
        raise ValueError("Agreement needs at least two runs of one category; run svg.tl.detect with another method.")
    joined = pd.concat([_scores_and_calls(table, key, n_top_genes) for key in keys], axis=1)
    ranks, calls = joined["score"].to_numpy(float), joined["called"].fillna(0).to_numpy(float)
    if (np.isfinite(ranks).sum(axis=1) < 2).all():
        raise ValueError(f"The runs {list(keys)} share no tested gene. If genes were renamed between them, run again.")

    shared = calls.T @ calls
    either = np.diag(shared) + np.diag(shared)[:, None] - shared
    grids = {
        "Rank correlation": pd.DataFrame(ranks).corr("spearman").to_numpy(),
        f"Overlap of the {f'top {n_top_genes}' if n_top_genes else 'significant'} genes": shared
        / np.where(either > 0, either, np.nan),
    }
    side = 1.6 + len(keys) * (0.42 if len(keys) <= 12 else 0.18)
    axes = make_panels(2, ax, ncols=2, size=(side, side))
    for panel, (title, grid) in zip(axes, grids.items()):
        text = np.where(np.isnan(grid), "", np.char.mod("%.2f", grid)) if len(keys) <= 12 else None
        labelled_grid(panel, grid, text, keys, keys)
        panel.set_title(title, fontsize="medium")
    return finish(axes, ax, show)


def _comparable_keys(table: AnnData) -> list[str]:
    infos = {key: read_run(table, key).info for key in ranking_keys(table)}
    categories = {key: (info.question.key, info.of_genes) for key, info in infos.items()}
    alike = ([key for key in categories if categories[key] == category] for category in reversed(categories.values()))
    return next((keys for keys in alike if len(keys) > 1), [])


def _scores_and_calls(table: AnnData, key: str, n_top_genes: int | None) -> pd.DataFrame:
    """Indexed by each gene's present name, and by which of the genes of that name it is."""
    if "genes" not in (tables := read_run(table, key).tables):
        raise ValueError(f"The run {key!r} has no table of genes.")
    genes = tables["genes"].assign(order=np.arange(len(tables["genes"])), rank=tables["genes"]["rank"].fillna(np.inf))
    genes = located(table, genes, None).reset_index(drop=True)
    genes["repeat"] = genes.sort_values("order").groupby("label").cumcount()
    genes = without_controls(genes).dropna(subset="score").set_index(["label", "repeat"])
    called = genes["significant"] if n_top_genes is None else np.arange(len(genes)) < n_top_genes
    return genes[["score"]].assign(called=np.asarray(called, float))
