import anndata as ad
import numpy as np
import pytest
from scipy import sparse
from sklearn.metrics import adjusted_rand_score

import svgenes as svg
from svgenes._tools import modules
from svgenes._tools.patches import SharedPatterns
from tissues import planted, real


@pytest.fixture
def four_modules():
    """Four modules of 25 genes, 10 genes with a pattern each of their own, and 190 without."""
    rng = np.random.default_rng(0)
    x, y = (coords := rng.uniform(size=(2500, 2))).T
    shapes = np.c_[x, np.hypot(x - 0.3, y - 0.7) < 0.2, np.sin(12 * y), abs(np.hypot(x - 0.6, y - 0.4) - 0.3) < 0.06]
    strays = np.cos(coords @ rng.normal(0, 20, (2, 10)) + rng.uniform(0, 7, 10))
    fields = np.c_[np.repeat(shapes, 25, axis=1), strays]
    fields = np.c_[(fields - fields.mean(axis=0)) / fields.std(axis=0), np.zeros((2500, 190))]
    mean = (
        rng.lognormal(0, 0.4, (2500, 1)) * rng.lognormal(-0.5, 0.7, 300) * np.exp(rng.uniform(0.3, 0.6, 300) * fields)
    )
    adata = ad.AnnData(sparse.csr_matrix(rng.poisson(mean * rng.gamma(4, 0.25, mean.shape))), obsm={"spatial": coords})
    adata.var["truth"] = np.r_[np.repeat(np.arange(4), 25), np.full(200, -1)]
    adata.obsm["shapes"] = shapes
    return adata


def test_planted_modules_are_recovered_and_strays_left_out(four_modules):
    svg.tl.modules(four_modules)
    found = four_modules.var["svg_module"]
    assert list(found.cat.categories) == ["M1", "M2", "M3", "M4"]
    assert adjusted_rand_score(four_modules.var["truth"], found.cat.codes) >= 0.9
    assert found[100:110].isna().sum() >= 8
    for module in range(4):
        name = found[25 * module : 25 * module + 25].mode()[0]
        assert np.corrcoef(four_modules.obsm["svg_modules"][name], four_modules.obsm["shapes"][:, module])[0, 1] > 0.8
    assert "length_scale" in svg.get.results(four_modules)
    assert svg.get.results(four_modules, "modules")["module"].notna().sum() == found.notna().sum()
    assert svg.tl.modules(four_modules, 2, copy=True).obsm["svg_modules"].shape[1] == 2


def test_known_genes_find_the_rest_of_their_module(four_modules):
    svg.tl.modules(four_modules, like=["50", "51"])
    truth = four_modules.var.loc[svg.get.results(four_modules).index, "truth"]
    assert (truth[:20] == 2).all()
    # Module 3's ring lies on two of the stripes, so its best genes are truly alike to theirs.
    assert (truth[truth != 3][:25] == 2).all()
    with pytest.raises(KeyError, match="no gene 'x'"):
        svg.tl.modules(four_modules, like="x")


def test_noise_has_no_modules():
    noise = planted(side=30, n_genes=200, n_spatial=0)
    svg.tl.modules(noise)
    assert noise.var["svg_module"].isna().all()


def test_dlpfc_modules_follow_its_layers():
    section = real("dlpfc_151673")
    svg.tl.modules(section)
    peak = section.obsm["svg_modules"].groupby(section.obs["layer"], observed=True).mean().idxmax()
    assert list(peak[section.var.loc[["MOBP", "PCP4", "KRT17"], "svg_module"]]) == ["WM", "L5", "L6"]


def test_like_refuses_the_options_of_grouping(tissue):
    with pytest.raises(ValueError, match="forms no modules"):
        svg.tl.modules(tissue, like="g0", min_likeness=0.8)


def source_of(adata):
    return adata.uns["svg"]["modules"]["params"]["genes_from"]


