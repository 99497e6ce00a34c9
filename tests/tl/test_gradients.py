import anndata as ad
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib import pyplot as plt
from scipy import sparse, special
from scipy.spatial import KDTree

import svgenes as svg
from svgenes._space.samplets import Samplets
from tissues import real

SHAPES = {
    "falling": lambda d: special.expit((40 - d) / 8),
    "rising": lambda d: special.expit((d - 40) / 8),
    "peaked": lambda d: np.exp(-(((d - 40) / 15) ** 2) / 2),
    "dipping": lambda d: 1 - np.exp(-(((d - 40) / 15) ** 2) / 2),
}


def fields(coords, n_genes, rng):
    """Smooth Gaussian fields at three scales."""
    parts = []
    for length in (30, 100, 300):
        phases = coords @ rng.normal(size=(coords.shape[1], 150)) / length
        parts.append(np.c_[np.cos(phases), np.sin(phases)] @ rng.normal(size=(300, n_genes)) / np.sqrt(150))
    return np.choose(np.arange(n_genes) % 3, parts)


def tissue(seed=0, n_spots=2500, n_others=150, planted=tuple(SHAPES) * 3, n_axes=2):
    """Genes that follow the distance to 25 points, then unrelated patterns, then flat genes; depth follows it too."""
    rng = np.random.default_rng(seed)
    coords = rng.uniform(0, 1, (n_spots, n_axes)) * [1000, 1000, 40][:n_axes]
    distance = KDTree(coords[:25]).query(coords)[0]
    levels = np.column_stack([0.5 + 1.5 * SHAPES[shape](distance) for shape in planted] or [np.empty((n_spots, 0))])
    levels = np.c_[levels, np.exp(0.5 * fields(coords, n_others, rng)), np.ones((n_spots, 100))]
    depth = rng.lognormal(0, 0.4, n_spots) * (1 + 2 * np.exp(-distance / 50))
    adata = ad.AnnData(sparse.csr_matrix(rng.poisson(levels * depth[:, None]).astype(np.float32)))
    adata.var["shape"] = [*planted, *[""] * (n_others + 100)]
    adata.obsm["spatial"], adata.obs["d"] = coords, distance
    return adata


def results(adata, along="d", **arguments):
    svg.tl.gradients(adata, along, **arguments)
    return svg.get.results(adata).loc[adata.var_names]


@pytest.fixture(scope="module")
def tested():
    adata = tissue()
    svg.tl.gradients(adata, "d")
    return adata


def test_shapes_positions_and_effects_are_those_planted(tested):
    found = svg.get.results(tested).loc[tested.var_names]
    assert found["significant"][:12].all()
    assert found["significant"][12:].sum() <= 1
    assert list(found["shape"][:12]) == list(tested.var["shape"][:12])
    np.testing.assert_allclose(found["peak_at"][:12], 40, atol=8)
    np.testing.assert_allclose(found["effect"][:12], 2, atol=0.7)
    assert (found["pval"][12:] < 0.05).mean() < 0.06
    assert set(svg.get.top(tested, 4)["shape"]) == set(SHAPES)


def test_intervals_cover_a_flat_gene(tested):
    profiles = svg.get.results(tested, by="profile")
    flat = profiles[profiles["gene"].isin(tested.var_names[-100:])]
    level = flat.groupby("gene", observed=True)["mean"].transform("mean")
    assert 0.93 < (abs(flat["mean"] - level) < 1.96 * flat["se"]).mean() < 0.995


@pytest.mark.parametrize("n_axes", [2, 3])
def test_unrelated_patterns_follow_no_straight_axis(n_axes):
    adata = tissue(1, n_others=450, planted=(), n_axes=n_axes)
    adata.obs["x"] = adata.obsm["spatial"][:, 0]
    found = results(adata, "x")
    assert (found["pval"] < 0.05).mean() < 0.05
    assert found["significant"].sum() <= 1


@pytest.mark.parametrize("width", [0, 30, 250])
def test_a_narrow_section_holds_little_evidence_along_its_length(width):
    rng = np.random.default_rng(0)
    coords = rng.uniform(0, 1, (1500, 2)) * [1000, width]
    counts = rng.poisson(2 * np.exp(0.6 * fields(coords, 300, rng))).astype(np.float32)
    adata = ad.AnnData(counts, obsm={"spatial": coords})
    adata.obs["x"] = coords[:, 0]
    assert results(adata, "x", size_factors=None)["significant"].sum() <= 1


def test_scaled_values_have_effects_in_their_own_unit(tested):
    adata = tested.copy()
    logs = np.log1p(adata.X.toarray() / adata.X.sum(axis=1).A * 1e4)
    adata.X = (logs - logs.mean(axis=0)) / logs.std(axis=0)
    found = results(adata)
    assert found["effect"][:12].between(0.4, 2).all()
    assert found["significant"][12:].sum() <= 1


