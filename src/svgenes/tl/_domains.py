"""Spatial domains."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from svgenes._call.compute import recorded_selection
from svgenes._call.detected import Detected, detected_genes, read_sections, usable_genes
from svgenes._call.request import Seed, seed_from
from svgenes._checks import require_choice, require_number
from svgenes._read.container import target_of
from svgenes._read.layout import read_layout
from svgenes._read.selection import Data, LibraryKey, Mask, Selection
from svgenes._read.study import Inputs, Needs, read_study
from svgenes._results.outputs import as_labels, drawn_digests, partition_digest, spots_digest, write_labels
from svgenes._results.store import Run, check_key, stored_runs, write_run
from svgenes._runtime.progress import with_progress
from svgenes._runtime.threads import count_threads
from svgenes._tools.domains import mixture_domains
from svgenes._tools.spagcn import spagcn_domains
from svgenes._types import IntArray

DOMAIN_KEY = "spatial_domain"
_SPOTS_PER_DOMAIN = 5


@dataclass(frozen=True)
class Clustering:
    """How domains are drawn; see :func:`domains`."""

    n_domains: int
    method: str = "mixture"
    histology: bool = False
    smoothing: int | None = None

    def __post_init__(self) -> None:
        require_number("n_domains", self.n_domains, above=1, at_most=200, whole=True)
        require_choice("method", self.method, ("mixture", "spagcn"))
        if self.smoothing is not None:
            require_number("smoothing", self.smoothing, above=-1, whole=True)
        if self.histology and self.method != "spagcn":
            raise ValueError("histology=True needs method='spagcn'.")
        if self.smoothing is not None and self.method != "mixture":
            raise ValueError("smoothing applies to method='mixture' only.")

    def draw(self, study: Inputs, *, afresh: bool = False) -> tuple[IntArray, Detected]:
        """Each row's domain, the largest being 0 and an unused row -1; and the genes that drew them."""
        if (n_spots := study.choices["n_spots"]) < _SPOTS_PER_DOMAIN * self.n_domains:
            raise ValueError(f"{n_spots} spots are too few for {self.n_domains} domains.")
        if self.method == "spagcn":
            detected = Detected(usable_genes(study))
            sections, counts = read_sections(study, detected.genes)
            found = spagcn_domains(sections, counts, self.n_domains)
        else:
            detected = detected_genes(study, least=50, most=2000, afresh=afresh)
            sections, counts = read_sections(study, detected.genes)
            found = mixture_domains(sections, counts, self.n_domains, self.smoothing)
        codes = np.full(study.layout.table.n_obs, -1)
        by_size = np.argsort(np.argsort(-np.bincount(found), kind="stable"))
        codes[np.concatenate([section.rows for section in sections])] = by_size[found]
        return codes, detected


def domain_labels(codes: IntArray) -> pd.Categorical:
    """Domains are named as scanpy names clusters."""
    return as_labels(codes, [str(number) for number in range(codes.max() + 1)])


def write_domains(table: AnnData, name: str, labels: pd.Categorical) -> dict[str, Any]:
    """Write the labels, and return the parameters by which ``detect`` will know that they have seen the counts."""
    write_labels(table, "obs", name, labels)
    digests = {"labels_digest": partition_digest(labels), "spots_digest": spots_digest(table)}
    return {"obs_key": name, **digests, "earlier_digests": drawn_digests(table)}


def domains(
    data: Data,
    n_domains: int = 7,
    *,
    method: Literal["mixture", "spagcn"] = "mixture",
    histology: bool = False,
    smoothing: int | None = None,
    layer: str | None = None,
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
    """Divide the tissue into spatial domains.

    Several sections are clustered together, each centred on its own means, so a label means the same in all of them.
    To test the domains' markers, use :func:`domain_markers`. Arguments not listed are those of :func:`detect`.

    Parameters
    ----------
    data
        An AnnData or a SpatialData.
    n_domains
        The number of domains.
    method
        ``"mixture"`` fits a Gaussian mixture to smoothed components of up to 2,000 detected genes, running
        :func:`detect` first if needed. ``"spagcn"`` is SpaGCN's clustering of all genes.
    histology
        Let SpaGCN use the tissue image.
    smoothing
        How often the mixture's components are averaged over neighbours. By default it grows with the spots per domain.
    mask_var
        The genes to use, in place of the detected ones.
    key_added
        The name of the ``obs`` column and of the run; by default ``"spatial_domain"`` and ``"domains"``.

    Returns
    -------
    None, or the copy. ``obs["spatial_domain"]`` holds the labels, ``"0"`` being the largest domain. Masked and empty
    spots have none.

    Examples
    --------
    >>> import svgenes as svg
    >>> adata = svg.datasets.simulate()
    >>> svg.tl.domains(adata, n_domains=4)
    >>> list(adata.obs["spatial_domain"].cat.categories)
    ['0', '1', '2', '3']
    """
    clustering = Clustering(n_domains, method, histology, smoothing)
    key = None if key_added is None else check_key(key_added)
    selection = Selection.among(locals())
    layout, seed = read_layout(data, selection), seed_from(rng)
    stored_runs(layout.table)

    def work(advance: Callable[[float], None]) -> tuple[IntArray, Detected, dict[str, Any]]:
        study = read_study(
            layout, Needs(prefers_counts=True, histology=histology), seed=seed, n_jobs=count_threads(n_jobs)
        )
        advance(0.2)
        return *clustering.draw(study), study.choices

    codes, detected, choices = with_progress(work, label="domains", total=1)
    result, table = target_of(data, table_key, copied=copy)
    detected.write(table)
    params = {"function": "domains", **vars(clustering), "rng": seed, "n_genes": len(detected.genes)}
    params |= recorded_selection(selection) | choices | write_domains(table, key or DOMAIN_KEY, domain_labels(codes))
    write_run(table, key or "domains", Run(params, {}))
    return result if copy else None
