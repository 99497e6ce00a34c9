"""Which methods suit these data."""

import re
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from svgenes._matrix.matrix import layers_with_counts
from svgenes._model.questions import QUESTIONS
from svgenes._read.images import read_image
from svgenes._read.layout import Spots, read_layout
from svgenes._read.selection import Data, LibraryKey, Mask, Selection
from svgenes._read.study import Needs, read_study
from svgenes._runtime.threads import count_threads
from svgenes._space.lattice import find_array
from svgenes.get._methods import CATEGORY_NAMES
from svgenes.methods import Method, Section, all_methods

#: In order of preference, the usual names of each category's labels.
_LABEL_NAMES = {
    "cell_type": (r".*(proportions|deconv.*|abundances?)", r".*cell[ _.]?types?"),
    "domain": (r"domains?", r"layers?|layer_guess.*|niches?|regions?"),
}
#: The standard deviation of the smooth part of log depth from which it passes for a pattern.
_UNEVEN_DEPTH = 0.05
#: An array with more sites than this has bins about as small as cells.
_MOST_ARRAY_SPOTS = 20_000
_LARGE_SECTION = 20_000
_SPARSE = 0.1
#: Scattered spots with more genes than this, and no control probes, are taken for beads.
_LARGEST_PANEL = 6000
#: A false discovery rate that is clearly above this, where 5% was asked for, is worth a caution.
_TOLERABLE_FDR = 0.1
_FAMILY_REASONS = {
    "multiscale": "looks at every length scale",
    "Gaussian process": "models a smooth field",
    "non-parametric kernel": "assumes no distribution",
    "kernel-free": "assumes no shape of pattern",
    "graph": "sees fine patterns among neighbours",
    "regression": "models the labels",
}


@dataclass(frozen=True, kw_only=True)
class _Facts:
    n_sections: int
    #: Of the largest section, which the next five describe.
    n_spots: int
    n_dims: int
    arrangement: str
    resolution: str
    #: The most similar of the benchmark's simulated tissues.
    technology: str
    share_nonzero: float
    is_counts: bool
    #: Whether the values prove to be normalised counts, which the default method undoes.
    counts_recoverable: bool
    count_layers: list[str]
    depth_variation: float
    has_image: bool
    #: By category, the labels that were given or found.
    labels: dict[str, str]

    @property
    def has_uneven_depth(self) -> bool:
        return self.depth_variation > _UNEVEN_DEPTH


@dataclass
class _Advice:
    reasons: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)
    arguments: dict[str, object] = field(default_factory=dict)


