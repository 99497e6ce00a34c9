"""Control probes enter the null model, and patterns of the imaging tiles are not called."""

import warnings

import numpy as np
import pandas as pd
import pytest

import svgenes as svg
from tissues import DATA, real, run
from uneven import assert_right, counted, field, flat_means, with_patterns

N_GENES = 120


def imaged(seed, *, by="field", probe_spread=0.0):
    """Rare and abundant genes, and 30 controls, over a background that differs by field or by place."""
    rng = np.random.default_rng(seed)
    coords, means = flat_means(rng, 8000, N_GENES + 30, level=0.3, spread=1.8)
    means[:, :10] *= 0.7 / means[:, :10].mean(axis=0)
    with_patterns(coords, means, rng)
    means[:, N_GENES:] = 0
    fields = (coords * 4).astype(int) @ [4, 1]
    background = rng.lognormal(0, 0.7, 16)[fields] if by == "field" else np.exp(0.7 * field(coords, 0.1, rng))
    adata = counted(coords, means + 0.07 * np.outer(background, rng.lognormal(0, probe_spread, means.shape[1])), rng)
    adata.var_names = [*adata.var_names[:N_GENES], *(f"NegControlProbe_{number}" for number in range(30))]
    return adata, fields


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("by", "labelled", "spread"), [("field", True, 0), ("field", False, 0), ("place", False, 0.5)])
def test_background_is_no_pattern(by, labelled, spread, seed):
    adata, fields = imaged(seed, by=by, probe_spread=spread)
    assert run(adata[:, :N_GENES].copy())["significant"].mean() > 0.3
    if labelled:
        adata.obs["fov"] = fields
    table = assert_right(adata, 10, N_GENES)
    assert (table["padj"][N_GENES:] < 0.05).sum() <= 2


@pytest.mark.parametrize("question", [{"domain_key": "side"}, {"cell_type_key": "kind"}, {"method": "moran"}], ids=str)
def test_every_question_allows_for_the_background(question):
    assert_right(imaged(0)[0], 10, N_GENES, power=0.5, **question)


@pytest.mark.parametrize("key", ["blank", "blank_genes"])
def test_controls_beside_the_matrix_count_like_those_in_it(key):
    adata = imaged(0)[0]
    genes = adata[:, :N_GENES].copy()
    genes.obsm[key] = adata[:, N_GENES:].to_df()
    np.testing.assert_allclose(run(genes)["score"], run(adata)["score"][:N_GENES], rtol=1e-6)


def test_controls_are_recognised_and_never_called(tissue):
    expected = run(tissue[:, 3:].copy(), "moran")
    tissue.var_names = ["NegControlProbe_00042", "Blank-7", "probe", "Negr1", "Blnk", *tissue.var_names[5:]]
    tissue.var["feature_types"] = np.where(tissue.var_names == "probe", "Negative Control Codeword", "Gene Expression")
    table = run(tissue, "moran")
    assert list(table["control"]) == [True] * 3 + [False] * 37
    assert not table["significant"][:3].any()
    np.testing.assert_allclose(table["score"][3:], expected["score"])
    tissue.var["control_probe"] = False
    assert run(tissue, "moran")["significant"][:3].all()


def test_real_controls_are_rarely_significant_and_markers_stand_above_them():
    adata = real("xenium_mouse_brain")
    table = run(adata)
    assert (table["padj"][table["control"]] < 0.05).mean() < 0.05
    assert table["significant"][~table["control"]].mean() > 0.95
    adata.obs["band"] = pd.qcut(adata.obsm["spatial"][:, 1], 5, labels=False)
    markers = run(adata, domain_key="band", by="group").query("significant")
    assert (markers["effect_above_controls"] > 0).mean() > 0.9


@pytest.mark.parametrize("seed", range(3))
def test_genes_that_follow_the_tiles_are_marked_and_not_called(seed):
    rng = np.random.default_rng(seed)
    coords, means = with_patterns(*flat_means(rng, 8000, 60), rng)
    means[:, 0] *= np.exp(coords[:, 1])  # A gradient along an axis, and a layer, are biology.
    means[:, 1] *= 1 + 3 * (np.abs(coords[:, 0] - 0.45) < 0.05)
    fields = (coords * 6).astype(int) @ [6, 1]
    means[:, 10] *= np.exp(coords[:, 1] * 6 % 1)
    means[:, 11] *= np.exp(-4 * ((coords * 6 % 1 - 0.5) ** 2).sum(axis=1))
    means[:, 12] *= rng.lognormal(0, 0.4, 36)[fields]
    adata = counted(coords, means, rng)
    adata.obs["fov"] = fields
    table = assert_right(adata)
    assert list(np.flatnonzero(table["follows_tiles"])) == [10, 11, 12]
    assert not table["significant"][10:13].any()


def test_the_stripes_of_a_merfish_section_are_not_at_the_top():
    import spatialdata

    if not (path := DATA / "vendor" / "spatialdata_merfish.zarr").exists():
        pytest.skip("the MERFISH store is not available; see SVGENES_DATA")
    with warnings.catch_warnings(action="ignore"):
        sdata = spatialdata.read_zarr(path)
    svg.tl.detect(sdata)
    table = svg.get.results(sdata)
    assert table.loc["Cd52", "follows_tiles"]
    assert table.loc["Cd52", "rank"] > 100
    assert {"Lamp5", "Calb1", "Rspo1"} <= set(table.index[:10])