def test_a_run_on_other_coordinates_or_spots_does_not_choose_the_genes(four_modules):
    expected = svg.tl.modules(four_modules, copy=True).var["svg_module"]
    four_modules.obsm["other"] = np.random.default_rng(1).uniform(size=(2500, 2))
    svg.tl.detect(four_modules, spatial_key="other")
    svg.tl.detect(four_modules, mask_obs=np.arange(2500) < 200, key_added="few")
    before = svg.get.results(four_modules), four_modules.var["svg_rank"].copy()
    svg.tl.modules(four_modules)
    assert source_of(four_modules) == "multiscale_2"
    assert four_modules.var["svg_module"].equals(expected)
    assert svg.get.results(four_modules).equals(before[0])
    assert four_modules.var["svg_rank"].equals(before[1])
    subset = four_modules[:, ::-2].copy()
    svg.tl.modules(subset)
    assert source_of(subset) == "multiscale_2"
    assert adjusted_rand_score(subset.var["truth"], subset.var["svg_module"].cat.codes) >= 0.85


def test_modules_within_one_cell_type():
    """Each type has two patterns of its own, and markers that follow where the type is common."""
    rng = np.random.default_rng(0)
    x, y = (coords := rng.uniform(size=(3000, 2))).T
    is_t = rng.random(3000) < 0.3 + 0.4 * (x > 0.5)
    fields = np.c_[is_t * np.sin(7 * y), is_t * np.cos(9 * x), ~is_t * np.sin(7 * (x + y)), is_t, np.zeros((3000, 4))]
    adata = ad.AnnData(rng.poisson(3 * np.exp(0.8 * np.repeat(fields, 10, axis=1))), obsm={"spatial": coords})
    adata.obs["type"] = np.where(is_t, "T", "other")
    svg.tl.modules(adata, cell_type_key="type", cell_type="T")
    assert source_of(adata) == "multiscale_cell_type"
    assert adjusted_rand_score(np.repeat([0, 1, 2], [10, 10, 60]), adata.var["svg_module"].cat.codes) >= 0.9
    assert (adata.obsm["svg_modules"]["M1"].notna() == is_t).all()
    for arguments, message in [
        ({"cell_type": "T"}, "needs cell_type_key"),
        ({"cell_type_key": "type"}, "needs cell_type"),
        ({"cell_type_key": "type", "cell_type": "t"}, "Did you mean 'T'"),
    ]:
        with pytest.raises(ValueError, match=message):
            svg.tl.modules(adata, **arguments)


def test_finding_only_the_leading_directions_gives_the_same_likeness(monkeypatch):
    rng = np.random.default_rng(0)
    patterns = rng.normal(size=(400, 6)) @ rng.normal(size=(6, 150))
    profiles = (patterns[:, None] + 2 * rng.normal(size=(400, 2, 150))).astype(np.float32)
    products = profiles[:, 0] @ profiles[:, 1].T
    shared = SharedPatterns((products + products.T) / 2, np.ones(400), (profiles**2).sum(axis=(1, 2)), 150)
    few = modules.pattern_vectors(shared)
    monkeypatch.setattr(modules, "_FEW_GENES", 400)
    exact = modules.pattern_vectors(shared)
    assert few.shape == exact.shape == (400, 6)
    np.testing.assert_allclose(few @ few.T, exact @ exact.T, atol=1e-4)


def test_weak_genes_of_one_pattern_are_not_split_into_many_modules(monkeypatch):
    rng, truth = np.random.default_rng(0), np.repeat(np.arange(3), 300)
    vectors = 0.86 * modules.unit_rows(np.eye(8)[truth] + 0.2 * rng.normal(size=(900, 8)))
    labels, _ = modules.find_modules(vectors, n_modules=None, min_genes=5, min_likeness=0.6)
    assert labels.max() == 2
    assert adjusted_rand_score(truth[labels >= 0], labels[labels >= 0]) == 1
    assert (labels >= 0).mean() > 0.8
    monkeypatch.setattr(modules, "_without_twins", lambda vectors, labels, min_likeness: labels)
    assert modules.find_modules(vectors, n_modules=None, min_genes=5, min_likeness=0.6)[0].max() > 10
