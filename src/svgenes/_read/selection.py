"""The arguments that say where a call's data is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from os import PathLike

    from anndata import AnnData
    from pandas import DataFrame
    from spatialdata import SpatialData

Data: TypeAlias = "AnnData | SpatialData"
Mask: TypeAlias = "str | ArrayLike | None"
ValueKind: TypeAlias = Literal["auto", "counts", "intensities", "detections", "log", "residuals"]
FeatureKey: TypeAlias = "str | PathLike[str] | Sequence[str] | Mapping[str, Sequence[str]] | DataFrame | None"
LibraryKey: TypeAlias = str | Literal[False] | None


@dataclass(frozen=True, kw_only=True, eq=False)
class Selection:
    """See :func:`svgenes.tl.detect` for each field."""

    layer: str | None = None
    values: ValueKind = "auto"
    features: FeatureKey = None
    spatial_key: str = "spatial"
    table_key: str | None = None
    coordinate_system: str | None = None
    mask_var: Mask = None
    mask_obs: Mask = None
    size_factors: str | None = "auto"
    covariates: str | Sequence[str] | None = None
    connectivity_key: str | None = None
    cell_type_key: str | None = None
    cell_type: str | None = None
    domain_key: str | None = None
    within: str | None = None
    library_key: LibraryKey = None

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "Selection":
        """The data arguments among a public function's ``locals()``."""
        return cls(**{field.name: arguments[field.name] for field in fields(cls) if field.name in arguments})

    @property
    def covariate_names(self) -> list[str]:
        """The covariates as a list."""
        if self.covariates is None:
            return []
        return [self.covariates] if isinstance(self.covariates, str) else list(self.covariates)
