"""What ``detect`` writes."""

import subprocess
import sys
from dataclasses import dataclass
from inspect import Parameter, signature
from typing import ClassVar

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import svgenes as svg
from svgenes.methods import Info, Method
from tissues import run


def test_var_describes_the_latest_run_of_each_question(tissue):
    assert svg.tl.detect(tissue) is None
    svg.tl.detect(tissue, "SPARK-X")
    svg.tl.detect(tissue, domain_key="domain")
    svg.tl.detect(tissue, cell_type_key="cell_type")
    assert list(tissue.uns["svg"]) == ["multiscale", "sparkx", "multiscale_domain", "multiscale_cell_type"]
    for key, flag, prefix in [
        ("sparkx", "spatially_variable", "svg_"),
        ("multiscale_domain", "domain_marker", "svg_domain_"),
        (None, "cell_type_variable", "svg_cell_type_"),
    ]:
        table = svg.get.results(tissue, key)
        assert list(table["rank"]) == list(range(1, 41))
        assert tissue.var[flag].dtype == bool
        np.testing.assert_array_equal(tissue.var[flag], table.loc[tissue.var_names, "significant"])
        np.testing.assert_array_equal(tissue.var[f"{prefix}padj"], table.loc[tissue.var_names, "padj"])


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*[Zz]arr:UserWarning")
@pytest.mark.parametrize("kind", ["h5ad", "zarr"])
def test_runs_and_their_order_survive_saving(tissue, tmp_path, kind):
    svg.tl.detect(tissue, key_added="z", covariates=["area"], rng=np.random.default_rng(1))
    svg.tl.detect(tissue, key_added="a", domain_key="domain")
    getattr(tissue, f"write_{kind}")(tmp_path / f"saved.{kind}")
    reloaded = getattr(ad, f"read_{kind}")(tmp_path / f"saved.{kind}")
    found, expected = svg.get.results(reloaded, by="group"), svg.get.results(tissue, by="group")
    assert found.astype(str).equals(expected.astype(str))
    assert set(found["group"]) == {"L1", "L2/3", "white matter"}
    assert list(reloaded.uns["svg"]["z"]["params"]["covariates"]) == ["area"]


def test_a_newer_format_is_refused(tissue):
    svg.tl.detect(tissue)
    tissue.uns["svg"]["multiscale"]["format_version"] += 1
    with pytest.raises(ValueError, match="newer svgenes"):
        svg.get.results(tissue)


def test_rules_for_significant(tissue):
    table = run(tissue, fdr=0.5)
    assert table["significant"].equals(table["padj"] < 0.5)
    cut = table["effect"].nlargest(3).min()
    assert run(tissue, min_effect=cut)["significant"].sum() == 3
    assert run(tissue, n_top_genes=15)["significant"].equals(table["rank"] <= 15)


def test_a_configured_object_equals_its_options(tissue):
    expected = run(tissue, "moran", n_neighbors=12)
    pd.testing.assert_frame_equal(run(tissue, svg.methods.Moran(n_neighbors=12)), expected)
    assert not expected["score"].equals(run(tissue, "moran")["score"])


@dataclass(frozen=True, kw_only=True)
class Eastward(Method):
    info: ClassVar[Info] = Info(
        key="eastward",
        name="Eastward",
        family="kernel-free",
        test="ranking only",
        null="",
        citation="",
        pvalues=False,
        max_spots=400,
    )

    def score(self, section, block):
        return {"score": section.coords[:, 0] @ block / block.sum(axis=0)}


def test_a_users_method_runs_and_calls_the_top_tenth(tissue):
    table = run(tissue, Eastward())
    x = tissue.obsm["spatial"][:, 0] - tissue.obsm["spatial"][:, 0].min()
    np.testing.assert_allclose(table["score"], x @ tissue.X.toarray() / tissue.X.toarray().sum(axis=0))
    assert table["significant"].sum() == 4
    with pytest.raises(ValueError, match=r"648 spots in a section \(its limit is 400\).*multiscale"):
        svg.tl.detect(ad.concat([tissue, tissue], index_unique="-"), Eastward(), library_key=False)


@pytest.mark.filterwarnings("ignore")
def test_scanpy_takes_the_flag(tissue):
    import scanpy as sc

    svg.tl.detect(tissue)
    sc.pp.pca(tissue, n_comps=3, mask_var="spatially_variable")
    np.testing.assert_array_equal(tissue.varm["PCs"].any(axis=1), tissue.var["spatially_variable"])


def test_detect_imports_no_heavy_package():
    script = (
        "import sys, svgenes as svg; svg.tl.detect(svg.datasets.simulate()); svg.get.methods();"
        "print({'matplotlib', 'scanpy', 'sklearn', 'spatialdata', 'squidpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.parametrize("module", ["tl", "pl", "get", "datasets", "benchmark"])
def test_public_signatures_follow_scanpy(module):
    for name in getattr(svg, module).__all__:
        function = getattr(getattr(svg, module), name)
        parameters = signature(function).parameters
        assert sum(each.kind is Parameter.POSITIONAL_OR_KEYWORD for each in parameters.values()) <= 3, name
        if "copy" in parameters:
            assert (parameters["copy"].kind, parameters["copy"].default) == (Parameter.KEYWORD_ONLY, False)
