"""Simulated tissues with the layout, the sparsity and the faults of four technologies."""

from typing import Any

from anndata import AnnData

from svgenes.datasets._patterns import DOMAIN, SHAPE_NAMES
from svgenes.datasets._simulate import simulate
from svgenes.methods._base import Category

_TECHNOLOGIES: dict[str, dict[str, Any]] = {
    "Visium": {"n_spots": 1000, "layout": "hexagonal", "mean_count": 1.5, "spillover": 0.1, "proportion_error": 0.3},
    "Visium HD": {"n_spots": 2000, "layout": "square", "mean_count": 0.2, "spillover": 0.2, "proportion_error": 0.3},
    "Slide-seq": {"n_spots": 2000, "layout": "scattered", "mean_count": 0.15, "spillover": 0.2, "depth_variation": 0.6},
    "Xenium": {"n_spots": 2000, "layout": "scattered", "mean_count": 0.8, "spillover": 0.2, "background": 0.05},
}
#: At 1,500 counts of a gene. They are faint enough to tell methods apart.
_STRENGTHS = {"overall": (0.1, 0.5), "cell_type": (0.3, 1.0), "domain": (0.03, 0.3)}


def technology_tissues(category: Category, seed: int, n_jobs: int) -> dict[str, AnnData]:
    """One section for each technology. Patterns are stronger where counts are fewer, so that each is about as hard."""
    tissues = {}
    for number, (name, design) in enumerate(_TECHNOLOGIES.items()):
        gain = (1500 / (design["n_spots"] * design["mean_count"])) ** 0.5
        faint, clear = _STRENGTHS[category]
        tissues[name] = simulate(
            n_genes=500,
            category=category,
            patterns=(*SHAPE_NAMES, DOMAIN) if category == "overall" else None,
            spatial_fraction=0.3,
            strength=(gain * faint, gain * clear),
            rng=seed + number,
            n_jobs=n_jobs,
            **design,
        )
    return tissues
