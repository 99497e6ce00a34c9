"""Celina and STANCE."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, sparse

import svgenes as svg
from spilled_tissues import spots
from svgenes.methods.cell_type._components import Components
from tissues import run, toy_reference


def assert_like_original(toy, method, reference, cell_type_key, *, typical):
    theirs = -np.log10(toy_reference(reference).set_index("group", append=True)["pval"])
    ours = run(toy, method, by="group", cell_type_key=cell_type_key).astype({"gene": str, "group": str})
    ours = ours.set_index(["gene", "group"])["score"][theirs.index].dropna()
    assert len(ours) > 0.9 * len(theirs)
    # The originals' p-values saturate near the precision of a double.
    error = (ours - theirs)[theirs < 14].abs()
    assert error.median() < typical
    assert error.max() < 0.3


@pytest.mark.parametrize(("reference", "key"), [("celina", "proportions"), ("celina_labels", "cell_type")])
def test_celina_gives_the_originals_pvalues(toy, reference, key):
    assert_like_original(toy, "celina", reference, key, typical=0.01)


def test_stance_gives_the_originals_bandwidth_and_both_stages(toy):
    assert_like_original(toy, "stance", "stance_types", "proportions", typical=0.02)
    svg.tl.detect(toy, "stance", cell_type_key="proportions", size_factors="published")
    theirs = -np.log10(toy_reference("stance")["p_value"])
    np.testing.assert_allclose(svg.get.results(toy)["score"][theirs.index], theirs, rtol=0.02, atol=0.02)
    assert toy.uns["svg"]["stance"]["sections"]["bandwidth"][0] == pytest.approx(0.1314424, rel=0.01)


def test_components_match_restricted_likelihood_on_dense_matrices():
    rng = np.random.default_rng(0)
    owner = np.repeat(np.arange(3), 6)
    columns = rng.normal(size=(80, 18)) + rng.normal(size=(80, 1))
    y = columns @ (rng.normal(size=18) * np.array([1, 0.3, 0])[owner]) + rng.normal(size=80)
    kernels = np.array([columns[:, owner == k] @ columns[:, owner == k].T for k in range(3)])
    found = Components(columns.T @ columns, owner, 80).tests((columns.T @ y)[None], np.array([y @ y]))[:, 0]
    for tested, kernel in enumerate(kernels):

        def covariance(ratios, tested=tested):
            return np.eye(80) + np.tensordot(ratios, np.delete(kernels, tested, axis=0), 1)

        def deviance(ratios):
            return np.linalg.slogdet(covariance(ratios))[1] + 80 * np.log(y @ np.linalg.solve(covariance(ratios), y))

        precision = np.linalg.inv(covariance(optimize.minimize(deviance, [0.1, 0.1], bounds=[(0, 50)] * 2).x))
        product = precision @ kernel
        statistic = 80 * (y @ product @ precision @ y) / (y @ precision @ y)
        np.testing.assert_allclose(found[:2, tested], [statistic, np.trace(product)], rtol=0.02)


def layered(n_markers):
    """Types whose shares vary along y. Gene 0 rises along x in type A; the others mark a type, with no pattern."""
    rng = np.random.default_rng(0)
    coords = rng.uniform(size=(800, 2))
    weights = rng.gamma(0.3 + np.c_[coords[:, 1], 1 - coords[:, 1], np.full(800, 0.5)])
    weights /= weights.sum(axis=1, keepdims=True)
    rates = rng.lognormal(0, 0.5, n_markers) * np.where(np.arange(n_markers) % 3 == np.arange(3)[:, None], 3, 1)
    rising = 20 * (1 + weights[:, 0] * (np.exp(2.5 * (coords[:, 0] - 0.5)) - 1))
    adata = ad.AnnData(sparse.csr_matrix(rng.poisson(np.c_[rising, weights @ rates]).astype(float)))
    adata.obsm["spatial"], adata.obsm["types"] = coords, pd.DataFrame(weights, adata.obs_names, list("ABC"))
    return adata


@pytest.mark.parametrize("method", ["celina", "stance"])
def test_markers_of_layered_types_are_not_called(method):
    table = run(layered(300), method, cell_type_key="types", size_factors=None)
    assert list(table.index[table["significant"]]) == ["0"]
    assert table["group"]["0"] == "A"
    assert (table["pval"][1:] < 0.05).mean() < 0.08


def test_stance_puts_a_pattern_down_to_its_own_type():
    table = run(layered(12), "stance", by="group", cell_type_key="types", size_factors=None)
    pvalues = table[table["gene"] == "0"].set_index("group")["pval"]
    assert pvalues["A"] < 1e-10
    assert pvalues[["B", "C"]].min() > 0.01


@pytest.mark.parametrize("method", ["celina", "stance"])
@pytest.mark.parametrize("key", ["proportions", "main type"])
def test_patches_of_a_large_section_change_the_evidence_little(method, key, monkeypatch):
    tissue = spots(n_spots=12_000, n_genes=20, n_types=2, strength=0.15)
    tissue.obs["main type"] = tissue.obsm["proportions"].idxmax(axis=1)
    pooled = run(tissue, method, by="group", cell_type_key=key).set_index(["gene", "group"])
    for module in ("_type_kernels", method):
        monkeypatch.setattr(f"svgenes.methods.cell_type.{module}.MOST_PATCHES", 12_000)
    exact = run(tissue, method, by="group", cell_type_key=key).set_index(["gene", "group"])
    for column in ("pval", "pval_published"):
        error = (np.log10(pooled[column] / exact[column]) / np.log10(exact[column]).clip(upper=-1)).abs()
        assert 0 < error.median() < 0.025
        assert error.max() < 0.2


@pytest.mark.parametrize("method", ["celina", "stance"])
def test_patches_keep_pvalues_valid_for_sparse_genes_and_a_local_type(method):
    rng = np.random.default_rng(0)
    coords = rng.uniform(size=(8000, 2))
    weights = rng.gamma(np.c_[np.ones((8000, 2)), 0.01 + (np.hypot(*coords.T) < 0.3)])
    adata = ad.AnnData(sparse.csr_matrix(rng.poisson(np.geomspace(0.01, 0.5, 300), (8000, 300)).astype(float)))
    adata.obsm["spatial"], adata.obsm["types"] = coords, weights / weights.sum(axis=1, keepdims=True)
    pvalues = run(adata, method, by="group", cell_type_key="types", size_factors=None)["pval"].dropna()
    assert 0.01 < (pvalues < 0.05).mean() < 0.07
    assert pvalues.min() > 1e-4
