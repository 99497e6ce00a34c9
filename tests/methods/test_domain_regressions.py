import re

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import svgenes as svg
import tissues
from svgenes.methods.domain._grouped_counts import GroupedCounts
from tissues import run, toy_reference

KEYS = ["spagcn", "despace", "belayer"]


def beside_reference(toy, key, **options):
    theirs = toy_reference(key).set_index("group", append=True)
    ours = run(toy, key, by="group", domain_key="domain", size_factors="published", **options)
    ours = ours.astype({"gene": str, "group": str})
    return ours.set_index(["gene", "group"]).loc[theirs.index], theirs


def test_spagcn_matches_the_authors_statistics_and_markers(toy):
    ours, theirs = beside_reference(toy, "spagcn")
    np.testing.assert_allclose(ours["score"], theirs["z"], atol=1e-5)
    np.testing.assert_allclose(2 ** ours["log2_fold_change"], theirs["fold_change"], rtol=1e-5)
    np.testing.assert_allclose(ours[["fraction_in", "fraction_out"]], theirs.filter(like="fraction"), atol=1e-6)
    assert list(ours["significant"]) == list(theirs["is_svg_matched"] == 1)


def test_spagcn_lets_genes_pass_at_the_users_fdr():
    null = tissues.planted(n_genes=200, n_spatial=0)
    unfiltered = {"domain_key": "domain", "min_fraction": 0, "min_fraction_ratio": 0, "min_fold_change": 0}
    smallest = run(null, "spagcn", by="group", **unfiltered).groupby("gene", observed=True)["pval"].min()
    for fdr in (0.01, 0.3):
        passes = run(null, "spagcn", fdr=fdr, **unfiltered)["passes"]
        assert set(passes.index[passes]) == set(smallest.index[smallest < fdr / 3])
    assert passes.sum() > (smallest < 0.05 / 3).sum()


def test_spagcn_builds_the_authors_meta_genes(toy):
    ours = run(toy, "spagcn", by="group", domain_key="domain", n_meta_steps=3).query("meta_gene_weight != 0")
    for group, formula in toy_reference("spagcn_meta_genes").to_numpy():
        expected = {gene: int(f"{sign}1") for sign, gene in re.findall(r"([+-]?)(\w+)", formula)}
        assert dict(ours.loc[ours["group"] == group, ["gene", "meta_gene_weight"]].to_numpy()) == expected


def test_spagcn_compares_an_isolated_domain_with_all_others(tissue):
    tissue.obsm["spatial"][tissue.obs["domain"] == "L1"] -= 500
    svg.tl.detect(tissue, "spagcn", domain_key="domain")
    compared = tissue.uns["svg"]["spagcn"]["sections"]["adjacent_domains"].iloc[0]
    assert compared == "L1: L2/3, white matter; L2/3: white matter; white matter: L2/3"


def test_despace_matches_the_authors_statistics(toy):
    ours, theirs = beside_reference(toy, "despace", tmm=True)
    np.testing.assert_allclose(ours["log2_fold_change"], theirs["logFC"], atol=0.02)
    # edgeR shrinks each dispersion a little towards those of similar genes.
    np.testing.assert_allclose(ours["score"] ** 2, theirs["LR"], rtol=0.15, atol=0.05)
    genes, theirs = run(toy, "despace", domain_key="domain", tmm=True), theirs.groupby("gene").first()
    np.testing.assert_allclose(genes["score"][theirs.index], theirs["gene_LR"], rtol=0.3)


def test_despace_says_why_it_cannot_use_tmm(tissue):
    for adata, size_factors in ((tissue, "area"), (tissue[:, :5].copy(), "auto")):
        with pytest.raises(ValueError, match='needs size_factors="auto" and at least 10 genes'):
            run(adata, "despace", domain_key="domain", tmm=True, size_factors=size_factors)


