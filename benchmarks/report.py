"""Time, memory and size of ``svgenes report``, from starting Python, beside ``svgenes detect`` on the same input.

With --million, a simulated section of 1,000,000 cells and 500 genes is measured in place of the real ones.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

from common import DATA, RESULTS, report
from scale import tissue

REAL = {
    "Visium folder, 2,898 spots, 19,465 genes": DATA / "vendor/visium_placenta_spaceranger3",
    "Visium cortex, 3,639 spots, 8,513 genes": DATA / "dlpfc_151673.h5ad",
    "Xenium folder, 36,602 cells, 248 genes": DATA / "vendor/xenium_mouse_brain",
}


def run(command: str, path: Path, folder: str) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak GiB."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "svgenes", command, path], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"svgenes {command} failed on {path}")
    peak = usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak


def measure(name: str, path: Path) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        baseline, *_ = run("detect", path, folder)
        row = dict(zip(("seconds", "cpu_seconds", "peak_gib"), run("report", path, folder)))
        sizes = {f"{file.suffix[1:]}_mb": file.stat().st_size / 1e6 for file in sorted(Path(folder).glob("*_report.*"))}
    return {"input": name, **row, **sizes, "detect_seconds": baseline}


def main() -> None:
    if "--million" in sys.argv:
        with tissue(1_000_000, 500, 50) as path:
            rows = [measure("Simulated, 1,000,000 cells, 500 genes", path)]
    else:
        measure(*next(iter(REAL.items())))  # The first call of an installation compiles.
        rows = [measure(name, path) for name, path in REAL.items()]
    earlier = pd.read_csv(RESULTS / "report.csv").to_dict("records") if (RESULTS / "report.csv").exists() else []
    report("report", pd.DataFrame({row["input"]: row for row in earlier + rows}.values()))


if __name__ == "__main__":
    main()
