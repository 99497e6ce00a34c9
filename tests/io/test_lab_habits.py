"""What labs do to an object must not change the kind of its calls: real sections, with genes of known truth added."""

from functools import cache

import anndata as ad
import numpy as np
import pytest
import scanpy as sc
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import svgenes as svg
from tissues import real
from uneven import field

pytestmark = pytest.mark.filterwarnings(
    "ignore:::scanpy", "ignore::UserWarning", "ignore::FutureWarning", "ignore::numba.NumbaWarning"
)

SECTIONS = [
    "breast_cancer_4_sections", "cosmx_lung", "dlpfc_151673", "dlpfc_4sections", "olfactory_bulb", "osmfish_cortex",
    "seqfish_embryo", "slideseq_cerebellum", "slideseq_ovary", "st_her2_3patients", "st_her2_3sections",
    "starmap_cortex_3d", "starmap_mpfc", "visium_placenta", "xenium_breast", "xenium_mouse_brain",
]  # fmt: skip
N_SPATIAL, N_FLAT = 10, 60


@cache
def with_known_genes(name):
    """A part of the section, in which added genes, that follow its totals, are the most of all genes."""
    adata, rng = real(name), np.random.default_rng(0)
    totals, coords = adata.X.sum(axis=1).A1, adata.obsm["spatial"][:, :2].astype(float)
    near = np.sort(np.argsort(np.linalg.norm(coords - np.median(coords, axis=0), axis=1))[:2500])
    genes = np.sort(rng.choice(np.flatnonzero(adata.X.getnnz(axis=0) > 20), 25, replace=False))
    adata, totals, coords = adata[near][:, genes], totals[near], coords[near]
    means = np.outer(totals / totals.mean(), rng.uniform(0.5, 3, N_SPATIAL + N_FLAT))
    for gene in range(N_SPATIAL):
        means[:, gene] *= np.exp(0.8 * field(coords / coords.std(axis=0).max(), 0.6, rng))
    counts = sparse.csr_matrix(np.c_[rng.poisson(means), np.minimum(adata.X.toarray(), 20)], dtype=np.float32)
    planted = ad.AnnData(counts, adata.obs.copy(), obsm={"spatial": adata.obsm["spatial"].copy()})
    known = [f"spatial{n}" for n in range(N_SPATIAL)] + [f"flat{n}" for n in range(N_FLAT)]
    planted.var_names = [*known, *adata.var_names]
    return planted


def quality_control(adata, rng):
    sc.pp.calculate_qc_metrics(adata, percent_top=None, inplace=True)
    adata = adata[adata.obs["total_counts"] > adata.obs["total_counts"].quantile(0.1)].copy()
    sc.pp.filter_genes(adata, min_cells=3)
    return adata


def sample_of_spots(adata, rng):
    return adata[rng.permutation(adata.n_obs)[: adata.n_obs * 4 // 5]].copy()


def chosen_genes(adata, rng):
    svg.tl.detect(adata)
    return adata[:, adata.var_names.str.match(r"spatial|flat\d$")].copy()


def joined_with_a_deeper_sample(adata, rng):
    other = adata.copy()
    other.X = sparse.csr_matrix(other.X.multiply(rng.integers(1, 4, adata.n_vars)))
    return ad.concat({"first": adata, "second": other}, label="Sample_Name", index_unique="-")


def from_seurat(adata, rng):
    obs = adata.obs.rename(columns={"section": "orig.ident"}).assign(nCount_Spatial=adata.X.sum(axis=1).A1)
    if "orig.ident" not in obs:
        obs["orig.ident"] = "SeuratProject"
    return ad.AnnData(adata.X.tocsc().astype(float), obs, adata.var, obsm={"spatial": adata.obsm["spatial"][:, ::-1]})


def log_normalised(adata, rng):
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    return adata


def scaled(adata, rng):
    sc.pp.scale(adata := log_normalised(adata, rng), max_value=10)
    return adata


def regressed(adata, rng):
    adata.layers["counts"], adata.obs["depth"] = adata.X.copy(), adata.X.sum(axis=1).A1
    sc.pp.regress_out(adata := log_normalised(adata, rng), "depth")
    return adata


def pearson_residuals(adata, rng):
    sc.pp.filter_cells(adata, min_counts=1)
    sc.experimental.pp.normalize_pearson_residuals(adata)
    return adata


def unchanged(adata, rng):
    return adata


RESHAPING = [unchanged, quality_control, sample_of_spots, chosen_genes, joined_with_a_deeper_sample, from_seurat]
PREPROCESSING = [unchanged, log_normalised, scaled, regressed, pearson_residuals]


@pytest.mark.parametrize("name", SECTIONS)
@settings(max_examples=max(settings().max_examples // 6, 1))
@given(st.sampled_from(RESHAPING), st.sampled_from(PREPROCESSING), st.integers(0, 99))
def test_calls_keep_their_kind(name, reshape, preprocess, seed):
    rng = np.random.default_rng(seed)
    adata = preprocess(reshape(with_known_genes(name).copy(), rng), rng)
    svg.tl.detect(adata)
    called = adata.var["spatially_variable"]
    assert called.filter(like="spatial").mean() >= 0.8
    assert called.filter(like="flat").sum() <= 4


@pytest.mark.parametrize("name", SECTIONS)
def test_every_section_runs_with_no_arguments(name):
    svg.tl.detect(adata := real(name))
    assert svg.get.results(adata)["significant"][:20].all()
