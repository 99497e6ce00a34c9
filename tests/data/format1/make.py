"""Run with svgenes 0.1.0 installed, this wrote the files beside it. They must never be written again."""

import gzip
import json
import shutil
import tempfile
from pathlib import Path

import anndata as ad
import numpy as np

import svgenes as svg
from tissues import planted

HERE = Path(__file__).parent
sections = [planted(side=10, n_genes=14, seed=seed) for seed in range(4)]
study = ad.concat(sections, label="section", index_unique="-")
study.obs["arm"] = np.where(study.obs["section"].isin(["0", "1"]), "a", "b")
study.obsm = {"spatial": study.obsm["spatial"]}
svg.tl.detect(study, "sparkx", key_added="named")
svg.tl.consensus(study, ["named", "moran"])
svg.tl.detect(study)
svg.tl.detect(study, cell_type_key="cell_type")
svg.tl.domain_markers(study, 2)
svg.tl.boundary_genes(study, "domain", min_contact=3)
svg.tl.domains(study, 2, key_added="drawn")
svg.tl.compare(study, condition_key="arm")
svg.tl.modules(study, min_genes=2)
svg.tl.negative_control(study, "sparkx", nulls="shuffled")

expected = {}
for key, run in study.uns["svg"].items():
    for by in ("gene", "group", "library", "library_group", "condition"):
        if by.replace("library", "librarie", by == "library") + "s" in run:
            expected[f"{key}/{by}"] = svg.get.results(study, key, by=by).to_csv(float_format="%.6g")
expected["multiscale/gene/3"] = svg.get.results(study, "multiscale", min_sections=3).to_csv(float_format="%.6g")
(HERE / "tables.json.gz").write_bytes(gzip.compress(json.dumps(expected).encode()))

with tempfile.TemporaryDirectory() as folder:
    study.write_h5ad(f"{folder}/study.h5ad")
    study.uns["svg"] = {key: study.uns["svg"][key] for key in ("multiscale", "drawn")}
    study.write_zarr(f"{folder}/study.zarr")
    shutil.make_archive(HERE / "study", "xztar", folder)
