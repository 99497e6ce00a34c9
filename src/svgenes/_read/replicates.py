"""The design of a study: which condition and which donor each section belongs to."""

from dataclasses import dataclass

import numpy as np

from svgenes._checks import require_choice
from svgenes._read.layout import Spots
from svgenes._types import IntArray


@dataclass(frozen=True, eq=False)
class Replicates:
    """A replicate is a section or, where donors are named, all of one donor's sections in one condition."""

    #: The reference comes first.
    conditions: tuple[str, ...]
    #: By the name of the section.
    of_section: dict[str, int]
    #: Per replicate, its index into ``conditions``.
    condition: IntArray
    #: Per replicate, its donor, if every donor is in several conditions.
    pairing: IntArray | None


def read_replicates(layout: Spots, condition_key: str, donor_key: str | None, reference: object) -> Replicates:
    """Read and check the design. Sections without a condition are left out."""
    if layout.library_key is None:
        raise ValueError("compare needs several sections, as spots are no replicates. Name them with library_key.")
    condition_of = _label_of_sections(layout, condition_key, "condition_key")
    labels = layout.labels(condition_key, "condition_key").names
    conditions = [label for label in labels if label in condition_of.values()]
    if len(conditions) < 2:
        raise ValueError(f"compare needs at least two conditions, but obs[{condition_key!r}] has {conditions}.")
    if reference is not None:
        require_choice("reference", str(reference), conditions)
        conditions.sort(key=lambda label: label != str(reference))

    donor_of = {section: section for section in condition_of}
    if donor_key is not None:
        donor_of = _label_of_sections(layout, donor_key, "donor_key")
        if unnamed := [section for section in condition_of if section not in donor_of]:
            raise ValueError(f"donor_key={donor_key!r} names no donor for the sections {unnamed}.")
    pairs = {section: (donor_of[section], conditions.index(label)) for section, label in condition_of.items()}
    numbers = {pair: number for number, pair in enumerate(dict.fromkeys(pairs.values()))}
    donors, condition = np.unique([donor for donor, _ in numbers], return_inverse=True)[1], [c for _, c in numbers]
    counts = dict(zip(conditions, np.bincount(condition).tolist()))
    if min(counts.values()) < 2:
        unit = "sections" if donor_key is None else "donors"
        raise ValueError(f"Too few replicates: compare needs at least 2 {unit} in each condition, and has {counts}.")
    of_section = {section: numbers[pair] for section, pair in pairs.items()}
    return Replicates(
        tuple(conditions), of_section, np.array(condition), donors if np.bincount(donors).min() > 1 else None
    )


def _label_of_sections(layout: Spots, key: str, argument: str) -> dict[str, str]:
    labels, found = layout.labels(key, argument), {}
    for part in layout.parts:
        names = [labels.names[code] for code in np.unique(labels.codes[part.rows]) if code >= 0]
        if len(names) > 1:
            raise ValueError(
                f"{argument}={key!r} must be constant within a section, but {part.library!r} has {names[:5]}. "
                "Give each part its own name in the column of library_key."
            )
        if names:
            found[str(part.library)] = names[0]
    return found
