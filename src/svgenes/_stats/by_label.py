"""Each gene's sum over the spots of each label."""

import numpy as np

from svgenes._runtime.jit import kernel
from svgenes._stats.blocks import kernel_arrays
from svgenes._types import Block, FloatArray, IntArray


def label_sums(labels: IntArray, n_labels: int, block: Block) -> FloatArray:
    """Genes x labels. Labels are numbered from 0."""
    sums = np.zeros((block.shape[1], n_labels))
    _add_by_label(*kernel_arrays(block), np.require(labels, np.int32, ["C", "W"]).view(np.uint32), sums)
    return sums


def weighted_label_sums(labels: IntArray, n_labels: int, values: FloatArray, weight: FloatArray) -> FloatArray:
    """Rows x labels, from dense rows x spots whose spots each have a weight."""
    sums = np.zeros((len(values), n_labels))
    values, weight = (np.require(each, float, ["C", "W"]) for each in (values, weight))
    _add_weighted(values, weight, np.require(labels, np.int64, ["C", "W"]).view(np.uint64), sums)
    return sums


@kernel
def _add_weighted(values: FloatArray, weight: FloatArray, labels: IntArray, sums: FloatArray) -> None:
    for row in range(len(sums)):
        for spot in range(len(labels)):
            sums[row, labels[spot]] += values[row, spot] * weight[spot]


@kernel
def _add_by_label(indptr: IntArray, spots: IntArray, values: FloatArray, labels: IntArray, sums: FloatArray) -> None:
    for gene in range(len(sums)):
        for entry in range(indptr[gene], indptr[gene + 1]):
            sums[gene, labels[spots[entry]]] += values[entry]