def test_a_few_counts_in_one_structure_are_no_gradient():
    adata = tissue(planted=("falling",))
    counts = adata.X.toarray()
    counts[:, 0] = (np.arange(adata.n_obs) < 2) * 3
    adata.X = counts
    assert results(adata)["pval"].iloc[0] > 0.05


def test_units_and_direction_of_the_axis_do_not_matter(tested):
    adata = tested.copy()
    before = svg.get.results(adata).loc[adata.var_names][:12]
    adata.obs["back"] = -3 * adata.obs["d"]
    after = results(adata, "back")[:12]
    np.testing.assert_allclose(after["score"], before["score"], rtol=0.03)
    np.testing.assert_allclose(after["peak_at"], -3 * before["peak_at"], rtol=0.03)
    assert list(after["shape"][:4]) == ["rising", "falling", "peaked", "dipping"]


def test_a_cell_type_and_covariates_set_composition_aside():
    adata, rng = tissue(n_spots=4000, n_others=0, planted=("peaked",)), np.random.default_rng(5)
    is_near = rng.random(adata.n_obs) < 0.2 + 0.6 * np.exp(-adata.obs["d"].to_numpy() / 50)
    counts = adata.X.toarray()
    counts[:, 1] *= np.where(is_near, 5, 1)
    adata.X, adata.obs["type"] = counts, pd.Categorical(np.where(is_near, "near", "far"))
    assert list(results(adata)["significant"][:2]) == [True, True]
    for arguments in ({"covariates": "type"}, {"cell_type_key": "type", "cell_type": "far"}):
        found = results(adata, **arguments)
        assert list(found["significant"][:2]) == [True, False]
        assert found["shape"].iloc[0] == "peaked"
        assert found["effect"].iloc[1] < 0.5


def test_molecules_from_neighbouring_cells_are_no_gradient_of_a_type():
    adata, rng = tissue(n_spots=5000, n_others=0, planted=("falling",) * 2), np.random.default_rng(6)
    is_tumour = rng.random(adata.n_obs) < 0.9 * special.expit((60 - adata.obs["d"].to_numpy()) / 10)
    counts = adata.X.toarray()
    counts[is_tumour, 0] = 0
    counts[:, 2:12] *= 10 * is_tumour[:, None]
    neighbors = KDTree(adata.obsm["spatial"]).query(adata.obsm["spatial"], [2, 3, 4])[1]
    adata.X = rng.poisson(0.8 * counts + 0.2 * counts[neighbors].mean(axis=1)).astype(np.float32)
    adata.obs["type"] = pd.Categorical(np.where(is_tumour, "tumour", "T"))
    found = results(adata, cell_type_key="type", cell_type="T")
    assert (found["padj"][:12] < 0.05).all()
    assert list(found["from_neighbors"][:12]) == [False] * 2 + [True] * 10
    assert list(np.flatnonzero(found["significant"])) == [0, 1]


@pytest.fixture(scope="module")
def study():
    """Two genes fall in one condition and rise in the other. Sections differ in depth, and one is cut short."""
    sections = [
        tissue(seed, 900, 60, ("falling" if seed < 3 else "rising",) * 2 + ("peaked",) * 2) for seed in range(6)
    ]
    sections[0] = sections[0][sections[0].obs["d"] < 100].copy()
    sections[0].X = sparse.csr_matrix(sections[0].X.multiply(np.where(np.arange(164) == 3, 6, 1)))
    study = ad.concat(sections, label="section", index_unique="-")
    study.obs["arm"] = pd.Categorical(np.where(study.obs["section"].astype(int) < 3, "$a$", "_b"))
    return study


def test_sections_add_up_where_they_agree(study):
    found = results(study, library_key="section")
    by_section = svg.get.results(study, by="library")
    assert found["score"].iloc[2] > 2 * by_section.query("gene == '2'")["score"].max()
    assert list(found["shape"][2:4]) == ["peaked"] * 2
    np.testing.assert_allclose(found["effect"].iloc[3], found["effect"].iloc[2], atol=0.5)
    assert found["significant"][4:].sum() <= 1
    assert svg.get.results(study, min_sections=2).loc["2", "significant"]


def test_conditions_are_compared_on_their_replicates(study):
    found = results(study, library_key="section", condition_key="arm")
    assert list(np.flatnonzero(found["significant"])) == [0, 1]
    assert list(svg.get.results(study, by="condition").query("gene == '0'")["shape"]) == ["falling", "rising"]
    for kind, n_panels in (("curves", 3), ("heatmap", 2)):
        axes = svg.pl.profile(study, ["0", "1", "2"], kind=kind, show=False)
        axes[0].figure.canvas.draw()
        assert len(axes) == n_panels
        plt.close("all")


