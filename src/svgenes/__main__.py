"""The command line: ``report``, ``detect`` and ``demo``."""

import argparse
import atexit
import gc
import logging
import signal
import sys
from ast import literal_eval
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import svgenes as svg
from svgenes._runtime.messages import logger

if TYPE_CHECKING:
    from svgenes._read.selection import Data

_TEXT_ARGUMENTS = (
    *("layer", "spatial_key", "table_key", "coordinate_system", "mask_var", "mask_obs", "size_factors"),
    *("connectivity_key", "cell_type_key", "domain_key", "within", "library_key", "key_added"),
)
_NUMBER_ARGUMENTS = {"fdr": float, "min_effect": float, "n_top_genes": int, "n_perms": int, "rng": int, "n_jobs": int}
_REPORT_ARGUMENTS = {
    "library_key": "the column of sections",
    "cell_type_key": "the column of cell types, or the obsm entry of their proportions",
    "domain_key": "a column of regions, to use in place of drawn domains",
    "along": "a numeric column, such as a distance, along which to look for gradients",
    "condition_key": "the column of conditions to compare",
    "donor_key": "the column of donors, where one gave several sections",
    "layer": "the layer that holds the counts",
    "mask_obs": "a true-or-false column of the spots to use",
    "spatial_key": "the obsm entry that holds the positions",
    "table_key": "the table of a SpatialData",
    "coordinate_system": "the coordinate system of a SpatialData",
}
_FIGURES = (".png", ".pdf", ".svg", ".jpg")
_SHOWN_COLUMNS = ["rank", "score", "padj", "effect", "significant"]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="svgenes", description="Find spatially variable genes.")
    parser.add_argument("--version", action="version", version=svg.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    report = commands.add_parser("report", help="analyse a folder or file, and write one page and a workbook")
    _add_input(report)
    report.add_argument("--output", type=Path, help="an .html file; default: INPUT_report.html in this folder")
    report.add_argument("--force", action="store_true", help="replace a report that exists")
    arguments = report.add_argument_group("what the data hold", argument_default=argparse.SUPPRESS)
    for name, text in _REPORT_ARGUMENTS.items():
        arguments.add_argument(f"--{name.replace('_', '-')}", metavar="NAME", help=text)
    arguments.add_argument(
        "--n-domains", type=int, metavar="NUMBER", help="how many domains; by default the data decide"
    )
    report.set_defaults(run=_report)

    demo = commands.add_parser("demo", help="simulate a tissue, find its genes and draw them")
    demo.add_argument("--figure", type=Path, default=Path("svgenes_demo.png"), help="default: %(default)s")
    demo.set_defaults(run=_demo)

    detect = commands.add_parser("detect", help="find the genes of a folder or file, and write a table and a figure")
    _add_input(detect)
    detect.add_argument("--method", default="multiscale", help="default: %(default)s")
    detect.add_argument("--table", type=Path, help="a .csv or .tsv; default: INPUT_METHOD.csv in this folder")
    detect.add_argument("--figure", type=Path, help="a .png, .pdf or .svg; default: INPUT_METHOD.png in this folder")
    detect.add_argument("--output", type=Path, help="also write an annotated copy, as .h5ad or .zarr")
    detect.add_argument("--force", action="store_true", help="replace a table or figure that exists")
    arguments = detect.add_argument_group("arguments of svg.tl.detect", argument_default=argparse.SUPPRESS)
    for name, kind in (dict.fromkeys(_TEXT_ARGUMENTS, str) | _NUMBER_ARGUMENTS).items():
        arguments.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar="NAME" if kind is str else "NUMBER")
    arguments.add_argument("--covariates", nargs="+", metavar="NAME")
    arguments.add_argument(
        "--option",
        type=_option,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a method's option, or any argument as a Python value: n_neighbors=15, library_key=False",
    )
    detect.set_defaults(run=_detect)
    return parser


def _add_input(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "input", type=Path, help="an instrument's folder, an .h5ad or .zarr, or a table; never changed"
    )
    command.add_argument("--positions", type=Path, metavar="TABLE", help="the positions, for a plain table of counts")
    command.add_argument("--bin-size", type=float, metavar="NUMBER", help="for Visium HD, Stereo-seq or molecules")


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    try:
        return name, literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def _demo(args: argparse.Namespace) -> None:
    from svgenes.io._destination import check_destination

    check_destination(args.figure, _FIGURES)
    adata = svg.datasets.simulate()
    svg.tl.detect(adata)
    print(f"A simulated tissue of {adata.n_obs:,} spots, with {adata.var['is_spatial'].sum()} planted genes.")
    _summarise(adata, None)
    print(f"{(adata.var['spatially_variable'] & adata.var['is_spatial']).sum()} of the calls are planted genes.")
    _draw(adata, None, args.figure)


