"""Several sections: tested alone, and joined per gene."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import svgenes as svg
import tissues
from svgenes._engine.combine import combine, in_at_least
from svgenes._engine.run import _with_published

STANDARD = ["score", "rank", "pval", "padj", "effect", "significant"]


def three_sections():
    """Interleaved, on the same coordinates. g0 to g2 are spatial in 3, 2 and 1 sections; g10 differs in level alone."""
    rng, sections = np.random.default_rng(0), {}
    for number, name in enumerate("abc"):
        section = sections[name] = tissues.planted(lattice=True, n_spatial=3, seed=number)
        counts = section.X.toarray()
        for gene in range(3 - number, 3):
            counts[:, gene] = rng.poisson(3 * section.obs["area"])
        counts[:, 10] = rng.poisson(4.0**number * section.obs["area"])
        counts[:, 11] *= name != "c"
        section.X = sparse.csr_matrix(counts)
    sections["c"].obs["cell_type"] = "B"
    adata = ad.concat(sections, label="section", index_unique="-")
    return adata[rng.permutation(adata.n_obs)].copy()


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("multiscale", {}),
        ("multiscale", {"cell_type_key": "cell_type"}),
        ("multiscale", {"domain_key": "domain"}),
        ("sparkx", {"within": "cell_type"}),
    ],
)
def test_each_section_is_as_if_alone(method, arguments):
    adata = three_sections()
    svg.tl.detect(adata, method, **arguments)
    levels = {"library": "gene", "library_group": "group"} if arguments else {"library": "gene"}
    for name in "abc":
        alone = svg.tl.detect(adata[adata.obs["section"] == name], method, copy=True, **arguments)
        for together_by, alone_by in levels.items():
            table = svg.get.results(adata, by=together_by).query("library == @name")
            expected = svg.get.results(alone, by=alone_by).reset_index()
            np.testing.assert_array_equal(table["gene"].astype(str), expected["gene"].astype(str))
            np.testing.assert_allclose(table[STANDARD].astype(float), expected[STANDARD].astype(float), rtol=1e-9)


def test_evidence_in_at_least_k_sections():
    adata = three_sections()
    svg.tl.detect(adata, fdr=0.001)
    table = svg.get.results(adata)
    assert table.loc[["g0", "g1", "g2", "g10"], "n_significant"].tolist() == [3, 2, 1, 0]
    assert set(table.index[table["significant"]]) == {"g0", "g1", "g2"}
    assert table.loc["g11", ["status", "n_tested"]].tolist() == ["ok", 2]
    for least in (1, 2, 3):
        strict = svg.get.results(adata, min_sections=least)
        assert list(strict.index[strict["significant"]].sort_values()) == ["g0", "g1", "g2"][: 4 - least]
    largest = svg.get.results(adata, by="library").groupby("gene", observed=True)["pval"].max().drop("g11")
    np.testing.assert_allclose(strict.loc[largest.index, "pval"], largest)
    assert strict.loc["g11", "status"] == "tested in fewer than 3 sections"
    np.testing.assert_allclose(svg.get.results(adata, min_sections=1).loc[table.index, "pval"], table["pval"])
    assert table.loc["g2", "spatial_variance_i2"] > 0.9
    assert table.loc["g2", "effect_sd"] > table.loc["g0", "effect_sd"]
    pd.testing.assert_frame_equal(svg.get.results(adata), table)


def test_a_cell_type_that_a_section_lacks():
    adata = three_sections()
    svg.tl.detect(adata, within="cell_type", fdr=0.001)
    table = svg.get.results(adata, by="group").set_index(["group", "gene"])
    assert table.loc[[("B", "g0"), ("CD4+ T", "g0")], "n_significant"].tolist() == [3, 2]
    strict = svg.get.results(adata, by="group", min_sections=3)
    assert strict.loc[strict["significant"], ["group", "gene"]].to_numpy().tolist() == [["B", "g0"]]
    assert set(strict.query("group == 'CD4+ T'")["status"]) == {"tested in fewer than 3 sections"}


def test_min_sections_is_checked(tissue):
    svg.tl.detect(tissue, "sparkx")
    with pytest.raises(ValueError, match="several sections"):
        svg.get.results(tissue, min_sections=1)
    svg.tl.detect(adata := three_sections(), "sparkx")
    for bad in (0, 4, 1.5):
        with pytest.raises(ValueError, match="min_sections"):
            svg.get.results(adata, min_sections=bad)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ome_zarr", "ignore:.*(zarr v2|zarr v3|onsolidated metadata)")
def test_regions_of_a_spatialdata_on_disk(tmp_path):
    import spatialdata as sd

    adata = three_sections()
    expected = tissues.run(adata, "sparkx", by="library")
    adata.obs["instance"], shapes = np.arange(adata.n_obs), {}
    for name in "abc":
        rows = np.flatnonzero(adata.obs["section"] == name)[::-1]
        shapes[name] = sd.models.ShapesModel.parse(adata.obsm["spatial"][rows], geometry=0, radius=1.0, index=rows)
    adata.obsm.clear()
    table = sd.models.TableModel.parse(adata, region=list("abc"), region_key="section", instance_key="instance")
    sd.SpatialData(shapes=shapes, tables={"table": table}).write(tmp_path / "data.zarr")
    lazy = sd.read_zarr(tmp_path / "data.zarr", selection=("shapes",))
    stored = zarr.open_group(tmp_path / "data.zarr/tables/table", mode="r")
    parts = {name: ad.io.read_elem(stored[name]) for name in ("obs", "var")}
    table = ad.AnnData(ad.experimental.read_elem_lazy(stored["X"]), **parts)
    keys = {name: stored.attrs[name] for name in ("region", "region_key", "instance_key")}
    lazy["table"] = sd.models.TableModel.parse(table, **keys)
    for sdata in (sd.read_zarr(tmp_path / "data.zarr"), lazy):
        svg.tl.detect(sdata, "sparkx")
        np.testing.assert_allclose(svg.get.results(sdata, by="library")["score"], expected["score"], rtol=1e-9)


@pytest.mark.parametrize("least", [1, 2, 4, 6])
def test_partial_conjunction_is_valid_at_the_edge_of_its_null(least):
    log_p = np.log(np.random.default_rng(0).random((40_000, 6)))
    log_p[:, : least - 1] = -500
    p = np.exp(in_at_least(least, -log_p, log_p)["log_pval"])
    assert 0.045 < (p < 0.05).mean() < 0.056
    assert (p < 0.001).mean() < 0.0015


def test_without_pvalues_the_kth_best_rank_decides():
    score = np.array([[9, 1, 1], [5, 5, 2], [2, 2, 9], [1, np.nan, np.nan]], float)
    found = in_at_least(2, score, None)["score"]
    np.testing.assert_allclose(10**-found, np.array([3, 2, 2, np.nan]) / 5)


def part(**columns):
    return {"score": np.ones(1), "status": np.array(["ok"])} | {name: np.array([v]) for name, v in columns.items()}


def test_pooled_columns():
    values, errors = np.array([1.0, 2.0, 6.0]), np.array([0.5, 0.5, 1.0])
    parts = [
        part(effect=value, effect_se=error, log_pval=log_p, length_scale=length, fold=value, kernel=kernel)
        for value, error, log_p, length, kernel in zip(values, errors, [-1.0, -30.0, -1.0], [1.0, 8.0, 1.0], "xyz")
    ]
    pooled = {name: column[0] for name, column in combine(parts, [100, 100, 100]).items()}
    q = 4 * 1 + 4 * 0 + 1 * 16  # Around the inverse-variance mean, which is 2.
    between = (q - 2) / (9 - 33 / 9)
    assert pooled["effect"] == pytest.approx(3)
    assert pooled["effect_sd"] == pytest.approx(values.std(ddof=1))
    assert pooled["effect_i2"] == pytest.approx((q - 2) / q)
    assert pooled["effect_se"] == pytest.approx(np.sqrt((errors**2 + between).sum()) / 3)
    assert pooled["length_scale"] == pytest.approx(8 ** (30 / 32))
    assert (pooled["fold"], pooled["kernel"]) == (2, "y")


@given(st.permutations(range(4)), st.integers(0, 99))
def test_the_order_of_sections_does_not_matter(order, seed):
    rng, names = np.random.default_rng(seed), ["score", "effect", "effect_se", "length_scale", "pval_published", "z"]
    parts = []
    for missing in rng.random((4, 12)) < 0.4:
        columns = {name: np.where(missing, np.nan, rng.random(12)) for name in names}
        parts.append(columns | {"log_pval": np.log(columns["z"]), "status": np.where(missing, "all zero", "ok")})
    n_spots = np.array([10, 20, 30, 40])
    expected, found = combine(parts, n_spots), combine([parts[number] for number in order], n_spots[order])
    pd.testing.assert_frame_equal(pd.DataFrame(found), pd.DataFrame(expected))


def test_a_gene_that_only_the_second_run_tests_is_described_by_it():
    first = {"status": np.array(["ok", "constant"], object), "score": np.r_[1, np.nan], "effect": np.r_[0.1, np.nan]}
    second = {"status": np.array(["ok", "ok"], object), "score": np.r_[2.0, 3.0], "effect": np.r_[0.2, 0.3]}
    columns = _with_published(first, second)
    assert [columns[name].tolist() for name in ("status", "score", "effect")] == [["ok", "ok"], [1, 3], [0.1, 0.3]]
