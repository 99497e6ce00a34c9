import anndata as ad
import numpy as np
import pytest
from scipy import optimize, sparse
from sklearn.metrics import adjusted_rand_score

import svgenes as svg
from svgenes._tools.expression import Expression
from svgenes._tools.spagcn import loss_gradient, soft_assignments
from tissues import planted, published, real


def layered(seed=0):
    return planted(side=26, n_genes=80, n_spatial=20, seed=seed)


def agreement(adata, truth="domain"):
    labelled = adata.obs[[truth, "spatial_domain"]].dropna()
    return adjusted_rand_score(labelled[truth], labelled["spatial_domain"])


@pytest.mark.parametrize("method", ["mixture", "spagcn"])
def test_recovers_planted_domains_whatever_the_threads_and_order(method):
    tissue = layered()
    mixed = tissue[::-1].copy()
    svg.tl.domains(tissue, 3, method=method, n_jobs=1)
    svg.tl.domains(mixed, 3, method=method, n_jobs=2)
    assert agreement(tissue) > 0.8
    assert tissue.obs["spatial_domain"].equals(mixed.obs["spatial_domain"][::-1])
    assert tissue.obs["spatial_domain"].value_counts(sort=False).is_monotonic_decreasing
    assert ("multiscale" in tissue.uns["svg"]) == (method == "mixture")


def test_labels_mean_the_same_in_sections_that_differ_in_level():
    study = ad.concat({"a": layered(0), "b": layered(1)}, label="section", index_unique="-")
    svg.tl.domains(study, 3)
    assert agreement(study) > 0.8


def test_spagcn_reads_the_image():
    tissue = layered()
    pixels = np.random.default_rng(0).random((80, 100, 3))
    with pytest.raises(ValueError, match="needs a tissue image"):
        svg.tl.domains(tissue, 3, method="spagcn", histology=True)
    tissue.uns["spatial"] = {"a": {"images": {"lowres": pixels}, "scalefactors": {"tissue_lowres_scalef": 1}}}
    plain, stained = (svg.tl.domains(tissue, 5, method="spagcn", histology=each, copy=True) for each in (False, True))
    assert not plain.obs["spatial_domain"].equals(stained.obs["spatial_domain"])


def test_spagcn_gradient_is_that_of_its_loss():
    rng = np.random.default_rng(0)
    embedded, centres, target = rng.normal(size=(7, 3)), rng.normal(size=(4, 3)), rng.dirichlet(np.ones(4), 7)

    def loss(flat):
        return -(target * np.log(soft_assignments(flat.reshape(7, 3), centres)[0] + 1e-6)).sum() / 7

    numerical = optimize.approx_fprime(embedded.ravel(), loss)
    np.testing.assert_allclose(loss_gradient(embedded, centres, target).ravel(), numerical, atol=1e-6)


def test_components_match_a_dense_svd():
    rng = np.random.default_rng(0)
    dense = rng.poisson(np.exp(rng.normal(size=(200, 3)) @ rng.normal(0, 0.5, (3, 40)))).astype(float)
    left, singular, _ = np.linalg.svd(dense - dense.mean(axis=0), full_matrices=False)
    scores = Expression([sparse.csc_array(dense)]).components(3, seed=0)[0]
    np.testing.assert_allclose(abs(scores), abs(left[:, :3] * singular[:3]), atol=1e-3)


def test_domains_forced_on_noise_have_no_markers():
    noise = planted(side=30, n_genes=300, n_spatial=0)
    # Cell states that are not spatial: a split of each count would leak them into the labels.
    state = np.random.default_rng(1).random((noise.n_obs, 1)) < 0.5
    noise.X = noise.X.toarray() * np.where(state & (np.arange(300) < 60), 3, 1)
    svg.tl.domain_markers(noise, 4)
    assert not noise.var["domain_marker"].any()
    assert (noise.var["svg_domain_pval"] < 0.05).mean() < 0.09


def test_real_domains_keep_their_markers():
    tissue = layered()
    svg.tl.domain_markers(tissue, 3)
    assert agreement(tissue) > 0.7
    assert tissue.var["domain_marker"][:20].all()
    assert tissue.uns["svg"]["domain_markers"]["params"]["n_spots"] == tissue.n_obs // 2


def test_drawn_labels_are_refused_until_replaced(tissue):
    svg.tl.domains(tissue, 3)
    tissue.obs["renamed"] = tissue.obs["spatial_domain"].cat.rename_categories(["x", "y", "z"])
    for adata, key in [(tissue, "spatial_domain"), (tissue, "renamed"), (tissue[:200].copy(), "spatial_domain")]:
        with pytest.raises(ValueError, match=r"svg\.tl\.domain_markers"):
            svg.tl.detect(adata, domain_key=key)
    tissue.obs["spatial_domain"] = tissue.obs["cell_type"]
    svg.tl.detect(tissue, domain_key="spatial_domain")


def test_dlpfc_markers_include_the_published_ones():
    section = real("dlpfc_151673")
    svg.tl.domain_markers(section, 7)
    known = section.var_names.isin(published("dlpfc_151673_spagcn.csv.gz")["genes"])
    assert section.var["domain_marker"][known].mean() > 0.9


def test_drawing_again_neither_clears_old_labels_nor_lends_them_markers(tissue):
    svg.tl.domain_markers(tissue, 3)
    tissue.obs["three"] = tissue.obs["spatial_domain"]
    svg.tl.domains(tissue, 4)
    tissue.obs["four"] = tissue.obs["spatial_domain"]
    svg.tl.domains(tissue, 2)
    for key in ("three", "four"):
        with pytest.raises(ValueError, match="same counts"):
            svg.tl.detect(tissue, domain_key=key)
    with pytest.raises(ValueError, match="has changed since"):
        svg.tl.export_markers(tissue)
