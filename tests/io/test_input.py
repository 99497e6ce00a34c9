"""The rules for input, on a method that is quick and deterministic."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import svgenes as svg
from tissues import planted, run


def unsorted_with_zeros_and_repeats(counts):
    rows, genes = np.nonzero(counts + (np.arange(counts.shape[1]) == 3))
    genes, values = np.c_[genes, genes], np.c_[np.floor(counts[rows, genes] / 2), np.ceil(counts[rows, genes] / 2)]
    order = np.lexsort((-genes[:, 0], rows))
    starts = 2 * np.searchsorted(rows, np.arange(len(counts) + 1))
    return sparse.csr_matrix((values[order].ravel(), genes[order].ravel(), starts), shape=counts.shape)


FORMS = {
    "dense": np.asarray,
    "fortran int64": lambda counts: np.asfortranarray(counts, np.int64),
    "float16": lambda counts: counts.astype(np.float16),
    "csc matrix": sparse.csc_matrix,
    "csr array of uint8": lambda counts: sparse.csr_array(counts.astype(np.uint8)),
    "csc array of int32": lambda counts: sparse.csc_array(counts.astype(np.int32)),
    "not canonical": unsorted_with_zeros_and_repeats,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_matrix_gives_the_same_table(tissue, form):
    expected = run(tissue)
    tissue.X = FORMS[form](tissue.X.toarray())
    stored = tissue.X.copy()
    svg.tl.detect(tissue)
    pd.testing.assert_frame_equal(svg.get.results(tissue).loc[tissue.var_names], expected)
    np.testing.assert_array_equal(*((x.data if sparse.issparse(x) else x) for x in (tissue.X, stored)))


@pytest.mark.parametrize("method", ["multiscale", "moran"])
def test_a_lone_gene_keeps_the_zeros_that_make_its_pattern(tissue, method):
    lone = tissue[:, [20]].copy()
    lone.X = lone.X.toarray() * (lone.obs[["domain"]] == "L1").to_numpy()
    assert run(lone, method)["pval"].iloc[0] < 1e-10


def test_layer_view_and_mask_agree(tissue):
    keep = (tissue.obs["domain"] != "L1").to_numpy()
    expected = run(tissue[keep].copy())
    view = tissue[keep]
    svg.tl.detect(view)
    np.testing.assert_allclose(view.var["svg_score"], expected["score"])
    assert "svg" not in tissue.uns
    tissue.layers["counts"], tissue.obs["keep"], tissue.X = tissue.X, keep, None
    pd.testing.assert_frame_equal(run(tissue, layer="counts", mask_obs="keep"), expected)


def test_coordinates_may_be_an_integer_data_frame(tissue):
    tissue.obsm["spatial"] = np.round(tissue.obsm["spatial"] * 100)
    expected = run(tissue)
    tissue.obsm["xy"] = pd.DataFrame(tissue.obsm.pop("spatial").astype(np.uint16), tissue.obs_names, ["x", "y"])
    pd.testing.assert_frame_equal(run(tissue, spatial_key="xy"), expected)


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_duplicate_gene_names_keep_their_own_results(tissue, tmp_path):
    expected = run(tissue, "sparkx", within="domain")
    tissue.var_names = ["twin", *tissue.var_names[1:-1], "twin"]
    svg.tl.detect(tissue, "sparkx", within="domain")
    np.testing.assert_allclose(tissue.var["svg_within_score"], expected["score"])
    tissue.write_h5ad(tmp_path / "twins.h5ad")
    assert (svg.get.results(ad.read_h5ad(tmp_path / "twins.h5ad"), by="group")["gene"] == "twin").sum() == 6


@pytest.mark.parametrize("labels", [[3, 1, 2], [3.0, np.nan, 2.0], ["a b", None, "_c/d"], [True, False, True]])
def test_within_equals_separate_runs_for_any_labels(tissue, labels):
    tissue.obs["label"] = pd.Series(labels).take(tissue.obs["domain"].cat.codes).to_numpy()
    svg.tl.detect(tissue, "sparkx", within="label")
    first = svg.get.results(tissue, by="group").query(f"group == '{str(labels[0]).removesuffix('.0')}'")
    alone = run(tissue, "sparkx", mask_obs=tissue.obs["label"] == labels[0])
    np.testing.assert_allclose(first.set_index("gene").loc[tissue.var_names, "score"], alone["score"])
    assert tissue.uns["svg"]["sparkx_within"]["params"]["n_unlabelled_spots"] == tissue.obs["label"].isna().sum()
    assert "spatially_variable" not in tissue.var


def test_proportions_are_rescaled(tissue):
    expected = run(tissue, cell_type_key="proportions")
    tissue.obsm["proportions"] = tissue.obsm["proportions"].mul(tissue.obs["area"], axis=0).assign(absent=0.0)
    np.testing.assert_allclose(run(tissue, cell_type_key="proportions")["score"], expected["score"], rtol=1e-5)


def test_redundant_covariates_change_nothing(tissue):
    tissue.obs["one"], tissue.obs["double"] = 1, 2 * tissue.obs["area"]
    tissue.obs["domain"] = tissue.obs["domain"].cat.add_categories("unused")
    plain = run(tissue, covariates=["area", "domain"])
    redundant = run(tissue, covariates=["one", "domain", "double", "area"])
    np.testing.assert_allclose(redundant["score"], plain["score"], rtol=1e-4, atol=1e-6)


def spoil(name):
    def apply(tissue):
        if name == "coordinates":
            tissue.obsm["spatial"][:3, 0] = [np.nan, np.inf, np.nan]
        elif name == "area":
            tissue.obs["area"] = tissue.obs["area"].where(np.arange(tissue.n_obs) > 1)
        elif name == "counts":
            tissue.X = tissue.X.sqrt()
        elif name == "zeros":
            tissue.X = tissue.X * 0
        elif name == "uns":
            tissue.uns["svg"] = {"mine": 1}

    return apply


@pytest.mark.parametrize(
    ("spoiled", "arguments", "message"),
    [
        ("coordinates", {}, "3 spots have NaN or infinite coordinates"),
        ("area", {"size_factors": "area"}, "missing or infinite for 2 spots"),
        ("area", {"covariates": "area"}, "missing or infinite for 2 spots"),
        ("counts", {"size_factors": "total"}, "needs raw counts"),
        ("zeros", {}, "Every spot is empty"),
        ("uns", {}, "svgenes did not write"),
        (None, {"method": "moron"}, "Did you mean 'moran'"),
        (None, {"method": "moran", "n_neighbours": 3}, "Did you mean 'n_neighbors'"),
        (None, {"libary_key": "x"}, "Did you mean 'library_key'"),
        (None, {"method": "sparkx", "domain_key": "domain"}, "Methods that can: .*multiscale"),
        (None, {"method": "despace"}, "needs domain_key"),
        (None, {"domain_key": "domain", "within": "domain"}, "different questions"),
        (None, {"domain_key": "Domain"}, "Did you mean 'domain'"),
        (None, {"domain_key": "area"}, "fractional numbers"),
        (None, {"layer": "counts"}, "no layer 'counts'"),
        (None, {"spatial_key": "spacial"}, "Did you mean 'spatial'"),
        (None, {"table_key": "table"}, "SpatialData only"),
        (None, {"coordinate_system": "global"}, "only to a SpatialData"),
        (None, {"mask_var": np.arange(40)}, "must be boolean"),
        (None, {"mask_var": np.zeros(40, bool)}, "selects nothing"),
        (None, {"mask_obs": [True]}, "one value for each"),
        (None, {"fdr": 5}, "fdr must be"),
        (None, {"n_top_genes": 0}, "n_top_genes must be"),
        (None, {"n_jobs": 0}, "n_jobs must be"),
        (None, {"rng": "seed"}, "rng must be"),
        (None, {"key_added": "a/b"}, "cannot be saved"),
        (None, {"method": "moran", "connectivity_key": "knn"}, "not in obsp"),
    ],
)
def test_bad_input_names_its_cause_and_changes_nothing(tissue, spoiled, arguments, message):
    spoil(spoiled)(tissue)
    uns, var, obs = dict(tissue.uns), tissue.var.copy(), tissue.obs.copy()
    with pytest.raises((KeyError, TypeError, ValueError), match=message):
        svg.tl.detect(tissue, **arguments)
    assert dict(tissue.uns) == uns
    assert tissue.var.equals(var)
    assert tissue.obs.equals(obs)


@pytest.fixture
def two():
    return ad.concat({"a": planted(side=8), "b": planted(side=8, seed=1)}, label="glass", index_unique="-")


def inferred(adata, **arguments):
    svg.tl.detect(adata, "sparkx", **arguments)
    return adata.uns["svg"]["sparkx"]["params"].get("library_key")


def test_the_libraries_of_the_images_outrank_a_usual_name(two, caplog):
    two.obs["batch"] = two.obs["glass"]
    assert inferred(two) == "batch"
    assert "2 sections, from obs['batch']" in caplog.text
    two.obs["batch"], two.uns["spatial"] = np.arange(two.n_obs) % 2, {"a": {}, "b": {}}
    assert inferred(two) == "glass"
    assert inferred(two, library_key=False) is None


def test_sections_nested_in_batches_are_no_conflict(two):
    two.obs["batch"], two.obs["section"] = two.obs["glass"], np.arange(two.n_obs) // 32
    assert inferred(two) == "section"


def test_conflicting_signs_of_sections_raise(two):
    one = planted(side=8)
    one.uns["spatial"] = {"x": {}, "y": {}}
    with pytest.raises(ValueError, match="2 libraries but no obs column"):
        inferred(one)
    two.obs["sample"], two.obs["slide"] = two.obs["glass"], np.arange(two.n_obs) % 2
    with pytest.raises(ValueError, match="conflict"):
        inferred(two)


def test_unlabelled_visium_sections_are_not_pooled():
    first, second = planted(side=8, lattice=True), planted(side=8, lattice=True, seed=1)
    second.obsm["spatial"] += 3
    with pytest.raises(ValueError, match="Array positions repeat"):
        svg.tl.detect(ad.concat([first, second], index_unique="-"))


def test_edges_between_sections_are_ignored_and_counted(two):
    chain = sparse.diags([1.0], [1], shape=(two.n_obs, two.n_obs), format="csr")
    two.obsp["spatial_connectivities"] = chain.copy()
    svg.tl.detect(two, "moran", library_key="glass")
    params = two.uns["svg"]["moran"]["params"]
    assert (params["graph"], params["n_ignored_edges"]) == ("spatial_connectivities", 1)
    assert (two.obsp["spatial_connectivities"] != chain).nnz == 0
    svg.tl.detect(two, "moran", library_key="glass", n_neighbors=4)
    assert two.uns["svg"]["moran"]["params"]["graph"] == "published"


def test_a_tiny_section_is_skipped_and_the_rest_finish(tissue):
    tissue.obs["section"] = np.where(np.arange(tissue.n_obs) < 3, "crumb", "main")
    by_section = run(tissue, by="library").groupby("library", observed=True)["status"].first()
    assert by_section.to_dict() == {"crumb": "fewer than 10 spots", "main": "ok"}
    assert run(tissue)["significant"][:6].all()
