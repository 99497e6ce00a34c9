"""Labels for a new section, from an annotated one."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from svgenes._call.call import Call
from svgenes._call.chosen_genes import detected_genes, in_sections, usable_genes
from svgenes._call.pipeline import Tool, run_tool
from svgenes._call.request import Request, Seed
from svgenes._model.questions import Question
from svgenes._read.annotations import LabelKey, Labels, as_labels, read_colours
from svgenes._read.selection import Data, LibraryKey, Mask, Selection, ValueKind
from svgenes._read.study import Inputs
from svgenes._results.run import Result
from svgenes._runtime.messages import report
from svgenes._tools.neighborhoods import Neighborhoods
from svgenes._tools.transfer import transferred_labels
from svgenes._types import IntArray
from svgenes.methods._registry import DEFAULT_METHOD, resolve

UNASSIGNED = "unassigned"
_LEAST_SHARED = 3
_LEAST_GENES, _MOST_MARKERS, _MOST_OWN_GENES = 50, 1500, 500


def transfer(
    data: Data,
    reference: Data,
    label_key: LabelKey,
    *,
    reference_layer: str | None = None,
    reference_spatial_key: str = "spatial",
    reference_table_key: str | None = None,
    reference_library_key: LibraryKey = None,
    layer: str | None = None,
    values: ValueKind = "auto",
    spatial_key: str = "spatial",
    table_key: str | None = None,
    coordinate_system: str | None = None,
    mask_var: Mask = None,
    mask_obs: Mask = None,
    size_factors: str | None = "auto",
    library_key: LibraryKey = None,
    key_added: str | None = None,
    rng: Seed = 0,
    n_jobs: int | None = None,
    copy: bool = False,
) -> "Data | None":
    """Label the spots of a section with the regions of an annotated one.

    The labels are carried by their marker genes, so the sections need not be aligned, have the same shape or come from
    one animal. Only genes with the same name in both are used. See :doc:`/domains`. Arguments not listed are those of
    :func:`detect`, and apply to ``data``.

    Parameters
    ----------
    data
        The AnnData or SpatialData to label. It may hold several sections.
    reference
        The annotated one, which is not changed. Its unlabelled spots are left out.
    label_key
        The reference's column of ``obs`` with the labels, or polygons drawn on it.
    reference_layer, reference_spatial_key, reference_table_key, reference_library_key
        The reference's ``layer``, ``spatial_key``, ``table_key`` and ``library_key``.
    mask_var
        The genes to use, in place of the markers.
    key_added
        The name of the ``obs`` column and of the run; by default ``label_key + "_transferred"`` and ``"transfer"``.

    Returns
    -------
    None, or the copy. The column holds the reference's labels, and ``"unassigned"`` in a region that the reference
    lacks. The column of that name with ``"_confidence"`` added holds each label's probability, and 0 where unassigned.

    Examples
    --------
    >>> import svgenes as svg
    >>> adata = svg.datasets.simulate(category="domain")
    >>> annotated, other = adata[::2].copy(), adata[1::2].copy()
    >>> svg.tl.transfer(other, annotated, "domain")
    >>> bool((other.obs["domain_transferred"].astype(str) == other.obs["domain"].astype(str)).mean() > 0.8)
    True
    """
    annotated = Selection(
        layer=reference_layer,
        spatial_key=reference_spatial_key,
        table_key=reference_table_key,
        library_key=reference_library_key,
    )
    tool = Transfer(reference, annotated, label_key)
    return run_tool(tool, data, Selection.among(locals()), key_added=key_added, rng=rng, n_jobs=n_jobs, copy=copy)


@dataclass(frozen=True, eq=False)
class Transfer(Tool):
    """Puts both objects in one space of components, and classifies there."""

    reference: Data
    annotated: Selection
    label_key: LabelKey

    name = "transfer"
    question = Question("transfer", "transferred labels", "which of a reference's regions each spot belongs to")

    def compute(self, call: Call) -> Result:
        source, labels = self._labelled_reference(call)
        theirs, ours = source.read(quietly=True), call.read()
        if theirs.notes:
            report(f"svgenes, of the reference: {'; '.join(theirs.notes)}.")
        genes = _chosen_genes(source, theirs, call, ours)
        known = _in_order(theirs, genes["theirs"].to_numpy())
        unknown = [Neighborhoods.of(each) for each in in_sections(ours, genes["ours"].to_numpy())]
        if known[0].section.is_counts != unknown[0].section.is_counts:
            raise ValueError(
                "Only one of the two objects holds counts. Name the other's with layer or reference_layer."
            )
        call.advance(0.4)
        given = [labels.codes[each.section.rows] for each in known]
        found, probability = transferred_labels(known, given, unknown, len(labels.names))
        is_new = found == len(labels.names)

        names = list(dict.fromkeys([*labels.names, *[UNASSIGNED] * bool(is_new.any())]))
        rows = np.concatenate([each.section.rows for each in unknown])
        codes, confidence = np.full(call.spots.table.n_obs, -1), np.full(call.spots.table.n_obs, np.nan, np.float32)
        codes[rows], confidence[rows] = found, probability
        if is_new.any():
            codes[rows[is_new]] = names.index(UNASSIGNED)
            report(f"svgenes: {is_new.mean():.0%} of the spots are like nothing in the reference, and unassigned.")

        # Polygons in a file or an object have no name that could serve for a column.
        is_named = isinstance(self.label_key, str) and self.label_key.isidentifier()
        name, table = call.key_added or f"{self.label_key if is_named else labels.key}_transferred", source.spots.table
        colours = read_colours(table, labels.key) if labels.key in table.obs.columns else {}
        return Result(
            params={"label_key": labels.key, "n_genes": len(genes), "n_unassigned": int(is_new.sum())},
            obs={name: as_labels(codes, names), f"{name}_confidence": confidence},
            uns={f"{name}_colors": np.array([colours.get(each, "#C8C8C8") for each in names])} if colours else {},
            drawn=name,
        )

    def _labelled_reference(self, call: Call) -> tuple[Call, Labels]:
        spots = call.on_data(self.reference, self.annotated).spots
        labels = spots.labels(self.label_key, "label_key")
        labels = replace(labels, codes=np.where(spots.used, labels.codes, -1)).without_unused()
        if len(labels.names) < 2:
            raise ValueError(f"The reference needs at least two labels, and {labels.key!r} has {len(labels.names)}.")
        return call.on(replace(spots, used=labels.codes >= 0, domains=labels, groups=labels.names)), labels


def _chosen_genes(source: Call, theirs: Inputs, call: Call, ours: Inputs) -> pd.DataFrame:
    """Positions in both tables of the labels' markers, and of the data's own spatial genes, which mark new regions."""
    shared = pd.concat({"theirs": _by_name(theirs), "ours": _by_name(ours)}, axis=1, join="inner").sort_values("ours")
    if len(shared) < _LEAST_SHARED:
        raise ValueError(
            f"Only {len(shared)} usable genes have the same name in both objects. The names begin with "
            f"{list(ours.genes[:3])} in data and {list(theirs.genes[:3])} in the reference."
        )
    if call.spots.selection.mask_var is not None or len(shared) <= _LEAST_GENES:
        return shared
    request = Request(resolve(DEFAULT_METHOD, "domain", {}), source.spots.selection)
    groups = source.test(request, theirs, share=0.2).tables["groups"]
    # Each label's best markers come first, so that a faint label is not crowded out by a strong one.
    groups = groups[groups["gene"].isin(shared.index)].sort_values(["significant", "rank"], ascending=[False, True])
    best_first = groups["gene"].astype(str).drop_duplicates()
    n_markers = np.clip(groups["gene"][groups["significant"]].nunique(), _LEAST_GENES, _MOST_MARKERS)
    own = detected_genes(call, ours, least=0, most=_MOST_OWN_GENES, afresh=True)
    return shared[shared.index.isin(best_first[:n_markers]) | shared["ours"].isin(own)]


def _in_order(inputs: Inputs, genes: IntArray) -> list[Neighborhoods]:
    """Genes can only be read in the table's order, which need not be that of the other table."""
    ordered, places = np.unique(genes, return_inverse=True)
    sections = map(Neighborhoods.of, in_sections(inputs, ordered))
    return [replace(each, values=each.values[:][:, places], sums=each.sums[places]) for each in sections]


def _by_name(inputs: Inputs) -> pd.Series:
    """The usable genes' positions; of several with one name, the first."""
    usable = usable_genes(inputs)
    return pd.Series(usable, inputs.genes[usable])[~inputs.genes[usable].duplicated()]
