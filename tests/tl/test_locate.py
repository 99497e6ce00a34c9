from itertools import product

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import svgenes as svg
from svgenes._space import pooling
from svgenes._space.outlines import Mosaic
from svgenes._tools import partitions
from svgenes.tl import _locate
from tissues import real, shuffled

GENES = ["high", "low", "flat"]


def focus(n_spots=4000, n_axes=2, seed=0):
    """One count a cell, threefold in 3% of the cells; depth is threefold in the tissue's upper half."""
    rng = np.random.default_rng(seed)
    coords = rng.uniform(size=(n_spots, n_axes))
    distance = np.linalg.norm(coords - 0.45, axis=1)
    inside = distance < np.quantile(distance, 0.03)
    depth = rng.lognormal(0, 0.3, n_spots) * np.where(coords[:, 1] > 0.6, 3, 1)
    means = np.c_[np.where(inside, 3, 1), np.where(inside, 1, 6), np.ones(n_spots), np.full((n_spots, 37), 5)]
    adata = ad.AnnData(sparse.csr_matrix(rng.poisson(means * depth[:, None]).astype(np.float32)))
    adata.var_names = [*GENES, *(f"g{number}" for number in range(37))]
    adata.obs["inside"], adata.obsm["spatial"] = inside, 1000 * coords + 5000
    return adata


def overlap(called, truth):
    called, truth = np.asarray(called), np.asarray(truth)
    return (called & truth).sum() / (called | truth).sum()


@pytest.fixture(scope="module")
def located():
    adata = focus()
    svg.tl.locate(adata, list(adata.var_names))
    return adata


def test_a_focus_is_recovered_and_depth_is_not_one(located):
    calls, inside = located.obsm["svg_hotspots"], located.obs["inside"]
    assert overlap(calls["high"] == 1, inside) > 0.7
    assert overlap(calls["low"] == -1, inside) > 0.7
    assert (calls["high"] >= 0).all()
    assert (calls["low"] <= 0).all()
    assert not calls.iloc[:, 2:].any(axis=None)


def test_the_denoised_map_is_near_the_truth(located):
    fitted, inside = located.obsm["svg_fitted"], located.obs["inside"]
    typical = np.median(located.X.sum(axis=1).A1) / 193
    assert np.abs(fitted["high"] / (typical * np.where(inside, 3, 1)) - 1).mean() < 0.06
    np.testing.assert_allclose(fitted["flat"].quantile([0.01, 0.99]), typical, rtol=0.1)


def test_the_tables_describe_the_calls(located):
    regions = svg.get.results(located, "locate", by="region")
    assert regions[["gene", "direction"]].to_numpy().tolist() == [["high", "high"], ["low", "low"]]
    region, called = regions.iloc[0], located.obsm["svg_hotspots"]["high"] == 1
    assert region["n_spots"] == called.sum()
    np.testing.assert_allclose(region[["x", "y"]].astype(float), located.obsm["spatial"][called].mean(axis=0))
    assert region["fold_change"] == pytest.approx(3, rel=0.2)
    assert region["area"] == pytest.approx(1e6 * called.mean(), rel=0.25)
    genes = svg.get.results(located, "locate")
    assert genes.loc["high", "high_share"] == called.mean()
    assert set(genes.index[genes["significant"]]) == {"high", "low"}


def test_the_posterior_is_the_sum_over_all_partitions():
    rng = np.random.default_rng(0)
    tree = partitions.random_trees(rng.uniform(size=(6, 2)), 1, rng)
    logs, prior = rng.normal(0, 2, (16, 6)), rng.dirichlet(np.ones(16))
    summaries = rng.uniform(size=(3, 16))

    def spots(node):
        return [node] if node < 6 else [spot for child in tree[0, node - 6] for spot in spots(child)]

    def ways(node):
        if node < 6:
            return [(1, [[node]])]
        cut = [(0.7 * p * q, a + b) for (p, a), (q, b) in product(*map(ways, tree[0, node - 6]))]
        return [(0.3, [spots(node)]), *cut]

    expected, total = np.zeros((3, 6)), 0
    for chance, pieces in ways(10):
        joint = [prior * np.exp(logs[:, piece].sum(axis=1)) for piece in pieces]
        weight = chance * np.prod([each.sum() for each in joint])
        total += weight
        for piece, each in zip(pieces, joint):
            expected[:, piece] += weight * (summaries @ each / each.sum())[:, None]
    found, _ = partitions.posterior(tree, logs.astype(np.float32), prior, summaries)
    np.testing.assert_allclose(found, expected / total, atol=2e-4)


