"""A simulation's spots and genes before any pattern is planted: invented, or copied from a real tissue."""

from dataclasses import dataclass
from typing import get_args

import numpy as np
import pandas as pd
from anndata import AnnData

from svgenes._checks import require_choice
from svgenes._read.derived_tables import spots_only
from svgenes._read.layout import read_layout
from svgenes._read.needs import Needs
from svgenes._read.selection import Data, Selection
from svgenes._read.study import read_study
from svgenes._types import FloatArray, IntArray
from svgenes.datasets._patterns import Patterns
from svgenes.datasets._template import Template
from svgenes.datasets._tissue import (
    Arrangement,
    Sites,
    draw_depth,
    draw_domains,
    draw_outline,
    draw_proportions,
    lay_spots,
    sites_of,
)

_NOISY_SHARE = 0.2


@dataclass(frozen=True, kw_only=True, eq=False)
class Scaffold:
    """All that a simulation needs besides its patterns."""

    adata: AnnData
    sites: Sites
    #: A label per site.
    domains: IntArray
    depth: FloatArray
    #: Sections x genes: counts per unit of depth.
    means: FloatArray
    dispersion: FloatArray
    #: The genes that get a pattern.
    spatial: IntArray
    fitted: Patterns | None = None

    @property
    def n_sections(self) -> int:
        """The number of sections."""
        return len(self.means)

    @property
    def section(self) -> IntArray:
        """Each spot's section."""
        return self.sites.section[self.sites.of_spot]


def invented_scaffold(
    n_genes: int,
    spatial_fraction: float,
    n_domains: int,
    rng: np.random.Generator,
    *,
    n_sections: int,
    n_spots: int = 2000,
    layout: Arrangement = "hexagonal",
    n_dims: int = 2,
    mean_count: float | None = None,
    depth_variation: float = 0.35,
) -> Scaffold:
    """Draw an outline, and the spots, depths and genes within it."""
    require_choice("layout", layout, get_args(Arrangement))
    require_choice("n_dims", n_dims, (2, 3))
    outline = draw_outline(rng)
    laid = [lay_spots(n_spots, n_dims, layout, outline, rng) for _ in range(n_sections)]
    section = np.repeat(np.arange(n_sections), n_spots)
    obs = pd.DataFrame(index=numbered("spot", len(section)))
    if n_sections > 1:
        obs["section"] = pd.Categorical.from_codes(section, numbered("section ", n_sections, start=1))
    if array_positions := [positions for _, positions in laid if positions is not None]:
        obs["array_row"], obs["array_col"] = np.vstack(array_positions).T
    coords = np.vstack([coords for coords, _ in laid])
    sites = sites_of(coords, section)
    domains = draw_domains(sites.places, n_domains, rng)

    spatial = rng.permutation(n_genes)[: round(spatial_fraction * n_genes)]
    means = np.exp(np.clip(rng.normal(size=n_genes), -2.5, 2))
    means *= (mean_count or np.clip(1.5 * np.sqrt(4000 / n_spots), 0.1, 1.5)) / means.mean()
    # Real tissues hold bursty genes without any pattern, which a ranking by variance puts first.
    is_noisy = rng.random(n_genes) < _NOISY_SHARE
    is_noisy[spatial] = False
    return Scaffold(
        adata=AnnData(obs=obs, var=pd.DataFrame(index=numbered("gene", n_genes)), obsm={"spatial": coords}),
        sites=sites,
        domains=domains,
        depth=draw_depth(sites, domains, depth_variation, rng),
        means=np.tile(means, (n_sections, 1)),
        dispersion=np.where(is_noisy, rng.uniform(1, 4, n_genes), rng.lognormal(np.log(0.1), 0.5, n_genes)),
        spatial=spatial,
    )


def copied_scaffold(
    data: Data,
    selection: Selection,
    n_genes: int | None,
    spatial_fraction: float,
    keeps_patterns: bool,
    n_domains: int,
    rng: np.random.Generator,
    n_jobs: int,
) -> Scaffold:
    """Take the spots, depths and genes of real counts, and their fitted patterns if ``keeps_patterns``."""
    layout = read_layout(data, selection)
    if n_genes is not None and n_genes > layout.table.n_vars:
        raise ValueError(f"n_genes={n_genes} is more than the template's {layout.table.n_vars}.")
    template = Template(read_study(layout, Needs(counts_for="A template"), seed=0, n_jobs=n_jobs), n_jobs)
    genes = np.sort(rng.permutation(layout.table.n_vars)[:n_genes])
    means, dispersion, explained = template.describe(genes)
    adata = spots_only(layout, template.rows, genes)
    if (control := template.study.roles.control[genes]).any():
        adata.var["control_probe"] = control

    n_spatial = round(spatial_fraction * len(genes))
    eligible = np.flatnonzero(~control & (explained > 0 if keeps_patterns else means.any(axis=0)))
    if keeps_patterns:
        # Half of the best, so that flat genes as abundant as the spatial ones remain.
        eligible = eligible[np.argsort(-explained[eligible])[: 2 * n_spatial]]
    spatial = rng.permutation(eligible)[:n_spatial]
    spatial = np.sort(spatial) if keeps_patterns else spatial
    scale = template.depth.mean()
    return Scaffold(
        adata=adata,
        sites=template.sites,
        domains=draw_domains(template.sites.places, n_domains, rng),
        depth=template.depth / scale,
        means=means * scale,
        dispersion=dispersion,
        spatial=spatial,
        fitted=template.patterns(genes[spatial]) if keeps_patterns else None,
    )


def add_anatomy(tissue: Scaffold, n_cell_types: int, rng: np.random.Generator, *, single_cells: bool) -> None:
    """Write each spot's domain and cell types into the table."""
    adata, domains = tissue.adata, tissue.domains[tissue.sites.of_spot]
    proportions = draw_proportions(domains, n_cell_types, rng, single_cells=single_cells)
    types = numbered("type ", n_cell_types, start=1)
    adata.obs["domain"] = pd.Categorical.from_codes(domains, numbered("domain ", domains.max() + 1, start=1))
    adata.obs["cell_type"] = pd.Categorical.from_codes(proportions.argmax(axis=1), types)
    adata.obsm["proportions"] = pd.DataFrame(proportions, adata.obs_names, types)


def numbered(prefix: str, count: int, start: int = 0) -> pd.Index:
    """Names that count up from ``start``."""
    return pd.Index([f"{prefix}{number}" for number in range(start, start + count)], dtype=object)