def recommend(
    data: Data,
    *,
    layer: str | None = None,
    spatial_key: str = "spatial",
    table_key: str | None = None,
    coordinate_system: str | None = None,
    mask_obs: Mask = None,
    cell_type_key: str | None = None,
    domain_key: str | None = None,
    library_key: LibraryKey = None,
    include_unsuitable: bool = False,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """List the methods that suit these data, each with its reasons.

    The advice comes from the catalogue of :func:`methods`, and from how each method did in :doc:`/comparison` on the
    simulated technology that is most like these data. No method is run. Arguments not listed are those of
    :func:`svgenes.tl.detect`.

    Parameters
    ----------
    data
        An AnnData or a SpatialData.
    cell_type_key
        Cell-type labels or proportions; by default any that have a usual name.
    domain_key
        Domain labels; likewise.
    include_unsuitable
        Also list the methods that cannot run on these data, with why.

    Returns
    -------
    A row for each method and category, indexed by key; within a category, the first are those that ranked the planted
    genes as well as the best method did: the default, then those with the fewest cautions. The others follow
    by that measure. The columns are
    ``category``, ``suitable``, ``reason``, ``caution``, ``arguments`` (a dict to pass to :func:`svgenes.tl.detect`) and
    the measured ``average_precision``, ``true_genes_called`` and ``fdr``. ``attrs["data"]`` holds the facts that were
    read.

    Examples
    --------
    >>> import svgenes as svg
    >>> advice = svg.get.recommend(svg.datasets.simulate())
    >>> advice.index[0], advice.attrs["data"]["arrangement"]
    ('multiscale', 'hexagonal')
    >>> advice.attrs["data"]["technology"]
    'Visium'
    """
    selection = Selection.among(locals())
    facts = _read_facts(read_layout(data, selection), count_threads(n_jobs))
    classes = all_methods()
    n_questions = Counter(method.info.key for method in classes)
    measured, rows = _measurements(facts.technology), []
    for method in classes:
        info, advice = method.info, _advise(method, facts)
        own = measured.reindex([(CATEGORY_NAMES[info.category], info.key)]).iloc[0]
        _consider_measurements(own, facts, advice)
        if include_unsuitable or not advice.obstacles:
            shortfall = np.nan_to_num(own["shortfall"], nan=1)
            standing = (
                len(advice.obstacles),
                shortfall,
                -n_questions[info.key],
                len(advice.cautions),
                -own["precision"],
            )
            row = {
                "key": info.key,
                "category": CATEGORY_NAMES[info.category],
                "suitable": not advice.obstacles,
                "reason": _sentence(advice.obstacles or advice.reasons),
                "caution": "" if advice.obstacles else _sentence(advice.cautions),
                "arguments": advice.arguments,
                "average_precision": own["precision"],
                "true_genes_called": own["called"],
                "fdr": own["fdr"],
            }
            rows.append(((list(CATEGORY_NAMES).index(info.category), *standing), row))
    columns = [
        "key",
        "category",
        "suitable",
        "reason",
        "caution",
        "arguments",
        "average_precision",
        "true_genes_called",
        "fdr",
    ]
    table = pd.DataFrame([row for _, row in sorted(rows, key=lambda pair: pair[0])], columns=columns).set_index("key")
    table.attrs["data"] = asdict(facts)
    return table


def _measurements(technology: str) -> pd.DataFrame:
    """By category and method. ``shortfall`` is the gap to the best average precision, or 0 if chance explains it."""
    table = pd.read_csv(Path(__file__).with_name("measured.csv"))
    table = table[table["technology"] == technology].set_index(["category", "method"])
    gap = table.groupby("category")["precision"].transform("max") - table["precision"]
    return table.assign(shortfall=gap.where(gap > 2 * table["precision_error"], 0))


def _sentence(phrases: list[str]) -> str:
    text = "; ".join(phrases)
    return text and f"{text[0].upper()}{text[1:]}."


def _read_facts(layout: Spots, n_jobs: int) -> _Facts:
    study = read_study(layout, Needs(), seed=0, n_jobs=n_jobs)
    is_counts = study.matrix.summary.is_counts
    count_layers = [] if is_counts else layers_with_counts(layout.table)
    if not is_counts:
        # Depth and sparsity are those of the counts; scaled values show neither.
        selection = replace(layout.selection, layer=count_layers[0]) if count_layers else layout.selection
        study = read_study(replace(layout, selection=selection), Needs(prefers_counts=True), seed=0, n_jobs=n_jobs)
    pieces = [piece for piece in study.pieces if piece.section.n_spots]
    largest = max((piece.section for piece in pieces), key=lambda section: section.n_spots)
    array = find_array(largest.coords, largest.array_positions)
    is_coarse = array is not None and array.n_sites <= _MOST_ARRAY_SPOTS
    images = (read_image(layout, piece.library, piece.section.rows, max_side=64) for piece in pieces)
    if array is None:
        technology = "Xenium" if study.roles.control.any() or len(study.genes) <= _LARGEST_PANEL else "Slide-seq"
    else:
        technology = "Visium" if is_coarse else "Visium HD"
    return _Facts(
        technology=technology,
        n_sections=len(pieces),
        n_spots=largest.n_spots,
        n_dims=max(piece.section.coords.shape[1] for piece in pieces),
        arrangement="scattered" if array is None else array.kind,
        resolution="spots of several cells" if is_coarse else "cells or beads" if array is None else "fine bins",
        share_nonzero=float(largest.n_detected.mean() / max((~study.roles.control).sum(), 1)),
        is_counts=is_counts,
        counts_recoverable=largest.is_counts and not (is_counts or count_layers),
        count_layers=count_layers,
        depth_variation=max(_depth_variation(piece.section) for piece in pieces),
        has_image=all(image is not None for image in images),
        labels=_labels(layout),
    )


def _depth_variation(section: Section) -> float:
    """The standard deviation of the part of log depth that neighbours share; 0 if chance explains it."""
    depth = (
        np.log(section.depth if section.totals is None else section.totals)
        if section.is_counts
        else np.log1p(section.n_detected)
    )
    depth = depth - depth.mean()
    # Spots are ordered along a space-filling curve, so consecutive ones are neighbours.
    shared = depth[1:] @ depth[:-1] / len(depth)
    return float(np.sqrt(shared)) if shared > 3 * depth.var() / np.sqrt(len(depth)) else 0.0


def _labels(layout: Spots) -> dict[str, str]:
    table, labels = layout.table, {}
    columns = [name for name in table.obs.columns if name != layout.library_key and table.obs[name].dtype.kind != "f"]
    for category, forms in _LABEL_NAMES.items():
        names = [*table.obsm, *columns] if category == "cell_type" else columns
        usual = (name for form in forms for name in names if re.fullmatch(form, str(name).lower()))
        varied = (name for name in usual if name in table.obsm or len(pd.unique(np.asarray(table.obs[name]))) > 1)
        if (name := getattr(layout.selection, str(QUESTIONS[category].argument)) or next(varied, None)) is not None:
            labels[str(category)] = name
    return labels


def _advise(method: type[Method], facts: _Facts) -> _Advice:
    advice = _Advice(reasons=[_FAMILY_REASONS[method.info.family]])
    for consider in (_consider_input, _consider_values, _consider_geometry, _consider_output):
        consider(method, facts, advice)
    return advice


def _consider_measurements(measured: pd.Series, facts: _Facts, advice: _Advice) -> None:
    tissue = f"on simulated {facts.technology} tissue"
    if measured["shortfall"] == 0:
        advice.reasons.insert(0, f"ranks genes as well as any method {tissue}")
    elif measured["shortfall"] > 0:
        best = measured["precision"] + measured["shortfall"]
        advice.cautions.append(
            f"ranks genes less well than the best {tissue} ({measured['precision']:.2f} against {best:.2f})"
        )
    if measured["fdr"] - 2 * measured["fdr_error"] > _TOLERABLE_FDR:
        advice.cautions.append(f"{measured['fdr']:.0%} of its calls were false {tissue}")


def _consider_input(method: type[Method], facts: _Facts, advice: _Advice) -> None:
    if (argument := QUESTIONS[method.info.category].argument) is not None:
        if method.info.category in facts.labels:
            advice.arguments[argument] = facts.labels[method.info.category]
        else:
            advice.obstacles.append(f"needs {argument}")
    if method().needs_histology:
        if facts.has_image:
            advice.reasons.append("uses the tissue image")
            advice.cautions.append("finds only patterns that show in the image")
        else:
            advice.obstacles.append("needs a tissue image")


def _consider_values(method: type[Method], facts: _Facts, advice: _Advice) -> None:
    info = method.info
    has_counts = facts.is_counts or bool(facts.count_layers) or (facts.counts_recoverable and info.prefers_counts)
    if facts.count_layers:
        advice.arguments["layer"] = facts.count_layers[0]
    if info.needs_counts and not has_counts:
        advice.obstacles.append("needs raw counts")
    elif info.needs_counts and facts.share_nonzero < _SPARSE:
        advice.reasons.append("models counts, which are sparse here")
    if not facts.has_uneven_depth:
        return
    if not has_counts:
        advice.cautions.append("depth is uneven and may linger in normalised values")
    elif info.adjusts_depth and not info.depth_lingers:
        advice.reasons.append("allows for the uneven depth")
    else:
        advice.cautions.append("its score follows the uneven depth, though its calls allow for it")


def _consider_geometry(method: type[Method], facts: _Facts, advice: _Advice) -> None:
    info = method.info
    if info.max_spots is not None and facts.n_spots > info.max_spots:
        advice.obstacles.append(f"takes at most {info.max_spots:,} spots in a section, not {facts.n_spots:,}")
    elif facts.n_spots < info.min_spots:
        advice.obstacles.append(f"needs at least {info.min_spots} spots")
    elif facts.n_spots > (most := getattr(method, "max_sites", facts.n_spots)):
        advice.cautions.append(f"pools the {facts.n_spots:,} spots into {most:,}, and so loses the finest patterns")
    elif facts.n_spots > _LARGE_SECTION and (
        info.max_spots is not None or info.default_perms or info.test == "Bayesian"
    ):
        advice.cautions.append(f"is slow on {facts.n_spots:,} spots")
    if facts.n_dims == 3:
        if info.three_d:
            advice.reasons.append("uses all three axes")
        else:
            advice.obstacles.append("cannot use a third axis")
    if info.lattice and facts.arrangement == "scattered":
        advice.cautions.append(f"bins the {facts.resolution}, and so loses the finest patterns")
    elif info.lattice:
        advice.reasons.append(f"works on the {facts.arrangement} lattice")
    if not info.rotation_invariant:
        advice.cautions.append("depends on how the slide is turned")


def _consider_output(method: type[Method], facts: _Facts, advice: _Advice) -> None:
    info = method.info
    if info.pvalues or info.default_perms:
        advice.reasons.append(
            "gives p-values" + f", joined over the {facts.n_sections} sections" * (facts.n_sections > 1)
        )
    else:
        advice.cautions.append("gives no p-values" + " without n_perms" * method.can_shuffle())
    if info.effect is None:
        advice.cautions.append("gives no effect size")
    if info.covariates:
        advice.reasons.append("takes covariates")
