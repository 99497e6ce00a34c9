from contextlib import nullcontext
from types import SimpleNamespace

import anndata as ad
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, sparse
from sklearn.metrics import adjusted_rand_score

import svgenes as svg
from stripes import striped
from svgenes._tools.chosen import ChosenGenes
from svgenes._tools.expression import components, principal_axes
from svgenes._tools.mixture import Mixture
from svgenes._tools.spagcn import loss_slopes, soft_assignments
from tissues import planted, published, real, shuffled


def layered(seed=0):
    return planted(side=26, n_genes=80, n_spatial=20, seed=seed)


def agreement(adata, truth="domain"):
    labelled = adata.obs[[truth, "spatial_domain"]].dropna()
    return adjusted_rand_score(labelled[truth], labelled["spatial_domain"])


@pytest.mark.parametrize("method", ["ensemble", "mixture", "spagcn"])
def test_recovers_planted_domains_whatever_the_threads_and_order(method):
    tissue = layered()
    mixed = tissue[::-1].copy()
    svg.tl.domains(tissue, 3, method=method, n_jobs=1)
    svg.tl.domains(mixed, 3, method=method, n_jobs=2)
    assert agreement(tissue) > 0.8
    assert tissue.obs["spatial_domain"].equals(mixed.obs["spatial_domain"][::-1])
    assert tissue.obs["spatial_domain"].value_counts(sort=False).is_monotonic_decreasing
    assert ("multiscale" in tissue.uns["svg"]) == (method != "spagcn")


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
        return -(target.T * np.log(soft_assignments(flat.reshape(7, 3), centres)[0] + 1e-6)).sum() / 7

    slopes = loss_slopes(*soft_assignments(embedded, centres), target.T)
    gradient = np.einsum("cs,sck->sk", slopes, embedded[:, None] - centres)
    np.testing.assert_allclose(gradient.ravel(), optimize.approx_fprime(embedded.ravel(), loss), atol=1e-6)


def test_components_match_a_dense_svd():
    rng = np.random.default_rng(0)
    dense = rng.poisson(np.exp(rng.normal(size=(200, 3)) @ rng.normal(0, 0.5, (3, 40)))).astype(float)
    left, singular, _ = np.linalg.svd(dense - dense.mean(axis=0), full_matrices=False)
    source = SimpleNamespace(n_nonzero=np.full(40, 200), read=lambda genes: sparse.csc_array(dense[:, genes]))
    chosen = ChosenGenes(SimpleNamespace(n_spots=200, seed=0, n_jobs=1), lambda: nullcontext(source), np.arange(40))
    scores = components([chosen], 3)[0]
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


def test_sections_with_different_regions_and_batch_effects_share_labels():
    parts = [striped(regions, seed=seed, batch=0.5) for seed, regions in enumerate(["ABC", "CD", "BCDD"])]
    study = ad.concat(parts, label="section", index_unique="-")
    svg.tl.domains(study, 4)
    assert agreement(study) > 0.9


def test_a_thin_layer_is_kept_beside_a_large_region():
    tissue = striped("AAAAAAAABCCC", width=2)
    svg.tl.domains(tissue, 3)
    assert agreement(tissue) > 0.95


@pytest.mark.parametrize("regions", ["AB", "ABCDE"])
def test_auto_finds_the_planted_number_and_shows_why(regions):
    tissue = striped(regions)
    svg.tl.domains(tissue, "auto")
    evidence = svg.get.results(tissue, by="evidence")
    assert evidence["n_domains"][evidence["chosen"]].item() == tissue.obs["spatial_domain"].nunique() == len(regions)
    gained, needed = svg.pl.domain_evidence(tissue, show=False).lines
    np.testing.assert_array_equal(gained.get_ydata(), evidence["information"])
    assert (gained.get_ydata() <= needed.get_ydata() + 1e-9).all()


def test_tissue_without_structure_has_one_domain():
    noise = shuffled(striped("ABC"))
    svg.tl.domains(noise, "auto")
    assert list(noise.obs["spatial_domain"].cat.categories) == ["0"]
    with pytest.raises(ValueError, match="no spatial structure"):
        svg.tl.domain_markers(noise, "auto")


def test_confidence_never_outlives_its_labels():
    tissue = layered()
    svg.tl.domains(tissue, 3)
    assert tissue.obs["spatial_domain_confidence"].median() > 0.9
    svg.tl.domains(tissue, 3, method="mixture")
    assert tissue.obs["spatial_domain_confidence"].isna().all()


def test_large_sections_are_pooled_into_patches(monkeypatch):
    monkeypatch.setattr("svgenes._tools.neighborhoods.MOST_NODES", 300)
    tissue = striped("ABC", width=14)
    svg.tl.domains(tissue, 3)
    assert agreement(tissue) > 0.85


