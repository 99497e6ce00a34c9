import io
import json
import os
import re
import shutil
import zlib
from base64 import b64decode

import anndata as ad
import numpy as np
import openpyxl
import pandas as pd
import pytest
from PIL import Image

import svgenes as svg
import tissues
from svgenes.__main__ import main
from svgenes.io import _spreadsheets
from svgenes.pl._page import canvas
from vendor_folders import write_xenium

ODD = ["</script><img src=x onerror=alert(1)>", "=1+1", "{{ 7*7 }} & $x_$", "-é\x01"]


def data_of(page):
    return json.loads(re.search(r'<script id="data"[^>]*>(.*?)</script>', page, re.DOTALL)[1])


def unpacked(text, dtype):
    return np.frombuffer(zlib.decompress(b64decode(text)), dtype)


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    """A tissue with hostile names and a run of most tools, and the path of its report."""
    adata = tissues.planted(side=24, n_genes=520, n_spatial=30)
    adata.var_names = [*ODD, *adata.var_names[4:]]
    adata.obs["domain"] = adata.obs["domain"].cat.rename_categories({"L1": "<b>L1</b>"})
    svg.tl.detect(adata)
    svg.tl.modules(adata)
    svg.tl.detect(adata, domain_key="domain")
    svg.tl.detect(adata, cell_type_key="cell_type")
    svg.tl.negative_control(adata)
    path = tmp_path_factory.mktemp("report") / "report.html"
    svg.pl.report(adata, path)
    return adata, path


def test_the_page_states_what_the_runs_hold(reported):
    adata, path = reported
    page = path.read_text("utf-8")
    results = svg.get.results(adata, "multiscale")
    assert f"Of 520 tested genes, {results['significant'].sum()} were found to vary in space" in page
    assert re.findall("<h2>(.*?)</h2>", page) == [
        *("What was found", "Depth and controls", "Genes that vary in space", "Modules", "Domains and their markers"),
        *("Genes that vary within a cell type", "Negative control", "All genes", "Methods"),
    ]
    assert "could not be" not in page
    assert "<img src=x" not in page and "<b>L1" not in page and "&lt;b&gt;L1" in page
    table = data_of(page)["tables"][0]
    assert table["columns"][0]["values"] == list(results.index)
    assert all(
        str(position) in data_of(page)["maps"] for position in table["positions"][:500:99] + [table["positions"][499]]
    )


def test_the_workbook_holds_the_tables_and_no_formula(reported):
    adata, path = reported
    sheets = pd.read_excel(path.with_suffix(".xlsx"), ["multiscale", "multiscale_domain groups"])
    expected = svg.get.results(adata, "multiscale")
    assert list(sheets["multiscale"]["gene"]) == [name.replace("\x01", "\ufffd") for name in expected.index]
    np.testing.assert_allclose(sheets["multiscale"][["score", "padj"]], expected[["score", "padj"]], atol=1e-300)
    assert sheets["multiscale"]["significant"].tolist() == expected["significant"].tolist()
    by_group = svg.get.results(adata, "multiscale_domain", by="group")
    np.testing.assert_allclose(sheets["multiscale_domain groups"]["effect"], by_group["effect"])
    book = openpyxl.load_workbook(path.with_suffix(".xlsx"), read_only=True)
    assert {row[0].data_type for row in book["multiscale"].iter_rows()} == {"s"}
    book.close()


def test_gaps_and_tables_longer_than_a_sheet(tmp_path, monkeypatch):
    monkeypatch.setattr(_spreadsheets, "_SHEET_ROWS", 2)
    table = pd.DataFrame({"a": ["x", None, "z"], "b": [np.nan, np.inf, 3], "c": pd.array([1, None, 2], "Int64")})
    _spreadsheets.write_workbook({"a/b" * 20: table, "empty": table[:0]}, tmp_path / "t.xlsx")
    first, second, empty = (list(sheet.values) for sheet in openpyxl.load_workbook(tmp_path / "t.xlsx"))
    assert first + second[1:] == [("a", "b", "c"), ("x", None, 1), (None, 1e307, None), ("z", 3, 2)]
    assert empty == [("a", "b", "c")]


