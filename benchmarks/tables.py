"""Copy the saved results into the manual's pages, so that they can be read as Markdown too.

A page asks for `results/NAME.csv` with the lines `<!-- results: NAME -->` and `<!-- end of results -->`.
With `--check`, nothing is written, and pages that are out of date are an error.
"""

import csv
import re
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
BLOCK = re.compile(r"(<!-- results: (\w+) -->\n).*?(<!-- end of results -->)", re.DOTALL)


def as_markdown(name: str) -> str:
    with (HERE / "results" / f"{name}.csv").open(encoding="utf-8") as file:
        header, *rows = ([re.sub(r"[|*$]", r"\\\g<0>", cell) for cell in row] for row in csv.reader(file))
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def refresh(*, write: bool = True) -> list[Path]:
    """Return the pages that were out of date."""
    stale = []
    for page in sorted((HERE.parent / "docs").rglob("*.md")):
        old = page.read_text("utf-8")
        if (new := BLOCK.sub(lambda block: f"{block[1]}\n{as_markdown(block[2])}\n{block[3]}", old)) != old:
            stale.append(page)
            if write:
                page.write_text(new, "utf-8")
    return stale


if __name__ == "__main__":
    is_check = "--check" in sys.argv
    if (stale := refresh(write=not is_check)) and is_check:
        sys.exit(f"Run `python benchmarks/tables.py`; out of date: {', '.join(page.name for page in stale)}")
