import anndata as ad
import numpy as np
import pytest

import svgenes as svg
from stripes import striped
from tissues import real


def share_right(adata, key="domain"):
    labelled = adata.obs.dropna(subset=key)
    return (labelled[f"{key}_transferred"].astype(str) == labelled[key].astype(str)).mean()


@pytest.mark.parametrize("regions", ["DCBA", "CCCCB", "C"])
def test_labels_survive_batch_effects_and_other_shares_of_the_regions(regions):
    reference, adata = striped("ABCD"), striped(regions, seed=1, batch=0.4)
    reference.uns["domain_colors"] = ["red", "green", "blue", "black"]
    svg.tl.transfer(adata, reference, "domain")
    assert share_right(adata) > 0.95
    assert list(adata.obs["domain_transferred"].cat.categories) == list("ABCD")
    assert list(adata.uns["domain_transferred_colors"]) == reference.uns["domain_colors"]
    assert "svg" not in reference.uns


@pytest.mark.parametrize("is_scaled", [False, True])
def test_a_region_that_the_reference_lacks_is_unassigned(is_scaled):
    reference, adata = striped("ABC"), striped("AEBC", seed=1, batch=0.3)
    for each in (reference, adata) if is_scaled else ():
        logged = np.log1p(each.X.toarray())
        each.X = (logged - logged.mean(axis=0)) / logged.std(axis=0) + np.random.default_rng(0).normal(
            0, 0.1, each.shape
        )
    svg.tl.transfer(adata, reference, "domain")
    is_new, is_unassigned = adata.obs["domain"] == "E", adata.obs["domain_transferred"] == "unassigned"
    assert is_unassigned[is_new].mean() > 0.9
    assert share_right(adata[~is_new]) > 0.9
    assert not adata.obs["domain_transferred_confidence"][is_unassigned].any()


def test_genes_are_matched_by_name_in_panels_that_overlap_in_part():
    rng = np.random.default_rng(0)
    reference = striped("ABC")[:, rng.permutation(120)[:90]].copy()
    reference.obs.loc[reference.obs_names[::5], "domain"] = np.nan
    study = ad.concat([striped("ABC", seed=1), striped("CB", seed=2, batch=0.4)], label="section", index_unique="-")
    study = study[:, rng.permutation(120)[:90]].copy()
    svg.tl.transfer(study, reference, "domain")
    assert share_right(study) > 0.95


def test_unusable_references_are_refused():
    reference, adata = striped("AB"), striped("AB", seed=1)
    with pytest.raises(ValueError, match="at least two labels"):
        svg.tl.transfer(adata, striped("A"), "domain")
    with pytest.raises(KeyError, match="Did you mean 'domain'"):
        svg.tl.transfer(adata, reference, "domains")
    reference.var_names = "ENSG" + reference.var_names
    with pytest.raises(ValueError, match=r"same name.*ENSGg0"):
        svg.tl.transfer(adata, reference, "domain")


def test_cortical_layers_reach_the_adjacent_section():
    study = real("dlpfc_4sections")
    reference, adata = (study[study.obs["section"] == name].copy() for name in ("151673", "151674"))
    svg.tl.transfer(adata, reference, "layer")
    assert share_right(adata, "layer") > 0.85
