"""A run's stored profiles as arrays."""

from typing import NamedTuple

from svgenes._results.run import Run
from svgenes._types import FloatArray, IntArray


class StoredProfiles(NamedTuple):
    """Some genes' curves along an axis."""

    #: One blank name where the run compares no conditions.
    conditions: list[str]
    positions: FloatArray
    #: Conditions x genes x bins.
    means: FloatArray
    errors: FloatArray
    fitted: FloatArray


def profiles_of(run: Run, rows: IntArray) -> StoredProfiles:
    """For these rows of the run's table of genes. The profiles are stored by condition, then gene, then bin."""
    profiles = run.tables["profiles"]
    conditions = list(map(str, profiles["condition"].unique())) if "condition" in profiles else [""]
    positions, means, errors, fitted = (
        profiles[name].to_numpy().reshape(len(conditions), len(run.tables["genes"]), -1)[:, rows].astype(float)
        for name in ("position", "mean", "se", "fitted")
    )
    return StoredProfiles(conditions, positions[0, 0], means, errors, fitted)
