"""The time of the domain tools, each including the detection of its genes. Peers' times are in domain_peers.py."""

import time
from functools import partial

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse

import svgenes as svg
from annotated import count_regions, tuning_sections
from common import real, report


def tiled(adata: ad.AnnData, rows: int, columns: int) -> ad.AnnData:
    """Copies side by side, as one section."""
    coords = adata.obsm["spatial"]
    shifts = np.ptp(coords, axis=0) * np.array(list(np.ndindex(rows, columns)))
    large = ad.AnnData(sparse.vstack([adata.X] * len(shifts), format="csr"), var=adata.var)
    large.obsm["spatial"] = np.vstack([coords + shift for shift in shifts])
    return large


def main() -> None:
    sections, brain = tuning_sections(), real("xenium_mouse_brain")
    cortex = sections["151673"]
    svg.tl.domain_markers(sections["olfactory_bulb"].copy(), "auto")
    calls = [
        (name, "domains", sections[name], partial(svg.tl.domains, n_domains=count_regions(sections[name])))
        for name in ("B1", "starmap_mpfc", "osmfish_cortex", "151673")
    ]
    calls += [
        ("151673", 'domains, method="mixture"', cortex, partial(svg.tl.domains, method="mixture")),
        ("151673", 'domains, n_domains="auto"', cortex, partial(svg.tl.domains, n_domains="auto")),
        ("151673", "domain_markers", cortex, partial(svg.tl.domain_markers, n_domains=7)),
        ("151674", "transfer", sections["151674"], partial(svg.tl.transfer, reference=cortex, label_key="layer")),
        ("four cortex sections", "domains", real("dlpfc_4sections"), svg.tl.domains),
        ("Xenium brain", "domains", brain, partial(svg.tl.domains, n_domains=15)),
        ("28 copies of it", "domains", tiled(brain, 4, 7), partial(svg.tl.domains, n_domains=15, library_key=False)),
    ]
    rows = []
    for name, tool, adata, call in calls:
        fresh = adata.copy()
        wall, cpu = time.perf_counter(), time.process_time()
        call(fresh)
        times = {"seconds": time.perf_counter() - wall, "CPU seconds": time.process_time() - cpu}
        rows.append({"section": name, "call": tool, "spots": f"{adata.n_obs:,}", **times})
    report("domain_speed", pd.DataFrame(rows).round(2))


if __name__ == "__main__":
    main()