def test_one_cell_type_is_divided_alone():
    tissue = striped("ABC")
    tissue.obs["type"] = np.random.default_rng(0).choice(["T", "B"], tissue.n_obs)
    svg.tl.domains(tissue, 3, cell_type_key="type", cell_type="T")
    assert tissue.obs["spatial_domain"].notna().equals(tissue.obs["type"] == "T")
    assert agreement(tissue) > 0.8
    with pytest.raises(ValueError, match="needs cell_type"):
        svg.tl.domains(tissue, 3, cell_type_key="type")


def stained(tissue):
    """With an image in which each region has a shade of its own."""
    x, y = tissue.obsm["spatial"].astype(int).T
    pixels = np.zeros((y.max() + 1, x.max() + 1, 3))
    pixels[y, x] = tissue.obs["domain"].cat.codes.to_numpy()[:, None] % 2
    tissue.uns["spatial"] = {"a": {"images": {"lowres": pixels}, "scalefactors": {"tissue_lowres_scalef": 1}}}
    return tissue


def test_the_image_keeps_smoothing_from_crossing_borders():
    tissue = stained(striped("AAAAABCCCCC", width=2, fold=2))
    plain, helped = (svg.tl.domains(tissue, 3, smoothing=8, histology=each, copy=True) for each in (False, True))
    assert agreement(helped) > max(agreement(plain), 0.9)


def test_borders_leave_the_image_visible():
    ax = svg.pl.domains(stained(striped("ABC")), "domain", borders=True, show=False)
    spots, *outlines = ax.collections
    assert (spots.get_alpha(), ax.images[0].get_alpha(), len(outlines)) == (0, 1, 3)


def test_spagcn_runs_whole_without_double_dipping():
    whole = {"method": "spagcn", "domain_method": "spagcn", "histology": True, "n_meta_steps": 2}
    tissue = stained(striped("ABC"))
    svg.tl.domain_markers(tissue, 3, **whole)
    assert agreement(tissue) > 0.8
    assert list(np.flatnonzero(tissue.var["domain_marker"])) == list(range(24))
    assert svg.get.results(tissue, by="group")["meta_gene_weight"].any()
    noise = shuffled(tissue)
    svg.tl.domain_markers(noise, 3, **whole)
    assert (noise.var["svg_domain_pval"] < 0.01).sum() <= 2


def test_a_blend_of_two_groups_goes_before_a_small_distinct_one():
    means = np.array([[0, 0], [10, 0], [5, 0.5], [0, 3.0]])
    kept = Mixture(np.array([500, 500, 400, 40.0]), means, np.eye(2)).without_most_redundant(least_size=10)
    np.testing.assert_array_equal(kept.means, means[[0, 1, 3]])


@pytest.mark.parametrize("shape", [(30, 8), (8, 30)])
def test_principal_axes_match_a_dense_svd(shape):
    values = np.random.default_rng(0).normal(size=shape)
    np.testing.assert_allclose(abs(principal_axes(values, 3)), abs(np.linalg.svd(values)[2][:3].T), atol=1e-8)


@settings(max_examples=5, deadline=None, derandomize=True)
@given(st.integers(2, 9), st.sampled_from([1, 3, 30]), st.sampled_from([2, 3]), st.booleans())
def test_there_are_as_many_domains_as_were_asked_for(n_domains, n_genes, n_axes, is_signed):
    tissue = planted(side=8, n_genes=n_genes, n_spatial=n_domains % 2, n_axes=n_axes, seed=n_domains)
    if is_signed:
        tissue.X = np.random.default_rng(0).normal(size=tissue.shape)
    svg.tl.domains(tissue, np.int8(n_domains))
    assert tissue.obs["spatial_domain"].nunique() == n_domains
    assert tissue.obs["spatial_domain_confidence"].between(0, 1 + 1e-6).all()


def test_cortical_layers_are_recovered_and_errors_have_low_confidence():
    section = real("starmap_mpfc")
    svg.tl.domains(section, 4)
    assert agreement(section, "region") > 0.84
    obs = section.obs
    is_right = obs["region"] == obs.groupby("spatial_domain", observed=True)["region"].transform(lambda x: x.mode()[0])
    assert obs["spatial_domain_confidence"][~is_right].mean() < obs["spatial_domain_confidence"][is_right].mean() - 0.1


def test_spagcn_trained_on_a_sample_finds_the_same_domains(monkeypatch):
    tissue = striped("ABC", width=20)
    whole = svg.tl.domains(tissue, 3, method="spagcn", copy=True).obs["spatial_domain"]
    monkeypatch.setattr("svgenes._tools.spagcn._TRAINING_SPOTS", 300)
    sampled = svg.tl.domains(tissue, 3, method="spagcn", copy=True).obs["spatial_domain"]
    assert adjusted_rand_score(whole, sampled) > 0.98
    assert adjusted_rand_score(tissue.obs["domain"], sampled) > 0.95
