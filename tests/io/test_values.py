"""Values that are not whole counts give the calls of counts, or a refusal that says what to pass."""

import numpy as np
import pytest
from scipy import sparse

import svgenes as svg
from tissues import run
from uneven import assert_right, counted, flat_means, params, with_markers, with_patterns


def expected(counts):
    return np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()


def pearson(counts, rng=None, theta=100):
    mean = expected(counts)
    return np.clip((counts - mean) / np.sqrt(mean + mean**2 / theta), -45, 45)


def sctransform(counts, rng=None):
    typical = np.median(expected(counts), axis=0)
    return np.maximum(np.round(typical + pearson(counts, theta=10) * np.sqrt(typical + typical**2 / 10)), 0)


def fractional(counts, rng):
    return counts * rng.uniform(0.6, 1, counts.shape)


def intensities(counts, rng):
    return (counts + 0.3 * counts[:, 20:].mean(axis=1, keepdims=True)) * rng.lognormal(0, 0.3, counts.shape)


def log_normalised(values):
    return np.log1p(1e4 * values / values.sum(axis=1, keepdims=True))


def scaled(values):
    return (values - values.mean(axis=0)) / values.std(axis=0)


FORMS = {
    "fractional counts": (fractional, "fractional counts"),
    "large intensities": (lambda counts, rng: 300 * intensities(counts, rng), "intensities"),
    "small intensities": (lambda counts, rng: 1e-3 * intensities(counts, rng), "intensities"),
    "arcsinh": (lambda counts, rng: np.arcsinh(20 * intensities(counts, rng)), "logarithms of intensities"),
    "scaled arcsinh": (lambda counts, rng: scaled(np.arcsinh(20 * intensities(counts, rng))), "residuals or scaled"),
    "log-normalised fractions": (lambda counts, rng: log_normalised(fractional(counts, rng)), "normalised values"),
    "logged fractions": (lambda counts, rng: np.log1p(fractional(counts, rng)), "normalised values"),
    "scaled": (lambda counts, rng: scaled(log_normalised(counts)), "residuals or scaled"),
    "Pearson residuals": (pearson, "counts, recovered from Pearson"),
    "detections": (lambda counts, rng: (counts > 0) * 1.0, "detections"),
    "SCTransform": (sctransform, "counts corrected"),
}


def in_form(form, seed=0):
    rng = np.random.default_rng(seed)
    coords, means = flat_means(rng, 1500, 300, level=0.5, spread=0.9)
    means[:, :10] *= 1.5 / means[:, :10].mean(axis=0)
    means[coords[:, 0] > 0.6, :10] *= 2
    adata = counted(coords, means, rng)
    adata.X = FORMS[form][0](adata.X.toarray().astype(float), rng).astype(np.float32)
    return adata


@pytest.mark.parametrize("question", [{}, {"domain_key": "side"}, {"cell_type_key": "kind"}], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_recognised_and_calibrated(form, question):
    adata = in_form(form)
    table = assert_right(adata, power=0.7, **question)
    assert params(adata)["values"].startswith(FORMS[form][1])
    assert (table["pval"][10:] < 0.05).mean() < 0.09
    assert table["effect"][:10].between(0.001, 2).all()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("form", "method"), [(fractional, "multiscale"), (fractional, "moran"), (intensities, "multiscale")]
)
def test_amounts_are_divided_by_depth(form, method, seed):
    rng = np.random.default_rng(seed)
    adata = counted(*with_patterns(*flat_means(rng, n_genes=80), rng), rng)
    adata.X = form(adata.X.toarray(), rng)
    assert_right(adata, method=method)


@pytest.mark.parametrize("level", [0.3, 4])
@pytest.mark.parametrize("layout", [np.asarray, np.asfortranarray, sparse.csc_matrix])
def test_pearson_residuals_give_the_results_of_their_counts(level, layout):
    rng = np.random.default_rng(0)
    adata = counted(*with_markers(*flat_means(rng, 600, 100, level)), rng)
    truth = run(adata, domain_key="side")
    adata.X = layout(pearson(adata.X.toarray().astype(float)).astype(np.float32))
    np.testing.assert_allclose(run(adata, domain_key="side")["score"], truth["score"], rtol=1e-6)


def test_distorted_sctransform_counts_are_refused_unless_the_raw_ones_are_there():
    rng = np.random.default_rng(0)
    adata = counted(*with_markers(*flat_means(rng, 1000, level=0.7)), rng)
    counts, truth = adata.X, run(adata)
    adata.X = sctransform(counts.toarray())
    with pytest.raises(ValueError, match=r"SCTransform.*layers\['counts'\]"):
        svg.tl.detect(adata)
    adata.layers["counts"] = counts
    np.testing.assert_allclose(run(adata)["score"], truth["score"])


def test_users_can_state_the_kind():
    adata = in_form("arcsinh")
    svg.tl.detect(adata, values="intensities")
    assert params(adata)["values"] == "intensities"
    with pytest.raises(ValueError, match="values"):
        svg.tl.detect(adata, values="tpm")
    with pytest.raises(ValueError, match="values='residuals'"):
        svg.tl.detect(in_form("scaled"), values="counts")


def test_one_line_says_what_was_inferred(caplog):
    adata = in_form("fractional counts")
    adata.X[:3] = 0
    svg.tl.detect(adata)
    (line,) = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert "fractional counts" in line
    assert "3 spots without counts" in line
    caplog.clear()
    svg.tl.negative_control(adata)  # It reads the data, and then each null copy.
    assert caplog.text.count("spots without counts") == 1