def _report(args: argparse.Namespace) -> None:
    from matplotlib import pyplot as plt

    from svgenes._first_look import first_look

    page = args.output or Path(f"{_stem(args.input)}_report.html")
    _check_output(page, args, (".html", ".htm"), may_exist=args.force)
    _check_output(page.with_suffix(".xlsx"), args, (".xlsx",), may_exist=args.force)
    data = _read(args)
    given = {name: value for name, value in vars(args).items() if name in {*_REPORT_ARGUMENTS, "n_domains"}}
    notes = first_look(data, given)
    plt.switch_backend("agg")
    title = f"Spatially variable genes in {_stem(args.input)}"
    svg.pl.report(data, page, title=title, notes=notes, overwrite=args.force, table_key=given.get("table_key"))
    print(f"Wrote {page} and {page.with_suffix('.xlsx')}")


def _detect(args: argparse.Namespace) -> None:
    from svgenes.get._top import reading_once
    from svgenes.io._containers import write_container
    from svgenes.io._spreadsheets import write_delimited

    names = {*_TEXT_ARGUMENTS, *_NUMBER_ARGUMENTS, "covariates"}
    given = {name: value for name, value in vars(args).items() if name in names} | dict(args.option)
    question = [name.removesuffix("_key") for name in ("cell_type_key", "domain_key", "within") if name in given]
    stem = "_".join([_stem(args.input), args.method, *question])
    table, figure = args.table or Path(f"{stem}.csv"), args.figure or Path(f"{stem}.png")
    _check_output(table, args, (".csv", ".tsv"), may_exist=args.force)
    _check_output(figure, args, _FIGURES, may_exist=args.force)
    if args.output:
        _check_output(args.output, args, (".h5ad", ".zarr"), may_exist=False)
    data = _read(args)

    table_key = given.get("table_key")
    svg.tl.detect(data, args.method, copy=False, **given)
    results = svg.get.results(data, table_key=table_key).reset_index()
    if "group" in results:
        results = svg.get.results(data, by="group", table_key=table_key)
    with reading_once():
        _summarise(data, table_key)
        write_delimited(results, table)
        print(f"Wrote {table}")
        if args.output:
            write_container(data, args.output, table_key)
            print(f"Wrote {args.output}")
        _draw(data, table_key, figure)


def _stem(path: Path) -> str:
    """The input's name, for the files that are named after it."""
    path = path.resolve()
    return Path(path.name.removesuffix(".gz")).stem if path.is_file() else path.name.removesuffix(".zarr")


def _check_output(path: Path, args: argparse.Namespace, suffixes: Sequence[str], *, may_exist: bool) -> None:
    """Refuse, before any work, a path that would change the input or replace a file unasked, or cannot be written."""
    from svgenes.io._containers import is_zarr
    from svgenes.io._destination import check_destination

    for source in filter(None, (args.input, args.positions)):
        # A new file may go into an instrument's folder, but none of the tables and images there may be replaced.
        may_be_input = is_zarr(source) or (path.exists() and path.suffix.lower() not in (".html", ".xlsx"))
        is_inside = path.resolve().is_relative_to(source.resolve()) and may_be_input
        if is_inside or (path.exists() and source.exists() and path.samefile(source)):
            raise ValueError(f"{path} would change the input; choose another name.")
    check_destination(path, suffixes)
    if path.exists() and not may_exist:
        raise FileExistsError(
            f"{path} exists; choose another name. --force replaces a table, figure or report, never data."
        )


def _read(args: argparse.Namespace) -> "Data":
    from svgenes.io._read import read_data

    return read_data(args.input, positions=args.positions, bin_size=args.bin_size, lazily=True)


def _summarise(data: "Data", table_key: str | None) -> None:
    results = svg.get.results(data, table_key=table_key)
    shown = svg.get.top(data, table_key=table_key)
    print("Strong genes, each with a pattern of its own:" if len(shown) else "The best genes:")
    shown = shown if len(shown) else results.head(10)
    print(shown[_SHOWN_COLUMNS].dropna(axis=1, how="all").to_string(float_format="{:.3g}".format))
    print(f"{results['significant'].sum():,} of {(results['status'] == 'ok').sum():,} tested genes are significant.")


def _draw(data: "Data", table_key: str | None, path: Path) -> None:
    from matplotlib import pyplot as plt

    from svgenes.io._destination import replacing

    plt.switch_backend("agg")
    svg.pl.genes(data, table_key=table_key, show=False)
    with replacing(path) as draft:
        plt.gcf().savefig(draft, dpi=150)
    plt.close()
    print(f"Wrote {path}")


def _load_libraries() -> None:
    """The libraries' objects last as long as the program. Searching them for garbage took a quarter of a short run."""
    gc.disable()
    for module in ("svgenes.io._read", "svgenes.tl._detect", "svgenes.pl._genes"):
        import_module(module)
    gc.freeze()
    gc.enable()
    atexit.register(gc.freeze)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return the exit status."""
    args = _parser().parse_args(argv)
    if argv is None:
        # A batch system ends a job in this way, which would otherwise leave the scratch files and drafts behind.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        _load_libraries()
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        """Each step of a report infers the same things about the data."""
        n_said = len(said)
        said.add(record.getMessage())
        return len(said) > n_said

    logger.addFilter(is_new)
    try:
        args.run(args)
    except (ImportError, KeyError, OSError, TypeError, ValueError) as error:
        print(f"svgenes: error: {error.args[0] if isinstance(error, KeyError) else error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        logger.removeFilter(is_new)
    return 0


if __name__ == "__main__":
    sys.exit(main())