@pytest.mark.parametrize("most_points", [40_000, 150])
def test_a_map_shows_its_gene_where_it_is(tmp_path, monkeypatch, most_points):
    monkeypatch.setattr(canvas, "_MOST_POINTS", most_points)
    adata = tissues.planted(side=30)
    x, y = adata.obsm["spatial"].T
    adata.X = adata.X.toarray()
    adata.X[:, 9] = 20 * ((x > 50) & (y < 40))
    svg.tl.detect(adata)
    svg.pl.report(adata, tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text("utf-8")
    data = data_of(page)
    levels = np.append(unpacked(data["maps"]["9"][2], "u1"), canvas.OUTSIDE)
    drawn = levels[unpacked(data["pixels"], "<u2")].reshape(data["shape"])
    assert len(levels) - 1 <= min(most_points, 900)
    row, column = np.nonzero(drawn >= canvas.FIRST)
    np.testing.assert_allclose([column.mean(), row.mean()] / np.array(drawn.shape[::-1]), [0.73, 0.27], atol=0.05)
    still = re.search(r'base64,([^"]*)" alt="Map of g9"', page)[1]
    np.testing.assert_array_equal(Image.open(io.BytesIO(b64decode(still))), drawn)


def test_every_other_tool_gets_its_chapter(tmp_path):
    adata = tissues.planted(side=24)
    svg.tl.detect(adata, "moran")
    svg.tl.detect(adata, within="domain")
    svg.tl.detect(adata, features={"ends": ["g0", "g2"], "flat": ["g20", "g21"]}, key_added="programs")
    svg.tl.domains(adata, 3)
    svg.tl.locate(adata, ["g0", "g1"])
    svg.tl.boundary_genes(adata, domain_key="domain")
    svg.tl.distance(adata, "domain", to="L1", key_added="edge")
    svg.tl.gradients(adata, along="edge")
    svg.pl.report(adata, tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text("utf-8")
    assert "could not be" not in page
    assert len(re.findall('<section id="chapter', page)) == 1 + len(adata.uns["svg"])
    for text in ('alt="Map of ends"', 'alt="Map of edge"', "divided into 3 domains", "(Moran (1950)"):
        assert text in page


def test_an_object_that_changed_since_its_runs(reported, tmp_path):
    adata = reported[0][::2, 100:].copy()
    del adata.obs["domain"], adata.obsm["svg_modules"]
    svg.pl.report(adata, tmp_path / "subset.html")
    assert data_of((tmp_path / "subset.html").read_text("utf-8"))["tables"][0]["positions"][0] == -1
    del adata.obsm["spatial"]
    svg.pl.report(adata, tmp_path / "no_positions.html")
    assert "The maps could not be drawn" in (tmp_path / "no_positions.html").read_text("utf-8")


def test_nothing_is_written_without_results_or_a_proper_name(tissue, tmp_path):
    with pytest.raises(KeyError, match="run svg.tl.detect first"):
        svg.pl.report(tissue, tmp_path / "r.html")
    with pytest.raises(ValueError, match="must end in .html"):
        svg.pl.report(tissue, tmp_path / "r.h5ad")
    assert not list(tmp_path.iterdir())


def test_a_workbook_of_the_users_own_is_not_replaced(tissue, tmp_path):
    svg.tl.distance(tissue, "domain", to="L1")
    svg.pl.report(tissue, tmp_path / "r.html")
    svg.pl.report(tissue, tmp_path / "r.html")
    openpyxl.Workbook().save(tmp_path / "r.xlsx")
    mine = (tmp_path / "r.xlsx").read_bytes()
    with pytest.raises(FileExistsError, match="overwrite=True"):
        svg.pl.report(tissue, tmp_path / "r.html")
    assert (tmp_path / "r.xlsx").read_bytes() == mine


def test_one_command_from_a_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_xenium("slide")
    assert main(["report", "slide", "--cell-type-key", "type"]) == 1
    assert main(["report", "slide"]) == 0
    page = (tmp_path / "slide_report.html").read_text("utf-8")
    for text in ("Xenium: 1,600 spots or cells", "6 control probes", "Tissue image", "100 µm", "Negative control"):
        assert text in page
    (tmp_path / "slide_report.html").unlink()
    assert main(["report", "slide"]) == 1
    assert "slide_report.xlsx exists" in capsys.readouterr().err


def test_conditions_and_cell_types_are_found_by_name(tmp_path):
    adata = ad.concat({f"s{n}": tissues.planted(seed=n) for n in range(4)}, label="section", index_unique="-")
    adata.obs["condition"] = pd.Categorical(np.where(adata.obs["section"].isin(["s0", "s1"]), "well", "ill"))
    adata.write_h5ad(tmp_path / "study.h5ad")
    assert main(["report", str(tmp_path / "study.h5ad"), "--output", str(tmp_path / "r.html")]) == 0
    page = (tmp_path / "r.html").read_text("utf-8")
    for text in ("in 4 sections", "<h2>Conditions</h2>", "<h2>Genes that vary within a cell type</h2>", ">s3</span>"):
        assert text in page


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    binary = shutil.which("chromium") or shutil.which("chromium-browser")
    if not (binary and shutil.which("chromedriver")):
        pytest.skip("chromium and chromedriver are not on PATH")
    webdriver = pytest.importorskip("selenium.webdriver")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-background-networking", "disable-sync"]
    flags += ["disable-component-update", f"user-data-dir={tmp_path_factory.mktemp('profile')}"]
    for flag in flags + ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


@pytest.mark.parametrize("width", [1366, 360])
def test_in_a_browser(reported, browser, width):
    from selenium.webdriver.support.wait import WebDriverWait

    def find(selector):
        return browser.find_elements("css selector", selector)

    def names():
        return [cell.get_property("textContent") for cell in find("#gene-table td:first-child")]

    def map_after_clicking(row):
        name = names()[row]
        find("#gene-table td:first-child button")[row].click()
        WebDriverWait(browser, 20).until(lambda _: find("#gene-name")[0].get_property("textContent") == name)
        assert find("canvas")[0].is_displayed()
        return browser.execute_script("return document.querySelector('canvas').toDataURL()")

    adata, path = reported
    results = svg.get.results(adata, "multiscale")
    screen = {"width": width, "height": 760, "deviceScaleFactor": 1, "mobile": width < 500}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    browser.get(path.as_uri())
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    assert browser.execute_script("return [...document.images].every((image) => image.naturalWidth > 0)")
    assert names() == list(results.index[:15])
    assert map_after_clicking(1) != map_after_clicking(14)

    find("#next")[0].click()
    assert names() == list(results.index[15:30])
    find("#gene-table th button")[1].click()
    find("#gene-table th button")[1].click()
    assert names() == list(results.index[::-1][:15])
    for gene in (results.index[499], ODD[0]):
        find("#search")[0].clear()
        find("#search")[0].send_keys(gene)
        map_after_clicking(names().index(gene))

    assert browser.get_log("browser") == []
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    requests = [event["params"] for event in events if event["method"] == "Network.requestWillBeSent"]
    ours = [request["request"]["url"] for request in requests if request["documentURL"] == path.as_uri()]
    assert {url for url in ours if not url.startswith("data:")} == {path.as_uri()}


def test_sections_that_were_inferred_are_not_taken_for_a_runs_own_labels(tmp_path):
    adata = svg.datasets.simulate(400, 60, n_sections=2)
    adata.obsm["spatial"][:, 0] += 5 * np.ptp(adata.obsm["spatial"]) * adata.obs.pop("section").cat.codes
    svg.tl.detect(adata)
    adata.uns["svg_section_colors"] = ["red", "blue"]
    svg.tl.modules(adata)
    svg.tl.domain_markers(adata, 4)
    svg.pl.report(adata, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "divided into 4 domains" in page
    assert "2 different labels" not in page
    assert adata.obs["svg_section"].nunique() == 2
    assert adata.uns["svg_section_colors"] == ["red", "blue"]