def test_despace_gives_the_authors_likelihood_ratios_at_their_dispersions(toy, monkeypatch):
    dispersions = toy_reference("despace").groupby("gene")["dispersion"].first()[toy.var_names].to_numpy()
    monkeypatch.setattr(GroupedCounts, "cox_reid_dispersion", lambda *_: dispersions)
    ours, theirs = beside_reference(toy, "despace", tmm=True)
    np.testing.assert_allclose(ours["score"] ** 2, theirs["LR"], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("key", KEYS)
def test_a_small_domain_has_valid_pvalues_for_sparse_genes(key):
    null = tissues.planted(side=25, n_genes=1500, n_spatial=0, log_mean=(-2.5, 1.3))
    null.obs["domain"] = np.digitize(null.obsm["spatial"][:, 0], [5, 60])
    pvalues = run(null, key, by="group", domain_key="domain").query("group == '0'")["pval"].dropna()
    assert 10 < (pvalues < 0.05).sum() <= stats.binom.ppf(0.99, len(pvalues), 0.06)
    assert (pvalues < 0.001).sum() <= stats.binom.ppf(0.99, len(pvalues), 0.002)


@pytest.mark.parametrize("key", KEYS)
def test_markers_are_the_genes_that_are_up(tissue, key):
    table = run(tissue, key, by="group", domain_key="domain", size_factors="area")
    for domain, genes in (("L1", {"g0", "g2", "g4"}), ("white matter", {"g1", "g3", "g5"})):
        own = table[table["group"] == domain]
        assert set(own["gene"][:3]) == genes
        assert own["padj"][:3].max() < 1e-6
        assert (own.query("significant")["log2_fold_change"] > 0).all()
    tissue.obs["domain"] = "all"
    with pytest.raises(ValueError, match="only one domain"):
        run(tissue, key, domain_key="domain")


def rings():
    """Four curved layers, named out of order, and a gene with known lines in the radius."""
    rng = np.random.default_rng(0)
    coords = np.indices((70, 70)).reshape(2, -1).T + rng.uniform(-0.2, 0.2, (4900, 2))
    depth = (np.hypot(*coords.T) - 28) / 40
    coords, depth = coords[(depth > 0) & (depth < 1)], depth[(depth > 0) & (depth < 1)]
    layer = np.digitize(depth, [0.2, 0.5, 0.8])
    log_mean = 3 + 4 * np.clip(depth - 0.2, 0, 0.3) - 1.0 * (layer >= 2) - 2 * np.clip(depth - 0.8, 0, 1)
    adata = ad.AnnData(
        sparse.csr_matrix(rng.poisson(np.exp(np.c_[log_mean, np.ones_like(depth)]))), obsm={"spatial": coords}
    )
    adata.obs["layer"], adata.obs["depth"] = pd.Categorical(np.array(["b", "d", "a", "c"])[layer]), depth
    return adata


def test_belayer_recovers_depth_slopes_and_jumps():
    adata = rings()
    svg.tl.detect(adata, "belayer", domain_key="layer", size_factors=None)
    stored = adata.uns["svg"]["belayer"]
    assert stored["sections"]["layer_order"].iloc[0] == "b < d < a < c"
    np.testing.assert_allclose(stored["spots"]["depth"], adata.obs["depth"], atol=0.05)
    lines = svg.get.results(adata, by="group").query("gene == '0'").set_index("group").loc[list("bdac")]
    np.testing.assert_allclose(lines["slope"], [0, 4, 0, -2], atol=0.35)
    np.testing.assert_allclose(lines["jump"], [0, -1, 0, np.nan], atol=0.1)
    assert lines["slope_se"].between(0.03, 0.3).all()


def test_belayer_follows_or_refuses_a_given_order():
    adata = rings()
    svg.tl.detect(adata, "belayer", domain_key="layer", layer_order=list("cadb"))
    np.testing.assert_allclose(adata.uns["svg"]["belayer"]["spots"]["depth"], 1 - adata.obs["depth"], atol=0.05)
    for order, message in (("abcd", "not a stack of layers"), ("bda", r"lacks \['c'\]"), ("bb", "each once")):
        with pytest.raises(ValueError, match=message):
            run(adata, "belayer", domain_key="layer", layer_order=list(order))


@pytest.mark.parametrize(
    ("section", "table", "least"),
    [("dlpfc_151673", "dlpfc_151673_spagcn.csv.gz", 0.85), ("olfactory_bulb", "mob_spagcn.csv.gz", 0.75)],
    ids=["cortex", "bulb"],
)
def test_finds_the_markers_that_spagcns_authors_published(section, table, least):
    adata = tissues.real(section)
    markers = adata.var_names.str.upper().isin(tissues.published(table)["genes"].str.upper())
    for key in KEYS:
        found = run(adata, key, domain_key="layer", mask_var=markers | (np.arange(adata.n_vars) % 20 == 0))
        assert found["significant"][markers].mean() >= (least if key == "spagcn" else 0.95)


@pytest.mark.parametrize("key", ["despace", "belayer"])
def test_finds_the_published_layer_markers_in_their_own_layers(key):
    adata, published = tissues.real("dlpfc_151673"), tissues.published("dlpfc_layer_markers.csv.gz")
    published = published.query("test == 'layer_vs_rest'").assign(
        group=lambda rows: rows["layer"].str.replace("ayer", "")
    )
    mask = adata.var_names.isin(published["gene"]) | (np.arange(adata.n_vars) % 20 == 0)
    ours = run(adata, key, by="group", domain_key="layer", mask_var=mask).astype({"gene": str, "group": str})
    assert ours.merge(published[["gene", "group"]])["significant"].mean() >= 0.85
