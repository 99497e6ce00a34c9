import os
import sys
from itertools import permutations

import numpy as np
import pytest
from scipy import signal, sparse, stats

import tissues
from svgenes._stats import permutation_moments as moments
from svgenes._stats.centred import Centred
from svgenes.methods.kernel_free._image_features import Network, cut_patches
from svgenes.methods.kernel_free._projection import ProjectionNull
from tissues import run, toy_reference

MODEL = "timm/resnet18.a1_in1k"


@pytest.fixture(scope="module")
def resnet():
    try:
        return Network.load(MODEL)
    except Exception as error:  # The extra is absent, or the Hub's client failed in one of its many ways.
        if "CI" in os.environ and not isinstance(error, ImportError):
            raise
        pytest.skip(f"{MODEL} is not available: {error}")


@pytest.fixture
def pictured(tissue):
    """The tissue on an image that is striped under its first domain."""
    y, x = np.mgrid[:400, :500] / 5
    stripes = (x + 0.2 * y < 40) * (np.sin(4 * x) > 0)
    image = np.clip([0.9, 0.7, 0.8] - 0.5 * stripes[..., None], 0, 1)
    tissue.uns["spatial"] = {"slide": {"images": {"hires": image}, "scalefactors": {"tissue_hires_scalef": 5}}}
    return tissue


def test_matches_limma(toy):
    ours, theirs = run(toy, "spade", features_key="features", size_factors="published"), toy_reference("spade")
    np.testing.assert_allclose(ours["score"], theirs["F"], rtol=1e-7)
    np.testing.assert_allclose(ours["pval_published"], theirs["F_P.Value"], rtol=1e-6)
    assert (ours["pval"] >= ours["pval_published"] * (1 - 1e-12)).all()


def test_null_moments_are_those_of_all_orders():
    rng = np.random.default_rng(0)
    columns, gene = rng.exponential(size=(7, 2)), rng.exponential(size=7) ** 2
    basis = np.linalg.qr(columns - columns.mean(axis=0))[0]
    forms = ((np.array(list(permutations(gene))) @ basis) ** 2).sum(axis=1)
    null, sums = ProjectionNull.of(basis), Centred.of_dense(gene[:, None]).power_sums
    assert moments.evaluate(null.variance, sums)[0] == pytest.approx(forms.var())
    assert moments.evaluate(null.third, sums)[0] == pytest.approx(stats.moment(forms, 3))


def test_sparse_genes_on_skewed_features_keep_valid_pvalues():
    null = tissues.planted(side=40, n_genes=3000, n_spatial=0, log_mean=(-5, 0.7))
    null.X = sparse.csr_matrix(null.X > 0, dtype=float)
    null.obsm["rare"] = np.random.default_rng(0).dirichlet([0.05, 0.05, 2], null.n_obs)
    table = run(null, "spade", features_key="rare", size_factors=None).query("status == 'ok'")
    assert (table["pval_published"] < 0.001).mean() > 0.01
    assert (table["pval"] < 0.001).mean() < 0.003
    assert (table["pval"] < 0.05).mean() < 0.06


def test_patches_are_centred_and_extend_the_edge():
    image = np.random.default_rng(0).random((100, 120, 3))
    inner, corner = cut_patches(image, np.array([[40, 70], [0, 0]]))
    assert (inner == image[24:56, 54:86]).all()
    assert (corner[:17, :17] == image[0, 0]).all()
    np.testing.assert_allclose(
        cut_patches(image, np.array([[40, 70]]), 2)[0, 0, 0], image[8:10, 38:40].mean(axis=(0, 1))
    )


def test_vgg_is_a_stack_of_plain_convolutions():
    rng = np.random.default_rng(0)
    layers, pooled = (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28), (2, 7, 14, 21, 28)
    weights, patch = {}, rng.random((32, 32, 3))
    image = (patch - 0.5) / 0.25
    for layer in layers:
        filters = weights[f"features.{layer}.weight"] = rng.normal(0, 0.3, (3, 3, 3, 3))
        bias = weights[f"features.{layer}.bias"] = rng.random(3)
        padded = np.pad(image, [(1, 1), (1, 1), (0, 0)])
        image = np.maximum(np.dstack([signal.correlate(padded, filters[..., k], "valid") for k in range(3)]) + bias, 0)
        if layer in pooled:
            image = image.reshape(len(image) // 2, 2, -1, 2, 3).max(axis=(1, 3))
    assert image.any()
    network = Network("vgg16", weights, np.float32(0.5), np.float32(0.25))
    np.testing.assert_allclose(network.features(patch[None])[0], image.ravel(), rtol=1e-5)


def test_pretrained_features_are_those_of_timm(resnet):
    ramp = np.linspace(0.3, 1, 32, dtype=np.float32)[:, None]
    features = resnet.features(np.random.default_rng(0).random((4, 32, 32, 3)).astype(np.float32) * ramp)
    # From timm 1.0.32 on PyTorch 2.13.0: forward_features.
    np.testing.assert_allclose(features.sum(axis=1), [23.89066, 31.03338, 28.52635, 28.97663], rtol=1e-4)
    assert list(features.argmax(axis=1)) == [292, 366, 292, 366]


def test_finds_the_genes_that_follow_the_image(resnet, pictured):
    table = run(pictured, "spade", model=MODEL)
    assert set(table["score"].nlargest(3).index) == {"g0", "g2", "g4"}


def test_a_missing_extra_names_the_install_command(pictured, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ImportError, match=r'pip install "svgenes\[image\]".*pip install ".\[image\]"'):
        run(pictured, "spade")


def test_an_unknown_architecture_is_refused(pictured, tmp_path):
    pytest.importorskip("huggingface_hub")
    pytest.importorskip("safetensors")
    (tmp_path / "config.json").write_text('{"architecture": "vit_base"}')
    with pytest.raises(ValueError, match="none of timm's vgg11"):
        run(pictured, "spade", model=str(tmp_path))


def test_needs_an_image_under_the_spots(pictured):
    pictured.obsm["spatial"] += 1000
    with pytest.raises(ValueError, match="outside the tissue image"):
        run(pictured, "spade")
    del pictured.uns["spatial"]
    with pytest.raises(ValueError, match="needs a tissue image"):
        run(pictured, "spade")


@pytest.mark.parametrize("option", [{"model": MODEL}, {"patch_size": 64}])
def test_image_options_are_refused_beside_own_features(toy, option):
    with pytest.raises(ValueError, match="do not apply to features_key"):
        run(toy, "spade", features_key="features", **option)


def test_more_components_than_features_are_refused(toy):
    with pytest.raises(ValueError, match="n_components=4 is more than the 3 features"):
        run(toy, "spade", features_key="features", n_components=4)
