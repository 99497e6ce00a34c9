"""What the name of a column says about its content, however it is spelt."""

import re
from collections.abc import Iterable, Sequence
from typing import Literal

Kind = Literal["sample", "slide", "field", "anatomy", "cluster", "category", "other", "unknown"]

_FILLERS = {"id", "ids", "name", "names", "label", "labels", "number", "num", "no", "nr", "key", "index", "idx", "uuid"}
_FILLERS |= {"numeric", "code", "s"}
#: One piece of tissue. Giotto writes list_ID, scimap imageid, CELLxGENE donor_id and Seurat orig.ident.
_SAMPLES = {"sample", "section", "slice", "specimen", "biopsy", "donor", "patient", "subject", "individual", "mouse"}
_SAMPLES |= {"animal", "embryo", "replicate", "rep", "puck", "image", "img", "bregma", "list", "biosample"}
#: One slide or run, which may hold several pieces.
_SLIDES = {"library", "slide", "batch", "chip", "run", "dataset", "experiment", "origident", "capturearea", "tma"}
_FIELDS = {"fov", "fovs", "field", "tile", "fieldofview"}
_ANATOMY = {"celltype", "celltypes", "cellclass", "subclass", "phenotype", "lineage", "domain", "domains", "layer"}
_ANATOMY |= {"layers", "niche", "follicle", "annotation", "annotations", "anno", "annot", "zone", "compartment"}
_ANATOMY |= {"structure", "islet", "glomerulus", "groundtruth", "neighborhood", "neighbourhood", "ct"}
_CLUSTERS = {"cluster", "clusters", "clustering", "leiden", "louvain", "kmeans", "mclust", "snn", "graphclust"}
#: These may describe cells, or whole samples.
_CATEGORIES = {"type", "subtype", "class", "state", "phase"}
_OTHERS = {"z", "plane", "zplane", "zslice", "zindex", "qc", "quality"}
_OTHERS |= {"flag", "pass", "valid", "keep", "filter", "outlier", "doublet", "n", "count", "counts", "total", "area"}
_OTHERS |= {"volume", "row", "col", "x", "y", "predicted", "segmentation", "split", "fold", "level", "stack"}
_OTHERS |= {"pct", "percent", "fraction", "score"}


def words(name: object) -> list[str]:
    """The words of a name in lower case: ``CenterX_global_px`` has center, x, global and px."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", str(name))]


def squeezed(name: object) -> str:
    """A name without case and separators."""
    return re.sub(r"[\W_]", "", str(name).lower())


def kind_of(name: object) -> Kind:
    """What a column of this name holds."""
    telling = [word for word in words(name) if word not in _FILLERS]
    terms = {*telling, *map("".join, zip(telling, telling[1:]))}
    endings = {"".join(telling[-length:]).removesuffix(end) for length in (1, 2, 3) for end in ("", "id", "name", "s")}
    if str(name).startswith("svg_in_"):  # Polygons of an earlier call.
        return "other"
    if terms & _ANATOMY:
        return "anatomy"
    if terms & _CLUSTERS:
        return "cluster"
    if terms & _OTHERS and "capturearea" not in terms:
        return "other"
    if terms & _CATEGORIES:
        return "category"
    if endings & _FIELDS:
        return "field"
    return "sample" if endings & _SAMPLES else "slide" if endings & _SLIDES else "unknown"


def describe_tissue(labels: Sequence[str]) -> bool:
    """Whether most labels read as cell types, layers, clusters or optical planes, whatever their column is called."""
    pattern = r"\b(cells?|z|plane|layer|domain|cluster|niche|neurons?|stroma)\b|(cyte|blast|phage|thelial)s?\b"
    return 2 * sum(bool(re.search(pattern, " ".join(words(label)))) for label in labels) >= len(labels)


def may_be_anatomy(name: str, labels: Iterable[object]) -> bool:
    """Whether a column of regions names parts of a tissue. Instruments number the regions that they image."""
    is_numbered = (re.search(r"(?i)(^|region|roi|\br)[\W_]*\d+$", str(label)) for label in labels)
    return "region" in words(name) and not all(is_numbered)


def is_usual_for_sections(name: object) -> bool:
    """Whether this is one of the names that mean sections whatever the positions say."""
    return str(name).lower().removesuffix("_id") in {"library", "section", "slice", "slide", "sample", "batch"}
