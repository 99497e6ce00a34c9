"""Each gene's mean and centred power sums, which no shuffle of the spots changes."""

from dataclasses import dataclass

import numpy as np

from svgenes._runtime.jit import kernel
from svgenes._stats.blocks import kernel_arrays
from svgenes._types import Block, BoolArray, FloatArray, IntArray

_POWERS = (2, 3, 4, 6)


@dataclass(frozen=True)
class Centred:
    """All that shuffling leaves unchanged of some genes."""

    n_spots: int
    mean: FloatArray
    #: By power, the sum of that power of the gene less its mean.
    power_sums: dict[int, FloatArray]

    @classmethod
    def of(cls, block: Block, offset: FloatArray | float = 0) -> "Centred":
        """Summarise a sparse block, with each gene's ``offset`` added in every spot."""
        starts, _, values = kernel_arrays(block)
        mean, *sums = _sparse_power_sums(starts, values, block.shape[0])
        return cls(block.shape[0], mean + offset, dict(zip(_POWERS, sums)))

    @classmethod
    def of_dense(cls, values: FloatArray) -> "Centred":
        """Summarise a C-ordered array of spots x genes."""
        mean, *sums = _dense_power_sums(values)
        return cls(len(values), mean, dict(zip(_POWERS, sums)))

    @classmethod
    def of_rows(cls, values: FloatArray) -> "Centred":
        """Summarise an array of genes x spots."""
        starts = np.arange(len(values) + 1, dtype=np.uint64) * np.uint64(values.shape[1])
        mean, *sums = _sparse_power_sums(starts, np.require(values, float, ["C", "W"]).ravel(), values.shape[1])
        return cls(values.shape[1], mean, dict(zip(_POWERS, sums)))

    @classmethod
    def joined(cls, parts: "list[Centred]") -> "Centred":
        """The genes of all parts, one after another."""
        sums = {power: np.concatenate([part.power_sums[power] for part in parts]) for power in _POWERS}
        return cls(parts[0].n_spots, np.concatenate([part.mean for part in parts]), sums)

    def column(self, genes: IntArray) -> "Centred":
        """Some of the genes, shaped to broadcast against genes x orders."""
        return Centred(self.n_spots, self.mean[genes, None], {k: v[genes, None] for k, v in self.power_sums.items()})

    @property
    def squares(self) -> FloatArray:
        """The sum of squares, z'z."""
        return self.power_sums[2]

    @property
    def sd(self) -> FloatArray:
        """The sample standard deviation."""
        return np.sqrt(self.squares / (self.n_spots - 1))

    @property
    def kurtosis(self) -> FloatArray:
        """The fourth moment over the squared variance."""
        return self.n_spots * self.power_sums[4] / self.squares**2

    @property
    def is_constant(self) -> BoolArray:
        """Whether the gene varies by rounding errors at most."""
        return self.squares <= 1e-24 * self.n_spots * self.mean**2


@kernel
def _sparse_power_sums(starts: IntArray, values: FloatArray, n_spots: int) -> FloatArray:
    found = np.empty((5, len(starts) - 1))
    for gene in range(len(starts) - 1):
        total = 0.0
        for entry in range(starts[gene], starts[gene + 1]):
            total += values[entry]
        mean = total / n_spots
        second = (n_spots - float(starts[gene + 1] - starts[gene])) * mean * mean
        third, fourth = -second * mean, second * mean * mean
        sixth = fourth * mean * mean
        for entry in range(starts[gene], starts[gene + 1]):
            z = values[entry] - mean
            cube = z * z * z
            second += z * z
            third += cube
            fourth += cube * z
            sixth += cube * cube
        found[0, gene], found[1, gene], found[2, gene] = mean, second, third
        found[3, gene], found[4, gene] = fourth, sixth
    return found


@kernel
def _dense_power_sums(values: FloatArray) -> FloatArray:
    n_spots, n_genes = values.shape
    found = np.zeros((5, n_genes))
    mean, second, third, fourth, sixth = found[0], found[1], found[2], found[3], found[4]
    for spot in range(n_spots):
        for gene in range(n_genes):
            mean[gene] += values[spot, gene] / n_spots
    for spot in range(n_spots):
        for gene in range(n_genes):
            z = values[spot, gene] - mean[gene]
            cube = z * z * z
            second[gene] += z * z
            third[gene] += cube
            fourth[gene] += cube * z
            sixth[gene] += cube * cube
    return found
