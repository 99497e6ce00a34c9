"""What the page shows of each run. It goes by what a run asks and holds, so a new tool needs nothing here."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import pyplot as plt
from PIL import Image

from svgenes._call.reading import features_of
from svgenes._read.annotations import read_labels
from svgenes._read.container import table_of
from svgenes._read.selection import Data, Selection
from svgenes._results.run import Run
from svgenes._results.store import read_runs
from svgenes._runtime.messages import report
from svgenes.get._top import shortlist
from svgenes.pl._genes import spots_by_group
from svgenes.pl._maps import layout_like
from svgenes.pl._page import wording
from svgenes.pl._page.canvas import as_address
from svgenes.pl._page.view import Map, View
from svgenes.pl._page.wording import count, number

_N_TOP, _MOST_MAPS, _NAMES_IN_A_ROW, _MOST_ROWS = 12, 24, 8, 60
_NOT_SHOWN = (
    "genes",
    "groups",
    "libraries",
    "library_groups",
    "conditions",
    "sections",
    "spots",
    "profiles",
    "evidence",
)


@dataclass
class Chapter:
    """One part of the page."""

    title: str
    #: What was found, in a sentence or two, for the top of the page too.
    finding: str = ""
    #: How to read what follows.
    guide: str = ""
    notes: list[str] = field(default_factory=list)
    maps: list[Map] = field(default_factory=list)
    #: Tables of text.
    tables: list[pd.DataFrame] = field(default_factory=list)
    #: Each figure's address, its width in the page's pixels, and what it shows.
    figures: list[tuple[str, int, str]] = field(default_factory=list)

    @contextmanager
    def trying(self, what: str) -> Iterator[None]:
        """The object may have changed since a run. Its tables still stand, so say what is missing and go on."""
        try:
            yield
        except (KeyError, ValueError) as error:
            self.notes.append(f"{what} could not be drawn. {error.args[0] if error.args else ''}")
            report(f"svgenes: in '{self.title}': {self.notes[-1]}")


class Chapters:
    """Makes the chapters of one object."""

    def __init__(self, data: Data, table_key: str | None) -> None:
        self.data, self.table_key, self.table = data, table_key, table_of(data, table_key)
        self.runs = read_runs(self.table)
        if not self.runs:
            raise KeyError("There are no results to report yet; run svg.tl.detect first.")
        self.views: dict[str, View] = {}
        rankings = [key for key, run in self.runs.items() if is_ranking(run) and run.info.of_genes]
        overall = [key for key in rankings if self.runs[key].info.question.key == "overall"]
        #: The run that the page is built around.
        self.main = (overall or rankings or list(self.runs))[-1]
        #: Each run's short list, as rows of its table of genes.
        self.listed: dict[str, list[int]] = {}

    def view(self, key: str) -> View:
        """The spots and values of a run. Runs on the same ones share them."""
        run = self.runs[key]
        names = ("layer", "values", "spatial_key", "coordinate_system", "library_key", "mask_obs")
        identity = repr([getattr(run.info.selection, name) for name in names]) if run.info.of_genes else key
        if identity not in self.views:
            spots = layout_like(self.data, Selection(table_key=self.table_key), run.params)
            selection = replace(spots.selection, values=run.info.selection.values, features=features_of(run))
            self.views[identity] = View(replace(spots, selection=selection))
        return self.views[identity]

    def all(self) -> list[Chapter]:
        """Depth first, then the main run, the others from the broadest question on, and the negative controls."""

        def place(key: str) -> tuple[bool, bool, int]:
            run = self.runs[key]
            return is_control(run), key != self.main, wording.place_of(run.info.question)

        keys = sorted(self.runs, key=place)
        chapters = [self._control(key) if is_control(self.runs[key]) else self._run(key) for key in keys]
        titles = [chapter.title for chapter in chapters]
        for key, chapter in zip(keys, chapters):
            if titles.count(chapter.title) > 1:
                chapter.title += f" ({key})"
        return [self._depth(), *chapters]

    def _depth(self) -> Chapter:
        chapter = Chapter("Depth and controls", guide=wording.DEPTH_GUIDE)
        run = self.runs[self.main]
        with chapter.trying("The maps"):
            view = self.view(self.main)
            if (n_drawn := len(view.canvas.tissues)) < len(view.spots.parts):
                chapter.notes.append(f"The maps of this page show {n_drawn} of the {len(view.spots.parts)} sections.")
            if picture := view.tissue_picture():
                chapter.maps.append(Map(view, "Tissue image", picture=picture))
            summary, used = view.inputs.matrix.summary, view.spots.used
            if view.has_counts and view.inputs.pieces[0].section.kind == "counts":
                chapter.finding = wording.depth(np.median(summary.totals[used]), np.median(summary.n_detected[used]))
                chapter.maps.append(view.values("Total counts", np.where(used, summary.totals, np.nan)))
            elif view.has_counts:
                chapter.maps.append(view.values("Total signal", np.where(used, summary.totals, np.nan)))
            chapter.maps.append(view.values("Genes detected", np.where(used, summary.n_detected, np.nan)))
        if is_ranking(run):
            chapter.finding = f"{chapter.finding} {wording.controls(run)}".strip()
        return chapter

    def _run(self, key: str) -> Chapter:
        run = self.runs[key]
        chapter = Chapter(wording.title(run), guide=wording.guide(run))
        chapter.notes = [note for note in wording.notes_of(run) if note not in wording.notes_of(self.runs[self.main])]
        with chapter.trying("The labels and values that this run wrote"):
            self._what_it_wrote(key, chapter)
        if is_ranking(run):
            self._ranking(key, chapter)
        elif not chapter.finding:
            chapter.finding = wording.shown(run)
        for name, table in run.tables.items():
            if name not in _NOT_SHOWN and 1 < len(table) <= _MOST_ROWS:
                chapter.tables.append(as_text(table))
        return chapter

    def _what_it_wrote(self, key: str, chapter: Chapter) -> None:
        """Maps of the run's labels and values for spots, and tables of its labels for genes."""
        run, table = self.runs[key], self.table
        wrote = run.info.wrote
        members: dict[str, list[str]] = {}
        if "module" in run.tables.get("genes", ()):
            genes, strength = run.tables["genes"], self.runs[self.main].tables["genes"]["rank"]
            # The strongest genes of a module name it better than those most like its mean.
            genes = genes.assign(rank=strength.array) if strength.index.equals(genes.index) else genes
            best_first = genes.sort_values("rank").groupby("module", observed=True)
            members = {str(label): list(rows.index) for label, rows in best_first}
            chapter.finding = wording.modules(members)
            if len(members) > _MOST_MAPS:
                chapter.notes.append(f"The {_MOST_MAPS} largest modules are drawn; the workbook lists them all.")
        # Any run writes the sections that it inferred, and the polygons that it was given, as columns too.
        sections = run.params.get("library_key")
        own = [name for name in wrote["obs"] if name != sections and not name.startswith("svg_in_")]
        for name in dict.fromkeys([run.info.groups_from or "", *own]):
            if name not in table.obs.columns:
                continue
            if name != run.info.groups_from and pd.api.types.is_float_dtype(table.obs[name].dtype):
                chapter.maps.append(self.view(key).values(name, table.obs[name], wording.column_caption(name)))
            else:
                labels = read_labels(table, name, "labels")
                chapter.maps.append(self.view(key).labels(name, labels))
                if name in own:
                    chapter.finding = wording.divided(run, len(labels.names))
        frames = [table.obsm[name] for name in wrote["obsm"] if isinstance(table.obsm.get(name), pd.DataFrame)]
        # Of calls and the smooth values behind them, the values say more.
        for frame in sorted(frames, key=lambda frame: not frame.select_dtypes("floating").size)[:1]:
            for name, column in list(frame.items())[: _MOST_MAPS if members else _N_TOP]:
                genes = members.get(str(name), [])
                title = f"{name}: {count(len(genes), 'gene')}" if genes else str(name)
                chapter.maps.append(self.view(key).values(title, column, ", ".join(genes[:_NAMES_IN_A_ROW])))

    def _ranking(self, key: str, chapter: Chapter) -> None:
        run = self.runs[key]
        genes, groups = run.tables["genes"], run.tables.get("groups")
        n_groups = 0 if groups is None else groups["group"].nunique()
        names: list[str] = []
        with chapter.trying("The maps"):
            n_maps = min(max(_N_TOP if key == self.main or n_groups else _N_TOP // 2, n_groups), _MOST_MAPS)
            chosen = shortlist(self.data, run, n_maps, table_key=self.table_key)
            view, self.listed[key] = self.view(key), list(chosen["position"])
            names = [str(view.inputs.genes[position]) for position in chosen["position"]]
            spots_of = spots_by_group(self.table, run)
            for name, position, group in zip(names, chosen["position"], chosen["group"]):
                caption = "" if pd.isna(group) else f"in {'domain ' * str(group).isdigit()}{group}"
                if not caption and name in genes.index and genes.index.is_unique:
                    caption = wording.gene_caption(run, genes.loc[name])
                chapter.maps.append(view.gene(name, position, caption, spots_of.get(group)))
        chapter.finding = f"{chapter.finding} {wording.ranking(run, names)}".strip()
        if groups is not None:
            rows = [
                (str(group), f"{len(found):,}", ", ".join(found.nsmallest(_NAMES_IN_A_ROW, "rank")["gene"].astype(str)))
                for group, found in groups[groups["significant"]].groupby("group", observed=False)
            ]
            chapter.tables.append(pd.DataFrame(rows, columns=["Group", "Significant", "Strongest first"]))
        elif key == self.main or "conditions" in run.tables:
            from svgenes.pl._volcano import volcano

            self._figure(chapter, volcano, key, "Every tested gene, with the strongest ones named.")
        if "profiles" in run.tables and genes["significant"].any():
            from svgenes.pl._profile import profile

            self._figure(chapter, partial(profile, n_genes=4), key, "Expression along the axis, with its uncertainty.")

    def _control(self, key: str) -> Chapter:
        from svgenes.pl._qq import qq

        run = self.runs[key]
        chapter = Chapter("Negative control", wording.negative_control(run), wording.CONTROL_GUIDE)
        summary = run.tables["summary"]
        columns = {
            "Data": [wording.NULL_NAMES.get(name, name) for name in summary.index],
            "Tested": summary["n_tested"].map("{:,}".format),
            "Significant": summary["n_significant"].map("{:,}".format),
            "Share with p < 0.05": summary["share_below_0.05"].map("{:.1%}".format, na_action="ignore").fillna(""),
        }
        chapter.tables.append(pd.DataFrame(columns))
        self._figure(chapter, qq, key, "Sorted p-values against those that chance would give (the grey band).")
        return chapter

    def _figure(self, chapter: Chapter, draw: Callable[..., Any], key: str, caption: str) -> None:
        with chapter.trying("A figure"), plt.ioff():
            figure, file = (
                np.ravel(draw(self.data, key=key, table_key=self.table_key, show=False))[0].figure,
                io.BytesIO(),
            )
            try:
                figure.savefig(file, format="png", dpi=160, pil_kwargs={"compress_level": 0})
            finally:
                plt.close(figure)
            image = Image.open(file).convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE)
            chapter.figures.append((as_address(image, "png"), round(image.width * 0.7), caption))


def is_ranking(run: Run) -> bool:
    """Whether the run ranks genes, or other features, by a test of its own."""
    return run.info.ranks_genes and "genes" in run.tables


def is_control(run: Run) -> bool:
    """Whether the run holds the results of null copies."""
    return {"null", "summary"} <= set(run.tables)


def as_text(table: pd.DataFrame) -> pd.DataFrame:
    """A stored table, ready to be shown."""
    table = table.reset_index(drop=table.index.name is None).astype(object)
    return table.map(number).rename(columns=lambda name: str(name).replace("_", " "))
