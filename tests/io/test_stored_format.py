"""Files that version 0.1.0 wrote keep giving their tables, and tools build on their runs."""

import gzip
import io
import json
import tarfile
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import svgenes as svg
from svgenes._results.store import read_runs

FROZEN = Path(__file__).parents[1] / "data" / "format1"
TABLES = json.loads(gzip.decompress((FROZEN / "tables.json.gz").read_bytes()))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format1")
    with tarfile.open(FROZEN / "study.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def frozen(folder):
    return ad.read_h5ad(folder / "study.h5ad")


def assert_gives(adata, name):
    key, by, *least = name.split("/")
    found = svg.get.results(adata, key, by=by, min_sections=int(least[0]) if least else None)
    found, expected = (pd.read_csv(io.StringIO(text)) for text in (found.to_csv(), TABLES[name]))
    if least:  # These are computed when they are read, and are ranked as runs are now.
        found, expected = (table.set_index("gene").sort_index()[["pval", "significant"]] for table in (found, expected))
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, rtol=1e-5, atol=0)


def test_every_table_is_as_it_was(frozen):
    for name in TABLES:
        assert_gives(frozen, name)


def test_a_zarr_store_too(folder):
    adata = ad.read_zarr(folder / "study.zarr")
    assert_gives(adata, "multiscale/gene")
    assert_gives(adata, "multiscale/library")


def test_old_runs_say_what_readers_need(frozen):
    infos = {key: run.info for key, run in read_runs(frozen).items()}
    assert {key for key, info in infos.items() if not info.ranks_genes} == {"modules", "negative_control"}
    assert {key: info.groups_from for key, info in infos.items() if info.groups_from} == {
        "multiscale_cell_type": "cell_type",
        "domain_markers": "spatial_domain",
    }
    assert (infos["multiscale"].joins_sections, infos["compare"].joins_sections) == (True, False)
    assert (infos["named"].title, infos["named"].selection.library_key) == ("SPARK-X", "section")
    assert (infos["modules"].wrote["obsm"], infos["drawn"].wrote["obs"]) == (["svg_modules"], ["drawn"])


def test_tools_build_on_old_runs(frozen, monkeypatch):
    monkeypatch.setattr("svgenes.tl._consensus.__version__", "9")
    adata = frozen.copy()
    svg.tl.modules(adata)
    assert adata.uns["svg"]["modules"]["params"]["genes_from"] == "multiscale"
    svg.tl.consensus(adata, ["named", "moran"], key_added="again")
    assert list(adata.uns["svg"]["again"]["params"]["methods"]) == ["named", "moran_2"]
    with pytest.raises(ValueError, match="'named' was made on other"):
        svg.tl.consensus(adata[1:].copy(), ["named", "moran"])
    svg.tl.export_markers(adata, "domain_markers")
    assert adata.uns["rank_genes_groups"]["params"]["groupby"] == "spatial_domain"


def test_old_runs_give_short_lists_and_figures(frozen):
    for key in ("multiscale", "named", "consensus", "multiscale_cell_type", "domain_markers"):
        table = svg.get.results(frozen, key)
        listed = svg.get.top(frozen, 3, key)
        assert 0 < len(listed) <= 3
        assert table.loc[listed.index, "significant"].all()
        maps = np.ravel(svg.pl.genes(frozen, key=key, n_genes=1, library="0", show=False))
        assert maps[0].get_title().split(" · ")[0] == table.index[0]
    for key in ("multiscale", "boundary_genes", "compare"):
        assert np.ravel(svg.pl.volcano(frozen, key, show=False))[0].collections
    assert svg.pl.scales(frozen, library="0", show=False).lines
    assert svg.pl.qq(frozen, show=False).get_title() == "SPARK-X"
    assert svg.pl.modules(frozen, "M1", library="0", show=False).get_title().startswith("M1")
    assert len(svg.pl.domains(frozen, "drawn", show=False)) == len(svg.pl.sections(frozen, show=False)) == 4
    assert len(svg.pl.agreement(frozen, ["named", "multiscale"], show=False)) == 2


def test_old_runs_make_a_whole_report(frozen, tmp_path):
    svg.pl.report(frozen, tmp_path / "old.html")
    page = (tmp_path / "old.html").read_text("utf-8")
    assert "could not be drawn" not in page
    assert "analysed with svgenes 0.1.0" in page
    listed = pd.read_excel(tmp_path / "old.xlsx", "Contents")["run"]
    assert set(listed) >= {key for key, run in frozen.uns["svg"].items() if "genes" in run}


def test_new_runs_are_saved_beside_old_ones(frozen, tmp_path):
    adata = frozen.copy()
    svg.tl.locate(adata)
    assert adata.uns["svg"]["locate"]["params"]["genes_from"] == "multiscale"
    adata.write_h5ad(tmp_path / "both.h5ad")
    assert_gives(ad.read_h5ad(tmp_path / "both.h5ad"), "multiscale/gene")
