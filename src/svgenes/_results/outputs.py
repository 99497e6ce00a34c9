"""Results with a value per spot or per gene, as they are written to ``obs``, ``var`` and ``obsm``."""

from collections.abc import Mapping
from hashlib import blake2b
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from svgenes._read.annotations import column, read_labels
from svgenes._results.run import Run
from svgenes._results.store import stored_runs


def partition_digest(labels: pd.Categorical | pd.Series) -> str:
    """Identifies how labels divide the spots, whatever the labels are called."""
    return blake2b(pd.factorize(labels)[0].astype(np.int32).tobytes(), digest_size=8).hexdigest()


def _drawing_params(table: AnnData) -> list[Mapping[str, Any]]:
    return [entry["params"] for entry in stored_runs(table).values() if "labels_digest" in entry["params"]]


def drawn_digests(table: AnnData) -> list[str]:
    """Every division of the spots that was drawn from this table's counts, also by runs that were replaced since."""
    digests = set()
    for params in _drawing_params(table):
        earlier = params.get("earlier_digests")
        digests |= {params["labels_digest"], *(() if earlier is None else map(str, earlier))}
    return sorted(digests)


def refuse_drawn_labels(table: AnnData, name: object) -> None:
    """Refuse to test domains that were drawn from this table's own counts, also if copied or renamed since."""
    if not (drawn := _drawing_params(table)) or not isinstance(name, str) or name not in table.obs.columns:
        return
    # With the same spots the digest tells whether the column was replaced; after subsetting, only the name does.
    is_subset = any(name == params["obs_key"] and params["spots_digest"] != spots_digest(table) for params in drawn)
    if is_subset or partition_digest(column(table, name, "domain_key")) in drawn_digests(table):
        raise ValueError(
            f"obs[{name!r}] was drawn from these same counts, so testing it would make markers out of noise. "
            "Use svg.tl.domain_markers, which finds domains and tests them on separate counts."
        )


def refuse_changed_labels(table: AnnData, run: Run) -> None:
    """Refuse to pair a run's groups with labels that are no longer the ones it tested."""
    params, name = run.params, run.info.groups_from
    if name is None or name not in table.obs.columns:
        return
    redrawn = params.get("spots_digest") == spots_digest(table) and params["labels_digest"] != partition_digest(
        column(table, name, "labels")
    )
    tested, present = set(run.tables["groups"]["group"].cat.categories), set(read_labels(table, name, "labels").names)
    if redrawn or (tested - present and present - tested):
        raise ValueError(f"obs[{name!r}] has changed since this run, so its groups no longer match. Run it again.")


def spots_digest(table: AnnData) -> str:
    """Identifies the table's spots and their order, from a sample of their names."""
    names = table.obs_names[:: -(-table.n_obs // 1000)]
    return blake2b(repr([table.n_obs, *map(str, names)]).encode(), digest_size=8).hexdigest()
