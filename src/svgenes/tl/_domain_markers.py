"""Domains and their markers, from separate counts."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from svgenes._call.compute import run_on_study
from svgenes._call.request import Request, Seed, seed_from
from svgenes._engine.significance import SignificanceRule
from svgenes._read.annotations import Labels
from svgenes._read.container import target_of
from svgenes._read.layout import Spots, read_layout
from svgenes._read.selection import Data, LibraryKey, Mask, Selection
from svgenes._read.study import Needs, read_study
from svgenes._results.store import Run, check_key, stored_runs, write_run
from svgenes._runtime.progress import with_progress
from svgenes._runtime.threads import count_threads
from svgenes._space.order import spatial_order
from svgenes._tools.holdout import held_out, labels_by_position
from svgenes._types import BoolArray
from svgenes.methods import Method
from svgenes.methods._registry import DEFAULT_METHOD, resolve
from svgenes.tl._domains import DOMAIN_KEY, Clustering, domain_labels, write_domains


def domain_markers(
    data: Data,
    n_domains: int = 4,
    *,
    method: str | Method = DEFAULT_METHOD,
    smoothing: int | None = None,
    layer: str | None = None,
    spatial_key: str = "spatial",
    table_key: str | None = None,
    coordinate_system: str | None = None,
    mask_var: Mask = None,
    mask_obs: Mask = None,
    size_factors: str | None = "auto",
    library_key: LibraryKey = None,
    fdr: float = 0.05,
    min_effect: float | None = None,
    n_top_genes: int | None = None,
    key_added: str | None = None,
    rng: Seed = 0,
    n_jobs: int | None = None,
    copy: bool = False,
    **options: Any,
) -> "Data | None":
    """Find domains and test their markers, without using any count for both.

    The counts are split by spot. Every other spot chooses the genes and draws the domains, as :func:`domains` does.
    The rest take the label of their neighbours, by position alone, and only their counts are tested. Arguments not
    listed are those of :func:`detect`.

    Parameters
    ----------
    data
        An AnnData or a SpatialData.
    n_domains
        The number of domains.
    method
        The domain-marker method that tests the genes.
    smoothing
        As in :func:`domains`.
    mask_var
        The genes to test. Domains are drawn from the detected ones among all genes.
    key_added
        The name of the ``obs`` column and of the run; by default ``"spatial_domain"`` and ``"domain_markers"``.

    Returns
    -------
    None, or the copy. ``obs["spatial_domain"]`` holds the labels; the run and ``var`` are as after
    ``detect(domain_key=...)``.

    Examples
    --------
    >>> import svgenes as svg
    >>> adata = svg.datasets.simulate()
    >>> svg.tl.domain_markers(adata, n_domains=4)
    >>> svg.get.results(adata, by="group")["group"].nunique()
    4
    """
    clustering = Clustering(n_domains, smoothing=smoothing)
    key = None if key_added is None else check_key(key_added)
    selection = Selection.among(locals())
    tested = replace(selection, domain_key=key or DOMAIN_KEY)
    request = Request(resolve(method, "domain", options), tested, SignificanceRule(fdr, min_effect, n_top_genes))
    layout, seed, threads = read_layout(data, selection), seed_from(rng), count_threads(n_jobs)
    request.check_size(layout)
    stored_runs(layout.table)

    def work(advance: Callable[[float], None]) -> tuple[pd.Categorical, Run]:
        testing = _testing_spots(layout)
        drawing = replace(layout, used=layout.used & ~testing, selection=replace(selection, mask_var=None))
        codes, _ = clustering.draw(
            read_study(drawing, Needs(prefers_counts=True), seed=seed, n_jobs=threads), afresh=True
        )
        for part in layout.parts:
            codes[part.rows] = labels_by_position(layout.coords_of(part.rows), codes[part.rows])
        advance(0.7)
        labels = domain_labels(codes)
        names = tuple(labels.categories)
        held = replace(
            layout, used=testing & (codes >= 0), selection=tested, domains=Labels(codes, names), groups=names
        )
        study = read_study(held, request.needs, seed=seed, n_jobs=threads)
        return labels, run_on_study(study, request, lambda share: advance(0.3 * share))

    labels, run = with_progress(work, label="domain_markers", total=1)
    result, table = target_of(data, table_key, copied=copy)
    params = run.params | {"function": "domain_markers", "n_domains": n_domains, "smoothing": smoothing}
    params |= write_domains(table, key or DOMAIN_KEY, labels)
    write_run(table, key or "domain_markers", Run(params, run.tables), var_category="domain")
    return result if copy else None


def _testing_spots(layout: Spots) -> BoolArray:
    testing = np.zeros(layout.table.n_obs, bool)
    for part in layout.parts:
        coords = layout.coords_of(part.rows)
        order = spatial_order(coords)
        testing[part.rows[order]] = held_out(coords[order])
    return testing
