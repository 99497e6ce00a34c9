"""MULTILAYER, sepal, PROST and HEARTSVG."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import arrays
from scipy import ndimage, stats

import svgenes as svg
import tissues
from svgenes._space.lattice import Lattice
from svgenes._space.regions import EARLIER_PIXELS, label_regions
from tissues import run, toy_reference

METHODS = ["multilayer", "sepal", "prost", "heartsvg"]


@given(arrays(bool, (7, 9)))
def test_regions_are_those_of_scipy(image):
    column, row = np.divmod(np.arange(image.size), len(image))
    earlier = Lattice("square", np.c_[row, column], row).neighbors(EARLIER_PIXELS)
    labels, sizes = np.empty((2, image.size), np.int32)
    label_regions(image.T.ravel(), earlier, labels, sizes)
    expected = ndimage.label(image.T, np.ones((3, 3)))[0].ravel()
    assert ((labels[:, None] == labels) == (expected[:, None] == expected)).all()
    assert list(sizes[sizes > 0]) == list(np.bincount(expected)[1:])


@pytest.mark.parametrize("method", METHODS)
def test_an_inferred_array_gives_what_the_stated_one_does(method):
    tissue = tissues.planted(lattice=True, n_genes=8)
    stated = run(tissue, method)
    tissue.obs = tissue.obs.drop(columns=["array_row", "array_col"])
    svg.tl.detect(tissue, method)
    assert list(tissue.uns["svg"][method]["sections"]["lattice"]) == ["hexagonal"]
    np.testing.assert_allclose(tissue.var["svg_score"], stated["score"])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("lattice", [False, True], ids=["scattered", "lattice"])
def test_finds_planted_patterns_in_a_section_of_visium_size(method, lattice):
    tissue = tissues.planted(side=60, n_genes=60, lattice=lattice, seed=1)
    score, planted = run(tissue, method)["score"], tissue.var["planted"]
    if method == "multilayer":  # Quantile normalisation flattens the gene that is highest in every spot.
        score, planted = (column.drop(tissue.to_df().mean().idxmax()) for column in (score, planted))
    assert (score[planted].to_numpy()[:, None] > score[~planted].to_numpy()).mean() >= 0.95


def plain_multilayer(adata, *, average_ties):
    """Per gene, the number of up spots and the largest patch."""
    counts = adata.X.toarray() + 1
    levels = np.sort(counts, axis=1).mean(axis=0)[stats.rankdata(counts, "ordinal", axis=1).astype(int) - 1]
    if average_ties:
        tied = counts[:, :, None] == counts[:, None, :]
        levels = (tied * levels[:, None, :]).sum(axis=2) / tied.sum(axis=2)
    images = np.zeros((adata.n_vars, 22, 22), bool)
    images[:, adata.obs["array_row"], adata.obs["array_col"]] = (levels >= 2 * levels.mean(axis=0)).T
    patches = (np.bincount(ndimage.label(image, np.ones((3, 3)))[0].ravel())[1:] for image in images)
    return images.sum(axis=(1, 2)), np.array([sizes.max(initial=0) for sizes in patches])


def test_multilayer_differs_from_the_authors_in_its_ties_alone(toy):
    theirs = toy_reference("multilayer")
    n_up, largest = plain_multilayer(toy, average_ties=False)
    assert list(n_up) == list(theirs["n_up"])
    assert list(largest * (largest >= 2)) == list(theirs["largest_pattern_min2"])
    ours, (n_up, largest) = run(toy, "multilayer"), plain_multilayer(toy, average_ties=True)
    assert list(ours["n_up"]) == list(n_up)
    assert list(np.floor(ours["score"])) == list(largest)
    assert list(ours["largest_pattern"]) == list(largest * (largest >= 10))


def test_multilayer_does_not_call_chance_patches_of_a_large_array():
    table = run(tissues.shuffled(tissues.planted(side=70, lattice=True, log_mean=(0, 0.3))), "multilayer", min_size=4)
    assert (table["n_patterns"] > 0).mean() > 0.5
    assert not table["significant"].any()


def test_sepal_matches_diffusion_step_by_step(toy):
    # squidpy counts one step fewer than the authors do.
    np.testing.assert_allclose(
        run(toy, "sepal")["score"], toy_reference("sepal")["sepal_score_log2"] + 0.001, rtol=0.01
    )


def test_sepal_agrees_with_its_authors_table_for_the_olfactory_bulb():
    theirs = tissues.published("mob_rep11_sepal.tsv.gz", sep="\t", index_col=0).iloc[:, 0]
    bulb = tissues.real("olfactory_bulb")
    bulb = bulb[:, bulb.var_names.isin(theirs.index)].copy()
    ours = run(bulb, "sepal")["score"]
    assert ours.corr(theirs, method="spearman") > 0.7
    assert (ours / theirs).median() == pytest.approx(1, abs=0.1)
    assert len(ours.nlargest(100).index.intersection(theirs.nlargest(100).index)) >= 40


def test_sepal_refuses_a_tissue_without_an_interior(tissue):
    tissue.obsm["spatial"][:, 1] = 0.01 * (np.arange(tissue.n_obs) % 2)
    with pytest.raises(ValueError, match="too few lattice sites"):
        run(tissue, "sepal")


def test_prost_matches_the_authors_index(toy):
    ours, theirs = run(toy, "prost"), toy_reference("prost")
    for name, published in {"score": "PI", "separability": "SEP", "significance": "SIG"}.items():
        np.testing.assert_allclose(ours[name], theirs[published], atol=1e-8)
    assert list(ours["n_foreground"]) == list(theirs["n_foreground"])


def test_prost_is_not_upset_by_a_gene_without_noise(toy):
    counts = toy.X.toarray()
    counts[:, 0] = 5 * (toy.obs["array_col"] > 10)
    toy.X = counts
    table = run(toy, "prost")
    assert table["rank"].iloc[0] == 1
    assert table["score"].nunique() > 60


def test_heartsvg_matches_the_authors_statistics(toy):
    ours, theirs = run(toy, "heartsvg", n_perms=19), toy_reference("heartsvg")
    for series in ("row", "col", "x", "y"):
        np.testing.assert_allclose(ours[f"stat_{series}"], theirs[f"Q_{series}"], rtol=1e-8)
    np.testing.assert_allclose(ours["pval_published"], theirs["pval"], atol=1e-9)


def test_heartsvg_keeps_the_counts_of_shallow_spots():
    tissue = tissues.planted(n_genes=600, log_mean=(-5.5, 0.3))
    assert np.median(tissue.X.getnnz(axis=1)) < 0.015 * tissue.n_vars
    assert set(run(tissue, "heartsvg", n_perms=19)["status"]) == {"ok", "all zero"}


def test_heartsvg_caps_a_small_panel_when_asked(tissue):
    ours = run(tissue, "heartsvg", cap_quantile=0.8, n_perms=19)
    counts = tissue.X.toarray().astype(float)
    floor, cap, largest = np.quantile(counts, [0.25, 0.8, 1], axis=1, keepdims=True)
    tissue.X = np.where(counts < floor, 0, np.minimum(counts, cap)) / largest
    np.testing.assert_allclose(
        ours["score"], run(tissue, "heartsvg", size_factors=None, n_perms=19)["score"], rtol=1e-6
    )


@pytest.mark.parametrize(("scale", "size_factors"), [(0.37, "auto"), (1, "total"), (1, None)])
def test_heartsvg_refuses_a_cap_where_it_does_not_scale_within_spots(tissue, scale, size_factors):
    tissue.X = tissue.X * scale
    with pytest.raises(ValueError, match="cap_quantile does not apply"):
        run(tissue, "heartsvg", cap_quantile=0.9, size_factors=size_factors)


@pytest.mark.parametrize("method", METHODS)
def test_an_array_is_binned_when_asked(method):
    tissue = tissues.planted(side=40, lattice=True, n_genes=8)
    svg.tl.detect(tissue, method, **{"n_bins": 160} if method == "sepal" else {"spots_per_bin": 10})
    section = tissue.uns["svg"][method]["sections"].iloc[0]
    assert section["lattice"] == "binned"
    assert section["n_sites"] == pytest.approx(160, rel=0.3)


def test_sepal_diffuses_the_counts_behind_log_normalised_values(tissue):
    expected, counts = run(tissue, "sepal")["score"], tissue.X.toarray()
    tissue.X = np.log1p(1e4 * counts / counts.sum(axis=1, keepdims=True))
    np.testing.assert_allclose(run(tissue, "sepal")["score"], expected)
    tissue.X **= 1.01
    with pytest.raises(ValueError, match="sepal needs raw counts"):
        run(tissue, "sepal")
