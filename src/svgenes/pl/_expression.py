"""Genes' values as the maps draw them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from svgenes._call.reading import features_of, normalised_values
from svgenes._matrix.matrix import read_gene_columns
from svgenes._read.features import read_features
from svgenes._read.layout import Spots
from svgenes._read.named import named_positions
from svgenes._results.run import Run
from svgenes._types import FloatArray


def read_expression(
    spots: Spots, positions: Sequence[int], *, normalize: bool = True, run: Run | None = None
) -> tuple[FloatArray, str]:
    """Rows of the table x genes, or x the features of ``run``, and their unit."""
    table, columns = spots.table, np.array(positions)
    if run is not None and not run.info.of_genes:
        features, names = features_of(run), run.tables["genes"].index[columns]
        spots = replace(spots, selection=replace(spots.selection, features=features))
        return normalised_values(spots, named_positions(table, read_features(table, features).names, names, None))
    if normalize:
        return normalised_values(spots, columns)
    return np.asfortranarray(read_gene_columns(table, spots.selection.layer, columns), float), "expression"
