"""Summing single molecules into square bins."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from anndata import AnnData
from scipy import sparse

from svgenes._checks import require_number
from svgenes._read.container import is_spatialdata
from svgenes._read.coordinates import named_axes
from svgenes._read.vocabulary import squeezed
from svgenes._types import Array, FloatArray, IntArray
from svgenes.io._containers import open_hdf5
from svgenes.io._delimited import TextTable
from svgenes.io._sample import as_names, describe_source, labelled

_GENE_COLUMNS = ("featurename", "target", "genename", "gene", "geneid", "genesymbol", "genes", "feature", "name")
_COUNT_COLUMNS = ("midcount", "midcounts", "umicount", "umicounts", "count", "counts")
#: By the name of x: Xenium, MERSCOPE and CosMx.
_UNITS = {"x_location": "µm", "global_x": "µm", "x_global_px": "pixels"}
#: Xenium's own matrices count only the molecules of at least this quality.
_LEAST_QUALITY = 20
#: The size that is chosen gives a typical molecule this many others in its bin.
_MOLECULES_PER_BIN = 100
_BATCH, _SAMPLE = 4_000_000, 1_000_000


class Molecules(NamedTuple):
    """Some rows of the table."""

    x: FloatArray
    y: FloatArray
    #: Positions in ``Reader.genes``.
    gene: IntArray
    weight: Array


def bin_molecules(molecules: Any, size: float | None = None) -> AnnData:
    """Count single molecules in square bins, for an analysis that does not depend on cell segmentation.

    Files and Dask tables are read in pieces, so memory follows the result and not the table.

    Parameters
    ----------
    molecules
        A table with a row for each molecule: a DataFrame, the path of a Parquet, CSV, GEM or GEF file, the points of a
        SpatialData, or a SpatialData that has one element of points. It needs the columns ``gene``, ``x`` and ``y``,
        or their names in Xenium, CosMx, MERSCOPE or Stereo-seq files. A column ``count`` or ``MIDCount`` says how many
        molecules a row stands for. Where there is a column ``qv``, rows below 20 are left out, as Xenium does.
    size
        The side of a bin, in the unit of the coordinates. By default it is the smallest of 1, 2, 5, 10, 20, ... (or
        0.5, 0.2, ...) at which a typical molecule shares its bin with 100 others.

    Returns
    -------
    An AnnData of the bins that hold any molecule, with their centres in ``obsm["spatial"]`` and their place on the
    grid in ``obs["array_row"]`` and ``obs["array_col"]``. Control probes are kept. A third coordinate is ignored.

    Examples
    --------
    >>> import pandas as pd, svgenes as svg
    >>> molecules = pd.DataFrame({"gene": ["Mbp", "Mbp", "Pcp4"], "x": [1, 4, 12], "y": [2, 3, 2]})
    >>> svg.io.bin_molecules(molecules, size=10).X.toarray().tolist()
    [[2.0, 0.0], [0.0, 1.0]]
    """
    if size is not None:
        require_number("size", size)
    adata, unit, notes = sum_into_bins(molecules, size)
    return describe_source(adata, "Binned molecules", unit, notes)


def sum_into_bins(molecules: Any, size: float | None) -> tuple[AnnData, str | None, list[str]]:
    """The bins, the unit of their positions, and notes for the user, of which the first gives the size."""
    reader = Reader(molecules)
    if size is None:
        # The table is parsed once, and its numbers wait in a scratch file while the size is chosen.
        with TemporaryFile() as scratch:
            n_batches = 0
            for n_batches, batch in enumerate(reader, start=1):  # noqa: B007
                for array in batch:
                    np.save(scratch, array)

            def again() -> Iterator[Molecules]:
                scratch.seek(0)
                return (Molecules(*(np.load(scratch) for _ in Molecules._fields)) for _ in range(n_batches))

            size = _choose_size(again(), reader.n_kept)
            matrix, bins = _count(again(), size)
    else:
        matrix, bins = _count(reader, size)

    by_place, by_name = np.argsort(bins), np.argsort(list(reader.genes))
    row, column = _grid_place(bins[by_place])
    matrix.resize(len(bins), len(reader.genes))
    matrix = matrix[by_place]
    matrix.indices = np.argsort(by_name).astype(matrix.indices.dtype)[matrix.indices]
    matrix.has_sorted_indices = False
    matrix.sort_indices()
    adata = labelled(matrix, [f"{y}_{x}" for y, x in zip(row.tolist(), column.tolist())], sorted(reader.genes))
    adata.obs["array_row"], adata.obs["array_col"] = row - row.min(), column - column.min()
    adata.obsm["spatial"] = (np.c_[column, row] + 0.5) * size
    notes = [f"Molecules were counted in square bins of {size:g} {reader.unit or 'coordinate units'}."]
    notes += [f"{n:,} rows of the table {why} and were left out." for why, n in reader.left_out.items() if n]
    return adata, reader.unit, notes


def holds_molecules(columns: Iterable[str]) -> bool:
    """Whether a table with these columns lists molecules."""
    return any(named_axes(columns)) and _named(columns, _GENE_COLUMNS) is not None


def _named(columns: Iterable[Any], names: Iterable[str]) -> Any:
    by_name = {squeezed(name): name for name in columns}
    return next((by_name[name] for name in names if name in by_name), None)


@dataclass
class Reader:
    """Gives a table's usable molecules in batches, and remembers its genes and what it left out."""

    source: Any
    genes: dict[str, int] = field(default_factory=dict)
    left_out: dict[str, int] = field(default_factory=dict)
    n_kept: int = 0
    unit: str | None = None

    def __iter__(self) -> Iterator[Molecules]:
        for frame in self._frames():
            x, y = frame["x"].to_numpy(float, na_value=np.nan), frame["y"].to_numpy(float, na_value=np.nan)
            codes, names = pd.factorize(frame["gene"])
            weight = frame["count"].to_numpy(np.float32, na_value=np.nan) if "count" in frame else np.ones(len(x), "u1")
            if (weight < 0).any():
                raise ValueError("The table of molecules has negative counts.")
            keep = (codes >= 0) & np.isfinite(x + y + weight)
            self._leave_out("lack a gene, a position or a count", ~keep)
            if "qv" in frame:
                is_poor = keep & (frame["qv"].to_numpy(float, na_value=np.nan) < _LEAST_QUALITY)
                self._leave_out(f"have a quality below {_LEAST_QUALITY}", is_poor)
                keep &= ~is_poor
            numbers = np.array(
                [self.genes.setdefault(name.strip(), len(self.genes)) for name in as_names(names)], np.int32
            )
            if n_kept := int(keep.sum()):
                self.n_kept += n_kept
                yield Molecules(x[keep], y[keep], numbers[codes[keep]], weight[keep])
        if not self.n_kept:
            raise ValueError("The table holds no usable molecules.")

    def _leave_out(self, why: str, rows: Array) -> None:
        self.left_out[why] = self.left_out.get(why, 0) + int(rows.sum())

    def _roles(self, columns: Iterable[Any], gene: str | None = None) -> dict[Any, str]:
        """What each of the needed columns holds."""
        columns = list(columns)
        axes, gene = next(named_axes(columns), []), gene or _named(columns, _GENE_COLUMNS)
        if not axes or gene is None:
            raise ValueError(f"A table of molecules needs the columns gene, x and y, and this has {columns[:20]}.")
        self.unit = _UNITS.get(axes[0])
        roles = {axes[0]: "x", axes[1]: "y", gene: "gene", _named(columns, _COUNT_COLUMNS): "count"}
        return {name: role for name, role in (roles | {_named(columns, ["qv"]): "qv"}).items() if name is not None}

    def _frames(self) -> Iterator[pd.DataFrame]:
        source = self.source
        if is_spatialdata(source):
            if len(source.points) != 1:
                raise ValueError(f"Pass one element of points, as sdata.points[name]; there are {list(source.points)}.")
            (source,) = source.points.values()
        if isinstance(source, str | PathLike):
            yield from self._file_frames(Path(source).expanduser())
        elif isinstance(source, pd.DataFrame):
            roles = self._roles(source.columns)
            for start in range(0, len(source), _BATCH):
                yield source.iloc[start : start + _BATCH][list(roles)].rename(columns=roles)
        elif hasattr(source, "partitions"):
            attrs = getattr(source, "attrs", {}).get("spatialdata_attrs", {})
            roles = self._roles(source.columns, attrs.get("feature_key"))
            for partition in source[list(roles)].partitions:
                yield partition.compute().rename(columns=roles)
        else:
            raise TypeError(f"Expected a table of molecules or the path of one, not {type(source).__name__}.")

    def _file_frames(self, path: Path) -> Iterator[pd.DataFrame]:
        from pyarrow import csv, parquet

        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist.")
        if path.suffix.lower() == ".gef":
            yield from _gef_frames(path)
            return
        try:
            if path.suffix.lower() == ".parquet":
                for part in sorted(path.rglob("*.parquet")) if path.is_dir() else [path]:
                    roles = self._roles(parquet.read_schema(part).names)
                    genes = [name for name, role in roles.items() if role == "gene"]
                    with parquet.ParquetFile(part, read_dictionary=genes, pre_buffer=False) as file:
                        yield from _gathered(file.iter_batches(_BATCH, columns=list(roles)), roles)
                return
            table = TextTable.of(path)
            names = [name or str(number) for number, name in enumerate(table.names)]
            roles = self._roles(names)
            text = pa.dictionary(pa.int32(), pa.string())
            with csv.open_csv(
                path,
                csv.ReadOptions(skip_rows=table.n_skipped, column_names=names, block_size=2**24),
                csv.ParseOptions(delimiter=table.separator),
                csv.ConvertOptions(
                    column_types={name: text if role == "gene" else pa.float64() for name, role in roles.items()},
                    include_columns=list(roles),
                    decimal_point=table.decimal,
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            ) as batches:
                yield from _gathered(batches, roles)
        except (pa.ArrowInvalid, OSError) as error:
            raise ValueError(f"{path} could not be read as a table of molecules: {error}") from None


def _gef_frames(path: Path) -> Iterator[pd.DataFrame]:
    """Stereo-seq's HDF5 file lists (x, y, count) gene by gene, and the row at which each gene starts."""
    with open_hdf5(path) as file:
        if "geneExp/bin1" not in file:
            raise ValueError(f"{path} has no counts for single nanoballs (geneExp/bin1). Use the chip's tissue.gef.")
        genes, rows = file["geneExp/bin1/gene"][:], file["geneExp/bin1/expression"]
        codes, names = pd.factorize(as_names(genes[_named(genes.dtype.names, _GENE_COLUMNS)]))
        for start in range(0, len(rows), _BATCH):
            frame = pd.DataFrame(rows[start : start + _BATCH])
            owners = np.searchsorted(genes["offset"], np.arange(start, start + len(frame)), side="right") - 1
            yield frame.assign(gene=pd.Categorical.from_codes(codes[owners], names))


def _gathered(batches: Iterable[Any], roles: dict[Any, str]) -> Iterator[pd.DataFrame]:
    """Arrow's batches, joined into frames that are large enough to be worth adding to the total."""
    waiting: list[Any] = []
    for batch in batches:
        waiting.append(batch)
        if sum(map(len, waiting)) >= _BATCH:
            yield pa.Table.from_batches(waiting).to_pandas(ignore_metadata=True).rename(columns=roles)
            waiting = []
    if waiting:
        yield pa.Table.from_batches(waiting).to_pandas(ignore_metadata=True).rename(columns=roles)


def _bin_keys(x: FloatArray, y: FloatArray, size: float) -> IntArray:
    """One number for each molecule's bin, which sorts by row and then by column."""
    column, row = np.floor(x / size), np.floor(y / size)
    if max(np.abs(column).max(), np.abs(row).max()) >= 2**31:
        raise ValueError(f"size={size:g} is far too small for coordinates that reach {max(x.max(), y.max()):g}.")
    return (row.astype(np.int64) << 32) + (column.astype(np.int64) + 2**31)


def _grid_place(keys: IntArray) -> tuple[IntArray, IntArray]:
    return keys >> 32, (keys & (2**32 - 1)) - 2**31


def _count(batches: Iterable[Molecules], size: float) -> tuple[Any, IntArray]:
    """Bins x genes, and the bins' keys. Both axes are in order of first appearance."""
    bins = pd.Index([], dtype=np.int64)
    partial_sums: list[Any] = []
    n_genes = 0
    for batch in batches:
        codes, keys = pd.factorize(_bin_keys(batch.x, batch.y, size))
        rows = bins.get_indexer(keys)
        is_new = rows < 0
        rows[is_new] = len(bins) + np.arange(is_new.sum())
        bins, n_genes = bins.append(pd.Index(keys[is_new])), max(n_genes, batch.gene.max() + 1)
        shape = (len(bins), n_genes)
        partial_sums.append(sparse.csr_matrix((batch.weight.astype(np.float32), (rows[codes], batch.gene)), shape))
        # Adding only sums of like size keeps the work near linear in the number of batches.
        while len(partial_sums) > 1 and partial_sums[-2].nnz <= 2 * partial_sums[-1].nnz:
            _add_last_two(partial_sums)
    while len(partial_sums) > 1:
        _add_last_two(partial_sums)
    return partial_sums[0], bins.to_numpy()


def _add_last_two(sums: list[Any]) -> None:
    last = sums.pop()
    sums[-1].resize(last.shape)
    sums[-1] = sums[-1] + last


def _choose_size(batches: Iterable[Molecules], n_rows: int) -> float:
    """The smallest round size at which a typical molecule has enough company, judged from a random sample."""
    rng, share = np.random.default_rng(0), min(1.0, _SAMPLE / n_rows)
    sample = [
        np.stack([array[rows] for array in batch]) for batch in batches for rows in [rng.random(len(batch.x)) < share]
    ]
    x, y, _, weight = np.hstack(sample)
    extent = max(np.ptp(x), np.ptp(y)) or 1.0
    sizes = [digit * 10.0**power for power in np.floor(np.log10(extent)) - np.arange(5, -1, -1) for digit in (1, 2, 5)]
    # However sparse the molecules, at least 10 bins must fit across the tissue for any pattern to show.
    sizes = [size for size in sizes if size <= extent / 10]
    for size in sizes:
        totals = np.bincount(pd.factorize(_bin_keys(x, y, size))[0], weight)
        if (totals @ totals - weight @ weight) / share >= _MOLECULES_PER_BIN * weight.sum():
            break
    return float(f"{size:.1g}")
