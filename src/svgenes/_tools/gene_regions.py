"""Locating many genes in one section: their maps, and a table of their regions."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from svgenes._model.section import Section
from svgenes._space.outlines import Mosaic
from svgenes._tools.hotspots import Ground, Located, locate_gene
from svgenes._types import Block, FloatArray, IntArray

_SPOTS_IN_STRATUM, _MOST_STRATA = 100, 20
REGION_COLUMNS = {
    **{"direction": object, "n_spots": np.int64, "area": float, "x": float, "y": float},
    **{"level": float, "typical_level": float, "fold_change": float, "fdr": float},
}


@dataclass(frozen=True, eq=False)
class RegionFinder:
    """One section, ready for any number of genes."""

    section: Section
    ground: Ground
    #: The sites' positions in the user's frame.
    places: FloatArray
    #: None in three dimensions.
    mosaic: Mosaic | None
    #: For values that are not amounts, and may still carry traces of depth: each spot's class of depth.
    strata: IntArray | None
    alpha: float
    min_fold: float

    @classmethod
    def of(cls, section: Section, coords: FloatArray, depth: float, alpha: float, min_fold: float) -> "RegionFinder":
        """``coords`` are the spots' as the user holds them. Levels will be those of a spot of this ``depth``."""
        exposure = section.depth / depth if section.is_counts else np.ones(section.n_spots)
        ground = Ground.of(section.coords, exposure, is_counts=section.is_counts, seed=section.seed)
        places = ground.sites.centres(coords)
        is_flat = places.shape[1] == 2 or np.ptp(coords[:, 2]) == 0
        return cls(
            section, ground, places, Mosaic.of(places[:, :2]) if is_flat else None, _strata(section), alpha, min_fold
        )

    def find(self, gene: Block, *, with_polygons: bool) -> tuple[Located, pd.DataFrame | None]:
        """Locate a block's one gene. The table has a row for each region, and is None if there is none."""
        ground, sites = self.ground, self.ground.sites
        if self.strata is None:
            values = sites.sums(gene.data, gene.indices)
        else:
            gene = self.section.normalised(gene) if self.section.kind == "log" else gene
            even, weights = _evened(gene.toarray().ravel(), self.strata)
            ground, values = replace(ground, exposure=sites.sums(weights)), sites.sums(weights * even)
        located = locate_gene(ground, values, alpha=self.alpha, min_fold=self.min_fold)
        if not located.calls.any():
            return located, None
        regions = self._described(ground, located, values)
        if with_polygons and self.mosaic is not None:
            regions["geometry"] = self.mosaic.polygons(located.regions)
        return located, regions

    def _described(self, ground: Ground, located: Located, values: FloatArray) -> pd.DataFrame:
        sites = np.flatnonzero(located.regions >= 0)

        def summed(per_site: FloatArray, weights: FloatArray | int = 1) -> FloatArray:
            return np.bincount(located.regions[sites], per_site[sites] * weights)

        sizes, n_spots = ground.sites.sizes[sites], summed(ground.sites.sizes)
        level = summed(values) / summed(ground.exposure)
        return pd.DataFrame(
            {
                "direction": np.where(summed(located.calls) > 0, "high", "low"),
                "n_spots": n_spots.astype(np.int64),
                "area": np.nan if self.mosaic is None else summed(self.mosaic.areas),
                **{name: summed(axis, sizes) / n_spots for name, axis in zip("xyz", self.places.T)},
                "level": level,
                "typical_level": located.typical,
                "fold_change": level / located.typical if ground.is_counts else np.nan,
                "fdr": summed(located.doubt, sizes) / n_spots,
            }
        )


def _strata(section: Section) -> IntArray | None:
    depth = section.n_detected if section.depth_source == "reference" else section.totals
    if section.is_counts or depth is None:
        return None
    n_strata = np.clip(section.n_spots // _SPOTS_IN_STRATUM, 1, _MOST_STRATA)
    borders = np.quantile(depth, np.arange(1, n_strata) / n_strata)
    return np.unique(np.digitize(depth, borders), return_inverse=True)[1]


def _evened(values: FloatArray, strata: IntArray) -> tuple[FloatArray, FloatArray]:
    """The values with one mean in all strata, and weights that follow each stratum's precision."""
    sizes = np.bincount(strata)
    residuals = values - (np.bincount(strata, values) / sizes)[strata]
    variances = np.bincount(strata, residuals**2) / sizes / (residuals.var() or 1)
    return values.mean() + residuals, (1.25 / (variances + 0.25))[strata]