def test_scores_and_gene_sets(tested):
    adata = tested.copy()
    adata.obs["score"] = 1000 + np.random.default_rng(0).normal(-SHAPES["peaked"](adata.obs["d"]))
    svg.tl.gradients(adata, "d", features=["score"])
    found = svg.get.results(adata).iloc[0]
    assert (found["significant"], found["shape"]) == (True, "dipping")
    assert found["effect"] == pytest.approx(1, abs=0.3)
    svg.tl.gradients(adata, "d", features={"near": ["0", "4", "8"], "flat": list(adata.var_names[-30:])})
    assert svg.get.results(adata)["significant"].to_dict() == {"near": True, "flat": False}
    assert svg.pl.profile(adata, "near", show=False).get_title().startswith("near\nfalling")
    plt.close("all")


def test_figures_show_the_stored_profiles(tested):
    rows = svg.get.results(tested, by="profile").query("gene == '2'")
    curve = svg.pl.profile(tested[:, :5], "2", show=False).lines[0]
    np.testing.assert_allclose(curve.get_xydata(), rows[["position", "fitted"]], rtol=1e-6)
    heatmap = svg.pl.profile(tested, ["1", "2", "0"], kind="heatmap", show=False)
    assert [label.get_text() for label in heatmap.get_yticklabels()] == ["0", "2", "1"]
    plt.close("all")


def test_a_learned_axis_is_found_and_makes_no_gradients_of_its_own():
    adata = tissue(n_others=120, planted=())
    svg.tl.learn_axis(adata)
    adata.obs["renamed"] = 50 - 50 * adata.obs.pop("axis")
    assert results(adata, "renamed")["significant"].sum() <= 1
    assert adata.uns["svg"]["gradients"]["params"]["learned_axis"] == "axis"

    layered = tissue(n_others=0, planted=())
    depth = np.hypot(*(layered.obsm["spatial"] - [500, -300]).T)
    bands = 0.3 + 3 * np.exp(-(((depth[:, None] - np.linspace(300, 1300, 40)) / 120) ** 2))
    layered.X = np.random.default_rng(0).poisson(np.c_[bands, np.ones((2500, 60))]).astype(np.float32)
    svg.tl.learn_axis(layered, start=depth < 500)
    assert np.corrcoef(layered.obs["axis"], depth)[0, 1] > 0.95
    found = results(layered, "axis")
    assert found["significant"][:40].mean() > 0.8
    assert found["significant"][40:].sum() <= 1


def test_the_cortex_follows_its_white_matter_and_no_random_spots():
    adata = real("dlpfc_151673")
    svg.tl.distance(adata, "layer", to="WM")
    assert tuple(results(adata, "distance").loc["MBP", ["significant", "shape"]]) == (True, "falling")
    svg.tl.distance(adata, to=np.random.default_rng(0).permutation(adata.n_obs) < 25)
    assert not results(adata, "distance")["significant"].any()


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(30, 400), st.integers(2, 3), st.booleans())
def test_samplets_keep_energy_and_miss_quadratics(n_spots, n_axes, on_lattice):
    rng = np.random.default_rng(n_spots)
    coords, scale = rng.uniform(0, 8, (n_spots, n_axes)), rng.uniform(0.5, 2, n_spots)
    coords = coords.round() if on_lattice else coords
    tree = Samplets.of(coords, scale)
    values = np.c_[rng.normal(size=n_spots), scale * coords[:, 0] * coords[:, 1]]
    values -= np.outer(scale, scale @ values) / (scale @ scale)
    gram, smooth = tree.on_leaves(values)
    details = tree.details(smooth)
    np.testing.assert_allclose((details**2).sum(axis=(0, 1)) + gram.sum(axis=0).diagonal(), (values**2).sum(axis=0))
    np.testing.assert_allclose((details[-2:, :, 1] ** 2).sum(), (values[:, 1] ** 2).sum())
    assert tree.n_details.sum() == n_spots - 1


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"along": "dd"}, KeyError, "Did you mean 'd'"),
        ({"along": "label"}, ValueError, "svg.tl.distance"),
        ({"along": "same"}, ValueError, "the same for all"),
        ({"along": "d", "covariates": "d", "mask_obs": np.arange(2500) < 20}, ValueError, "fewer than 30|the same"),
        ({"along": "d", "cell_type_key": "label"}, ValueError, "cell_type="),
        ({"along": "d", "condition_key": "label"}, ValueError, "several sections"),
    ],
)
def test_errors(tested, arguments, error, message):
    adata = tested.copy()
    adata.obs["label"], adata.obs["same"] = np.resize(["a", "b"], 2500), 1.0
    with pytest.raises(error, match=message):
        svg.tl.gradients(adata, **arguments)
