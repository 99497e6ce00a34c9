"""What a published method fitted."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.colors import Colormap

from svgenes._checks import require_choice
from svgenes._read.container import table_of
from svgenes._read.selection import Data, LibraryKey, Mask, Selection
from svgenes._results.run import Run
from svgenes._results.store import read_run, read_runs
from svgenes._types import FloatArray
from svgenes.pl._maps import Quantity, draw_quantities, layout_like, read_tissues
from svgenes.pl._panels import (
    GREY,
    PALETTE,
    PLAIN,
    AxesArgument,
    Drawn,
    chosen_names,
    finish,
    make_panels,
    open_frame,
    set_title,
)
from svgenes.pl._runs import located

_TABLES = ("fits", "curves", "patterns", "components")
_MOST_PANELS = 12


def fit(
    data: Data,
    genes: str | Sequence[str] | None = None,
    *,
    key: str | None = None,
    library: str | None = None,
    gene_symbols: str | None = None,
    spatial_key: str | None = None,
    table_key: str | None = None,
    coordinate_system: str | None = None,
    mask_obs: Mask = None,
    library_key: LibraryKey = None,
    image: bool | str = False,
    size: float = 1.0,
    cmap: str | Colormap | None = None,
    ncols: int | None = None,
    ax: AxesArgument = None,
    show: bool | None = None,
) -> Drawn:
    """Draw what a published method fitted, as its paper does.

    ======================= ===============================================================
    Method                  Figure
    ======================= ===============================================================
    ``spatialde``           The patterns that the significant genes share
    ``spade``               The image components, with the genes that follow each
    ``scgco``               Each gene's segments
    ``boosthmi``            Each spot's chance of being in the high state
    ``cside``, ``spvc``     Each cell type's surface
    ``trendsceek``          The four curves over distance, with their range under shuffling
    ======================= ===============================================================

    Arguments not listed are those of :func:`genes`.

    Parameters
    ----------
    data
        An AnnData or a SpatialData.
    genes
        Some of the genes that the run kept a fit for; by default the best. For ``spatialde`` and ``spade``, the
        patterns or components that these genes belong to are drawn.
    key
        The run; by default the latest of these methods.
    library
        The section, as each is fitted alone; by default the first.

    Returns
    -------
    The axes, or a list of them, unless the figure is shown.

    Examples
    --------
    >>> import svgenes as svg
    >>> adata = svg.datasets.simulate(500, 40)
    >>> svg.tl.detect(adata, "spatialde", n_patterns=3)
    >>> len(svg.pl.fit(adata, show=False))
    3
    """
    table = table_of(data, table_key)
    run, name = _fitted_run(table, key)
    rows = run.tables[name]
    if "library" in rows:
        library = str(rows["library"].iloc[0] if library is None else library)
        require_choice("library", library, list(rows["library"].cat.categories))
    elif library is not None:
        raise ValueError("library does not apply, as the run has a single section.")
    rows = _of_section(rows, library)
    owners = _of_section(run.tables["memberships"], library) if name == "patterns" else rows
    chosen = _chosen_genes(table, run, owners, genes, gene_symbols)
    if name == "curves":
        return finish(_draw_curves(run, _by_gene(rows, chosen, 3 if genes is None else None), ax), ax, show)

    selection = Selection(
        table_key=table_key, coordinate_system=coordinate_system, mask_obs=mask_obs, library_key=library_key
    )
    layout = layout_like(data, selection, run.params, spatial_key=spatial_key)
    tissues = read_tissues(layout, library, image, size)
    if name == "fits":
        maps, unit = _by_gene(rows, chosen, _MOST_PANELS if genes is None else None), str(rows["quantity"].iloc[0])
    elif name == "patterns":
        maps, unit = _patterns(rows, owners, chosen), "z-score"
    else:
        maps, unit = _components(run.tables["spots"], rows, chosen, every=genes is None), "component"
    quantities = [Quantity(title, _at_spots(table, part)) for title, part in maps]
    is_signed = unit == "log2 fold change"
    vmin = vmax = None
    if is_signed:  # Surfaces share a scale, so that a flat one looks flat.
        vmax = max(np.quantile(np.abs(part["value"]), 0.98) for _, part in maps) or 1
        vmin = -vmax
    cmap = cmap or ("RdBu_r" if is_signed else "viridis")
    return finish(
        draw_quantities(tissues, quantities, unit=unit, cmap=cmap, vmin=vmin, vmax=vmax, ncols=ncols, ax=ax), ax, show
    )


def _fitted_run(table: AnnData, key: str | None) -> tuple[Run, str]:
    """The run, and the name of its table."""
    for run in reversed(read_runs(table).values()) if key is None else [read_run(table, key)]:
        if run.info.function == "detect" and (found := [name for name in _TABLES if name in run.tables]):
            return run, found[0]
    raise KeyError(
        f"{'No run has a' if key is None else f'The run {key!r} has no'} fit to draw. Fits come from svg.tl.detect "
        "with boosthmi, cside, scgco, spade, spvc or trendsceek, or with spatialde where it finds significant genes."
    )


def _of_section(rows: pd.DataFrame, library: str | None) -> pd.DataFrame:
    return rows if library is None else rows[rows["library"] == library]


def _chosen_genes(
    table: AnnData, run: Run, rows: pd.DataFrame, genes: str | Sequence[str] | None, gene_symbols: str | None
) -> pd.Series:
    """The genes' labels, indexed by their stored names, in the user's order or else the stored one."""
    labels = located(table, run.tables["genes"], gene_symbols)["label"]
    labels = labels[~labels.index.duplicated()].reindex(list(rows["gene"].unique())).dropna()
    if genes is None:
        return labels
    wanted = list(dict.fromkeys(np.atleast_1d(np.array(genes, str)).tolist()))
    if missing := [gene for gene in wanted if gene not in set(labels)]:
        raise KeyError(
            f"The run has no fit for {missing[0]!r}, only for {', '.join(labels[:8])}{', ...' * (len(labels) > 8)}. "
            "To fit other genes, run svg.tl.detect on them with mask_var, and raise n_fits if there are many."
        )
    return pd.concat([labels[labels == gene] for gene in chosen_names("genes", wanted, wanted)])


def _by_group(rows: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    """The rows of each cell type or label, with the words for a title."""
    if "group" not in rows:
        return [("", rows)]
    return [(f" in {group}", part) for group, part in rows.groupby("group", observed=True)]


def _by_gene(rows: pd.DataFrame, chosen: pd.Series, at_most: int | None) -> list[tuple[str, pd.DataFrame]]:
    """Titled parts. Genes are added whole while there is room."""
    parts: list[tuple[str, pd.DataFrame]] = []
    for gene, label in chosen.items():
        own = [(label + where, part) for where, part in _by_group(rows[rows["gene"] == gene])]
        if parts and at_most and len(parts) + len(own) > at_most:
            break
        parts += own
    return parts


def _patterns(rows: pd.DataFrame, memberships: pd.DataFrame, chosen: pd.Series) -> list[tuple[str, pd.DataFrame]]:
    maps, members_by_group = [], dict(_by_group(memberships))
    for where, part in _by_group(rows):
        for pattern, spots in part.groupby("pattern", observed=True):
            members = members_by_group[where]["gene"][members_by_group[where]["pattern"] == pattern]
            if named := list(chosen.reindex(list(members)).dropna()[:3]):
                maps.append((f"{pattern}{where} ({len(members)} genes)\n{', '.join(named)}", spots))
    return maps


def _components(
    spots: pd.DataFrame, rows: pd.DataFrame, chosen: pd.Series, *, every: bool
) -> list[tuple[str, pd.DataFrame]]:
    # A gene belongs to the component that it follows most closely.
    own = rows[rows["gene"].isin(chosen.index)].sort_values("t", key=np.abs, ascending=False).drop_duplicates("gene")
    maps = []
    for component, part in rows.groupby("component", observed=True):
        named = chosen[list((part if every else own[own["component"] == component])["gene"][:3])]
        if len(named):
            title = f"{component} ({(part['padj'] < 0.05).sum()} genes)\n{', '.join(named)}"
            maps.append((title, pd.DataFrame({"spot": spots.index, "value": spots[component].to_numpy()}).dropna()))
    return maps


def _at_spots(table: AnnData, rows: pd.DataFrame) -> FloatArray:
    values = pd.Series(rows["value"].to_numpy(float), rows["spot"].to_numpy(object))
    if not values.index.is_unique:
        raise ValueError("Spots share their names; call obs_names_make_unique and run svg.tl.detect again.")
    if (found := values.reindex(table.obs_names)).isna().all():
        raise ValueError("None of the run's spots is in the table. If they were renamed, run it again.")
    return found.to_numpy()


def _draw_curves(run: Run, parts: list[tuple[str, pd.DataFrame]], ax: AxesArgument) -> list[Axes]:
    curves = [(title, name, curve) for title, part in parts for name, curve in part.groupby("curve", observed=True)]
    axes = make_panels(len(curves), ax, ncols=len(curves) // len(parts), size=(2.6, 2.1))
    for panel, (title, name, curve) in zip(axes, curves):
        panel.fill_between(curve["radius"], curve["lower"], curve["upper"], color=GREY, lw=0, label="95% of shuffles")
        panel.plot(curve["radius"], curve["observed"], ".-", color=PALETTE[0], label="observed")
        panel.set_xlabel(f"distance ({run.info.unit})", **PLAIN)
        set_title(panel, f"{title}: {name}")
        open_frame(panel)
    axes[len(curves) // len(parts) - 1].legend(frameon=False, fontsize="x-small")
    return axes
