"""The distance of each spot to a structure."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from svgenes._call.call import Call
from svgenes._call.pipeline import Tool, run_tool
from svgenes._checks import require_choice, require_number
from svgenes._model.questions import Question
from svgenes._read.annotations import LabelKey
from svgenes._read.layout import SectionRows, Spots
from svgenes._read.regions import is_regions, read_regions
from svgenes._read.selection import Data, LibraryKey, Mask, Selection
from svgenes._results.run import Result
from svgenes._runtime.messages import report
from svgenes._space.edges import distance_to_geometry, distance_to_spots
from svgenes._types import FloatArray

#: Gives a section's distances, or None if the structure has no edge there.
Measure = Callable[[SectionRows], FloatArray | None]


def distance(
    data: Data,
    label_key: "LabelKey | None" = None,
    to: Any = None,
    *,
    pixel_size: float | None = None,
    spatial_key: str = "spatial",
    table_key: str | None = None,
    coordinate_system: str | None = None,
    mask_obs: Mask = None,
    library_key: LibraryKey = None,
    key_added: str | None = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> "Data | None":
    """Measure how far each spot is from the edge of a structure; spots inside it get negative distances.

    Each section is measured alone, and the matrix is not read. Arguments not listed are those of :func:`detect`.
    See :doc:`/gradients`.

    Parameters
    ----------
    data
        An AnnData or a SpatialData.
    label_key
        The labels among which ``to`` chooses: a column of ``obs``, or labelled polygons.
    to
        With ``label_key``, a label or a list of labels. Without it, a boolean mask or the name of one in ``obs``, the
        name of a shapes element, a GeoJSON file, a GeoDataFrame, or a shapely polygon, line or point. Shapes for
        several sections go in a dict by section.
    pixel_size
        The length in micrometres of one unit of the coordinates, to get distances in micrometres. By default they are
        in the coordinates' own unit.
    key_added
        The name of the column and of the run; by default ``"distance"``.

    Returns
    -------
    None, or the copy. ``obs["distance"]`` is NaN for spots that are left out, and in sections where the structure has
    no edge. ``uns["svg"]["distance"]["params"]["unit"]`` states the unit.

    Examples
    --------
    >>> import svgenes as svg
    >>> adata = svg.datasets.simulate()
    >>> first = adata.obs["domain"].cat.categories[0]
    >>> svg.tl.distance(adata, "domain", to=first)
    >>> bool(((adata.obs["distance"] < 0) == (adata.obs["domain"] == first)).all())
    True
    """
    selection = Selection.among(locals())
    tool = Distance(_Structure(label_key, to), pixel_size)
    return run_tool(tool, data, selection, key_added=key_added, n_jobs=n_jobs, copy=copy)


@dataclass(frozen=True, eq=False)
class _Structure:
    """The arguments that say what to measure to."""

    label_key: Any
    to: Any

    @property
    def source(self) -> tuple[str, Any]:
        """The argument that holds the labels, the mask or the shapes, and its value."""
        return ("to", self.to) if self.label_key is None else ("label_key", self.label_key)

    @property
    def labels(self) -> list[str]:
        """What ``to`` names among the labels."""
        names = [str(name) for name in np.atleast_1d(np.array(self.to, dtype=object))]
        if not names:
            raise ValueError("to names no label.")
        return names

    @property
    def title(self) -> str:
        """What to call it in a figure."""
        if self.label_key is not None:
            return " or ".join(self.labels)
        return self.to if isinstance(self.to, str) else "the structure"

    def measure(self, spots: Spots, n_jobs: int) -> Measure:
        argument, key = self.source
        if is_regions(spots.data, spots.table, key):
            return self._to_shapes(spots, key, argument, n_jobs)
        if self.label_key is None:
            if isinstance(key, str) and key not in spots.table.obs.columns:
                raise KeyError(
                    f"to={key!r} is neither a column of obs nor a shapes element. If it is a label, name its column "
                    f"too, as in svg.tl.distance(data, 'region', to={key!r})."
                )
            inside, unlabelled = spots.mask(key, "to"), np.zeros(len(spots.used), bool)
        else:
            labels = spots.labels(key, argument)
            for name in self.labels:
                require_choice("to", name, labels.names)
            inside = np.isin(labels.codes, [labels.names.index(name) for name in self.labels])
            unlabelled = labels.codes < 0

        def measure(part: SectionRows) -> FloatArray | None:
            rows = part.rows
            has_edge = inside[rows].any() and not inside[rows].all()
            return (
                distance_to_spots(spots.coords_of(rows), inside[rows], unlabelled[rows], n_jobs) if has_edge else None
            )

        return measure

    def _to_shapes(self, spots: Spots, key: Any, argument: str, n_jobs: int) -> Measure:
        import shapely

        drawn = {part.library: read_regions(spots, key, argument, part.library) for part in spots.parts}
        known = dict.fromkeys(name for shapes in drawn.values() for name in shapes)
        wanted = list(known) if self.label_key is None else self.labels
        for name in wanted:
            require_choice("to", name, known)

        def measure(part: SectionRows) -> FloatArray | None:
            shapes = [shape for name, shape in drawn[part.library].items() if name in wanted]
            if not shapes:
                return None
            points = spots.coords[part.rows]
            distances = distance_to_geometry(points, shapely.union_all(shapes), n_jobs)
            if distances.min() > np.ptp(points, axis=0).max():
                raise ValueError(
                    f"The shapes of {argument} lie further from the spots than the section is wide. Give both in the "
                    f"same frame and unit ({spots.unit})."
                )
            return distances

        return measure


@dataclass(frozen=True, eq=False)
class Distance(Tool):
    """Measures each section alone."""

    structure: _Structure
    pixel_size: float | None

    name = "distance"
    question = Question("distance", "distance", "how far each spot is from the edge of a structure")

    def __post_init__(self) -> None:
        if self.structure.to is None:
            raise TypeError("Say what to measure to, as in svg.tl.distance(data, 'region', to='tumour').")
        if self.pixel_size is not None:
            require_number("pixel_size", self.pixel_size)

    def compute(self, call: Call) -> Result:
        spots, structure = call.spots, self.structure
        if isinstance(source := structure.source[1], str) and source == call.key:
            raise ValueError(f"key_added={call.key!r} would overwrite the labels that it is measured from.")
        measure, distances, rows = structure.measure(spots, call.n_jobs), np.full(len(spots.used), np.nan), []
        for part in spots.parts:
            if (found := measure(part)) is not None:
                distances[part.rows] = found * (self.pixel_size or 1)
            n_inside = int((distances[part.rows] < 0).sum())
            rows.append((part.library or "", len(part.rows), n_inside, found is not None))
            call.advance(1 / len(spots.parts))
        sections = pd.DataFrame(rows, columns=["library", "n_spots", "n_inside", "has_edge"])
        if not sections["has_edge"].any():
            raise ValueError(
                f"There is no edge to measure to: {structure.title} holds none of a section's spots, or all."
            )
        if without := sections["library"][~sections["has_edge"]].tolist():
            report(f"svgenes: {structure.title} has no edge in the sections {without}, so their distances are NaN.")
        params = {"to": structure.title, "unit": spots.unit if self.pixel_size is None else "µm"}
        params["axis_title"] = f"Distance to {structure.title} ({params['unit']})"
        return Result({"sections": sections.astype({"library": "category"})}, params, obs={call.key: distances})