@pytest.mark.parametrize("noise", ["overdispersed", "sparse", "rare cells"])
def test_flat_genes_have_no_region(noise):
    adata, rng = focus(1500), np.random.default_rng(1)
    shape = (1500, 40)
    rates = {
        "overdispersed": rng.gamma(0.2, 10, shape),
        "sparse": 0.02,
        "rare cells": np.where(rng.uniform(size=shape) < 0.02, 60, 0.2),
    }[noise]
    depth = adata.X.sum(axis=1).A / 200
    adata = ad.AnnData(np.c_[rng.poisson(rates * depth, shape), 10 * adata.X.toarray()], obsm=adata.obsm)
    svg.tl.locate(adata, list(adata.var_names[:40]))
    assert adata.obsm["svg_hotspots"].any().sum() <= 1


def test_cortex_layers_and_their_shuffle():
    cortex = real("dlpfc_151673")
    svg.tl.locate(cortex, ["MBP", "PCP4"])
    high, layer = cortex.obsm["svg_hotspots"] == 1, cortex.obs["layer"]
    assert high["MBP"][layer == "WM"].mean() > 0.9
    assert layer[high["PCP4"]].value_counts().index[0] == "L5"
    null = shuffled(cortex)
    svg.tl.locate(null, ["MBP", "PCP4", "HBB", "IGKC", "SCGB2A2"])
    assert svg.get.results(null, by="region").empty


@pytest.mark.parametrize("kind", ["3D", "pooled", "fractional", "signed"])
def test_other_inputs(kind, monkeypatch):
    adata = focus(12_000, 3 if kind == "3D" else 2)
    if kind == "pooled":
        monkeypatch.setattr(pooling, "MOST_POOLS", 3000)
    if kind == "fractional":
        adata.X.data *= np.random.default_rng(0).uniform(0.7, 1, adata.X.nnz).astype(np.float32)
    if kind == "signed":
        adata.X = np.random.default_rng(0).normal(size=adata.shape)
        adata.X[:, 0] += 1.5 * adata.obs["inside"]
    svg.tl.locate(adata, ["high", "flat"])
    assert overlap(adata.obsm["svg_hotspots"]["high"] == 1, adata.obs["inside"]) > (0.6 if kind == "3D" else 0.7)
    assert not adata.obsm["svg_hotspots"]["flat"].any()


def test_order_unit_threads_and_storage_change_nothing(located, tmp_path):
    adata = focus()[np.random.default_rng(0).permutation(4000)].copy()
    adata.obsm["spatial"] = adata.obsm["spatial"] / 8 - 3
    adata.write_h5ad(tmp_path / "on_disk.h5ad")
    backed = ad.read_h5ad(tmp_path / "on_disk.h5ad", backed="r")
    svg.tl.locate(backed, ["low", "high"], n_jobs=1)
    for name in ("svg_hotspots", "svg_fitted"):
        expected = located.obsm[name].loc[adata.obs_names, ["low", "high"]]
        np.testing.assert_allclose(backed.obsm[name], expected, rtol=1e-3)
    backed.file.close()


def test_sections_and_cell_types_are_apart():
    one, other = focus(), focus(seed=1)
    other.X = sparse.csr_matrix(other.X.toarray()[:, [2, 1, 0, *range(3, 40)]] * np.r_[4, np.ones(39)])
    study = ad.concat({"a": one, "b": other}, label="section", index_unique="-")
    study.obs["type"] = np.where(np.arange(8000) % 5, "T", "B")
    svg.tl.locate(study, "high", cell_type_key="type", cell_type="T", key_added="in_T")
    assert list(svg.get.results(study, "in_T", by="region")["library"]) == ["a"]
    np.testing.assert_array_equal(study.obsm["in_T_fitted"]["high"].isna(), study.obs["type"] == "B")
    assert not study.obsm["in_T_hotspots"]["high"][study.obs["type"] == "B"].any()


