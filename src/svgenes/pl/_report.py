"""Every run on an object, as one page."""

from collections.abc import Sequence
from datetime import date
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import to_hex

from svgenes import __version__
from svgenes._read.selection import Data
from svgenes._results.positions import positions_now
from svgenes.io._destination import check_destination, replacing
from svgenes.io._sample import SOURCE_KEY
from svgenes.io._spreadsheets import is_own_workbook, write_workbook
from svgenes.pl._page import tables, wording
from svgenes.pl._page.canvas import FIRST, SCALE, packed
from svgenes.pl._page.chapters import Chapters, is_ranking

#: The genes whose maps the page holds: the best of the main run, and of each other run.
_N_MAPS, _N_MAPS_OF_OTHERS = 500, 50


def report(
    data: Data,
    path: str | PathLike[str],
    *,
    title: str | None = None,
    notes: Sequence[str] = (),
    overwrite: bool = False,
    table_key: str | None = None,
) -> None:
    """Write every run on the object as one page, which opens offline and can be mailed.

    The page says what was found in plain sentences, shows maps, and has a table of all genes and a methods paragraph.
    A workbook of all tables is written beside it, under the same name with ``.xlsx``. An earlier report is replaced.
    No test is run and the object is not changed; see :doc:`/report`.

    Parameters
    ----------
    data
        An AnnData or a SpatialData on which at least one tool has run.
    path
        Where to write the page; it ends in ``.html``.
    title
        The page's heading; by default "Spatially variable genes".
    notes
        Sentences to add to the page's list of what was inferred or left out.
    overwrite
        Replace a workbook of that name even if it is not a report's, or was edited since.
    table_key
        The table of a SpatialData that has several.

    Examples
    --------
    >>> import svgenes as svg
    >>> adata = svg.datasets.simulate()
    >>> svg.tl.detect(adata)
    >>> svg.pl.report(adata, "report.html")  # doctest: +SKIP
    """
    from jinja2 import Environment, PackageLoader, StrictUndefined

    path = Path(path).expanduser()
    workbook = path.with_suffix(".xlsx")
    check_destination(path, (".html", ".htm"))
    check_destination(workbook, (".xlsx",))
    if workbook.exists() and not (overwrite or is_own_workbook(workbook)):
        raise FileExistsError(
            f"{workbook} is not an unedited report's workbook. Choose another name, or overwrite=True."
        )
    maker = Chapters(data, table_key)
    chapters, main, source = maker.all(), maker.runs[maker.main], maker.table.uns.get(SOURCE_KEY, {})
    explorer, view = _explorer(maker)

    templates = Environment(
        loader=PackageLoader("svgenes.pl", "_page"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    templates.filters |= {"rounded": wording.rounded}
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    page = templates.get_template("page.html").render(
        title=title or "Spatially variable genes",
        overview=wording.overview(maker.table.shape, main, source.get("platform")),
        notes=[*source.get("notes", ()), *wording.left_out(main), *([notes] if isinstance(notes, str) else notes)],
        chapters=chapters,
        explorer=explorer,
        view=view,
        methods=wording.methods_paragraph(maker.runs, source.get("platform")),
        gradient=", ".join(to_hex(colour) for colour in SCALE[FIRST::4]),
        workbook=workbook.name,
        version=__version__,
        today=date.today().isoformat(),
    )
    with replacing(path) as draft:
        draft.write_text(page, encoding="utf-8")
        write_workbook(tables.sheets(maker.runs, maker.main), workbook)


def _explorer(maker: Chapters) -> tuple[dict[str, Any], Any]:
    """What the page's script needs for the tables of genes, and the view of their maps. This paints all genes' maps."""
    rankings = {key: maker.runs[key] for key in dict.fromkeys([maker.main, *maker.runs]) if is_ranking(maker.runs[key])}
    genes_of = [run.tables["genes"] for run in maker.runs.values() if "genes" in run.tables]
    modules = next((genes["module"] for genes in reversed(genes_of) if "module" in genes), None)
    view = maker.view(maker.main) if maker.main in maker.listed else None
    explorer: dict[str, Any] = {"tables": [], "maps": {}}
    wanted: list[int] = []
    for key, run in rankings.items():
        positions, is_main = None, key == maker.main
        if key in maker.listed and maker.view(key) is view:
            genes = run.tables["genes"]
            positions = positions_now(maker.table, genes.index) if run.info.of_genes else np.arange(len(genes))
            best_first = positions[np.argsort(genes["rank"].to_numpy(float, na_value=np.inf), kind="stable")]
            wanted += best_first[best_first >= 0][: _N_MAPS if is_main else _N_MAPS_OF_OTHERS].tolist()
        name = f"{wording.title(run)} ({key})"
        explorer["tables"].append(tables.gene_table(run, name, positions, modules, whole=is_main))

    for other in maker.views.values():
        if other is not view:
            other.paint_genes()
    if view is not None:
        maps = view.paint_genes(sorted(set(wanted)))
        explorer["maps"] = {
            str(position): [wording.rounded(each.low), wording.rounded(each.high), packed(each.levels)]
            for position, each in maps.items()
        }
        explorer["pixels"], explorer["shape"] = packed(view.canvas.pixels.astype("<u2")), view.canvas.pixels.shape
        explorer["colours"] = np.round(255 * SCALE).astype(int).tolist()
    return explorer, view