def test_by_default_the_detected_genes_are_located(tissue):
    svg.tl.locate(tissue)
    assert set(tissue.obsm["svg_hotspots"]) == set(svg.get.top(tissue, 50).index) >= {"g0", "g5"}


def test_any_name_and_no_region_survive_saving(tissue, tmp_path):
    tissue.var_names = [*tissue.var_names[:-3], "a/b", "a_b", "_index"]
    svg.tl.locate(tissue, ["a/b", "a_b", "_index"])
    tissue.write_h5ad(tmp_path / "saved.h5ad")
    saved = ad.read_h5ad(tmp_path / "saved.h5ad")
    assert svg.get.results(saved, by="region").empty
    assert svg.pl.genes(saved, "a/b", denoised=True, show=False).get_title() == "a/b"


@pytest.mark.filterwarnings("ignore")
def test_polygons_hold_the_called_cells(tmp_path):
    sd = pytest.importorskip("spatialdata")
    table = focus()
    moved = {"slide": sd.transformations.Scale([2, 2], ("x", "y"))}
    cells = sd.models.ShapesModel.parse(table.obsm.pop("spatial"), geometry=0, radius=3, transformations=moved)
    table.obs["element"], table.obs["cell"] = pd.Categorical(["cells"] * 4000), cells.index.to_numpy()
    table = sd.models.TableModel.parse(table, region="cells", region_key="element", instance_key="cell")
    sdata = sd.SpatialData(shapes={"cells": cells}, tables={"table": table})
    svg.tl.locate(sdata, GENES)
    sdata.write(tmp_path / "saved.zarr")
    saved = sd.read_zarr(tmp_path / "saved.zarr")
    polygon = sd.transform(saved["svg_regions"], to_coordinate_system="slide").query("gene == 'high'").geometry.item()
    inside = shapely.contains_xy(polygon, 2 * cells.geometry.x, 2 * cells.geometry.y)
    np.testing.assert_array_equal(inside, saved["table"].obsm["svg_hotspots"]["high"] == 1)
    svg.tl.locate(sdata, "flat")
    assert "svg_regions" not in sdata


@given(st.integers(0, 1000), st.integers(1, 60), st.sampled_from(["scattered", "lattice", "line"]))
def test_a_polygon_holds_its_spots_and_their_area(seed, n_spots, layout):
    rng = np.random.default_rng(seed)
    coords = {
        "scattered": np.c_[np.divmod(rng.permutation(400)[:n_spots], 20)] + rng.uniform(0, 0.8, (n_spots, 2)),
        "lattice": np.c_[np.divmod(np.arange(n_spots), 7)],
        "line": np.arange(n_spots)[:, None] * [1, 2],
    }[layout].astype(float)
    labels = rng.permutation(np.arange(n_spots) % 3 - (n_spots > 1))
    mosaic = Mosaic.of(coords)
    for label, polygon in enumerate(mosaic.polygons(labels)):
        np.testing.assert_array_equal(shapely.contains_xy(polygon, *coords.T), labels == label)
        assert polygon.area == pytest.approx(mosaic.areas[labels == label].sum())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"genes": "gg1"}, "Did you mean 'g1'"),
        ({"genes": []}, "names no gene"),
        ({"alpha": 5}, "alpha"),
        ({"min_fold": 0.5}, "min_fold"),
        ({"genes": "g1", "mask_var": "planted"}, "one or the other"),
        ({"cell_type_key": "cell_type"}, "needs cell_type"),
        ({"genes": "g1", "mask_obs": np.arange(324) < 5}, "at least 10 spots"),
        ({"mask_var": "planted"}, "at most 3 genes"),
    ],
)
def test_bad_arguments(tissue, arguments, message, monkeypatch):
    monkeypatch.setattr(_locate, "_MOST_VALUES", 1000)
    with pytest.raises((KeyError, ValueError), match=message):
        svg.tl.locate(tissue, **arguments)
    assert "svg" not in tissue.uns
