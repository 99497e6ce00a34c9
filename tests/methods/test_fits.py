"""What the published methods fit and store beside their tests, and the figure of it."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import svgenes as svg
import tissues

INPUTS = {
    "scgco": {},
    "boosthmi": {},
    "trendsceek": {},
    "spatialde": {},
    "spade": {"features_key": "features"},
    "cside": {"cell_type_key": "proportions"},
    "spvc": {"cell_type_key": "cell_type"},
}


def counts_at(coords, means, seed=0):
    counts = np.random.default_rng(seed).poisson(np.column_stack(means)).astype(float)
    return ad.AnnData(sparse.csr_matrix(counts), obsm={"spatial": coords})


def uniform(n_spots, seed=1):
    return np.random.default_rng(seed).uniform(size=(n_spots, 2))


def values_of(adata, rows):
    return rows.set_index(rows["spot"].astype(str))["value"].reindex(adata.obs_names).to_numpy()


@pytest.mark.parametrize("method", ["scgco", "boosthmi"])
def test_segments_and_states_recover_a_planted_focus(method):
    coords = uniform(900)
    inside = np.linalg.norm(coords - 0.4, axis=1) < 0.2
    adata = counts_at(coords, [np.full(900, 3.0), np.where(inside, 18, 3)])
    svg.tl.detect(adata, method, size_factors=None, n_fits=1)
    fits = svg.get.results(adata, by="fit")
    assert set(fits["gene"]) == {"1"}
    found = values_of(adata, fits)
    assert ((found > (found.min() + found.max()) / 2) == inside).mean() > 0.97


def test_boosthmi_effect_does_not_depend_on_the_size_of_the_focus():
    coords = uniform(1600)
    radius = np.linalg.norm(coords - 0.5, axis=1)
    means = [np.where(radius < np.quantile(radius, share), 16, 2) for share in (0.04, 0.15, 0.5, 0.85, 0)]
    effect = tissues.run(counts_at(coords, means), "boosthmi", size_factors=None)["effect"]
    np.testing.assert_allclose(effect, [3, 3, 3, 3, 0], atol=0.25)


@pytest.mark.parametrize("method", ["cside", "spvc"])
@pytest.mark.parametrize("labels", [False, True])
def test_surfaces_recover_each_types_pattern(method, labels):
    coords, rng = uniform(2000), np.random.default_rng(0)
    share = rng.beta(0.5, 0.5, 2000).round(0 if labels else 9)
    truth = {"A": 2 * (coords[:, 0] - 0.5), "B": np.zeros(2000)}
    adata = counts_at(coords, [20 * (share * 2 ** truth["A"] + 1 - share)])
    adata.obsm["types"] = pd.DataFrame({"A": share, "B": 1 - share}, adata.obs_names)
    svg.tl.detect(adata, method, cell_type_key="types", size_factors=None)
    fits = svg.get.results(adata, by="fit")
    for name, weight in adata.obsm["types"].items():
        found = values_of(adata, fits[fits["group"] == name])
        assert (np.isnan(found) == (weight < 0.1)).all()
        assert np.nanstd(found - truth[name]) < 0.1


def test_trendsceek_bands_are_those_of_shuffles():
    coords = uniform(300)
    gene = np.random.default_rng(0).poisson(np.where(coords[:, 0] < 0.4, 9, 3))
    copies = [gene, *(np.random.default_rng(seed).permutation(gene) for seed in range(150))]
    adata = ad.AnnData(np.column_stack(copies).astype(float), obsm={"spatial": coords})
    svg.tl.detect(adata, "trendsceek", size_factors=None, n_fits=151, n_radii=3)
    curves = svg.get.results(adata, by="curve")
    curves["z"] = 3.92 * (curves["observed"] - curves["expected"]) / (curves["upper"] - curves["lower"])
    null = curves[curves["gene"] != "0"].groupby(["curve", "radius"], observed=True)["z"]
    np.testing.assert_allclose(null.mean(), 0, atol=0.3)
    np.testing.assert_allclose(null.std(), 1, atol=0.25)
    own = curves[curves["gene"] == "0"].set_index("curve")
    assert (own.loc["markvario", "z"] < -3).all()
    marks = np.log10(1 + gene)
    np.testing.assert_allclose(own.loc["Emark", "expected"], marks.mean())
    np.testing.assert_allclose(own.loc["markvario", "expected"], marks.var(ddof=1))


def test_histology_groups_genes_by_their_pattern():
    coords = uniform(400)
    shapes = [np.sin(3 * coords[:, 0]), np.cos(4 * coords[:, 1]), np.exp(-20 * ((coords - 0.3) ** 2).sum(axis=1))]
    kind = np.repeat([0, 1, 2], [8, 6, 4])
    adata = counts_at(coords, [5 * np.exp(0.5 * stats.zscore(shapes[k])) for k in kind])
    svg.tl.detect(adata, "spatialde", size_factors=None, n_patterns=3, classify=False)
    members = svg.get.results(adata, by="membership").astype({"gene": str}).set_index("gene").loc[adata.var_names]
    assert list(members["pattern"]) == [f"P{k + 1}" for k in kind]
    for shape, (_, rows) in zip(shapes, svg.get.results(adata, by="pattern").groupby("pattern", observed=True)):
        assert np.corrcoef(shape, values_of(adata, rows))[0, 1] > 0.95


@pytest.mark.parametrize("lattice", [False, True])
def test_spatialde_measures_a_period_in_any_direction(lattice):
    coords = tissues.planted(side=30, lattice=lattice).obsm["spatial"]
    periods, turns = np.array([11, 16, 23, 31]), np.radians([0, 25, 70, 130])
    waves = np.cos(2 * np.pi * coords @ [np.cos(turns), np.sin(turns)] / periods + 1)
    adata = counts_at(coords, [*(5 * np.exp(0.6 * waves.T)), 1 + coords[:, 0] / 10, np.full(900, 5)])
    found = tissues.run(adata, "spatialde", size_factors=None)["period"]
    np.testing.assert_allclose(found, [*periods, np.nan, np.nan], rtol=0.04)


def test_spade_tests_each_component(tissue):
    svg.tl.detect(tissue, "spade", features_key="features", size_factors="area")
    components = tissue.uns["svg"]["spade"]["spots"]
    depth = tissue.obs["area"].to_numpy()[:, None]
    values = np.log1p(tissue.X.toarray() / depth * np.median(depth))
    for name, rows in svg.get.results(tissue, by="component").groupby("component", observed=True):
        rows = rows.astype({"gene": str}).set_index("gene").loc[tissue.var_names]
        plain = np.log([stats.pearsonr(components[name], gene).pvalue for gene in values.T])
        flat = ~tissue.var["planted"]
        np.testing.assert_allclose(np.log(rows["pval"][flat]), plain[flat], atol=0.3, rtol=0.15)
        np.testing.assert_allclose(rows["padj"], stats.false_discovery_control(rows["pval"]))


@pytest.mark.parametrize("method", INPUTS)
def test_every_fit_is_drawn_by_section_after_saving_and_subsetting(method, tmp_path):
    sections = {"a": tissues.planted(), "b": tissues.planted(side=14, seed=1)}
    adata = ad.concat(sections, label="section", index_unique="-")
    adata.var_names = [f"_${name}$" for name in adata.var_names]
    svg.tl.detect(adata, method, **INPUTS[method])
    svg.tl.detect(adata, "moran")
    adata.write_h5ad(tmp_path / "run.h5ad")
    subset = ad.read_h5ad(tmp_path / "run.h5ad")[::-2].copy()
    axes = np.ravel(svg.pl.fit(subset, library="b", show=False))
    assert "_$g" in axes[0].get_title()
    if method != "trendsceek":
        drawn = axes[0].collections[0].get_array()
        assert len(drawn) == (subset.obs["section"] == "b").sum()
        assert np.isfinite(drawn).sum() > 30
    gene = "_$" + axes[0].get_title().split("$")[1] + "$"
    assert all(gene in each.get_title() for each in np.ravel(svg.pl.fit(subset, gene, library="b", show=False)))


def test_missing_fits_are_explained(tissue):
    svg.tl.detect(tissue, "scgco", n_fits=0)
    with pytest.raises(KeyError, match="No run has a fit"):
        svg.pl.fit(tissue)
    svg.tl.detect(tissue, "scgco", n_fits=2)
    with pytest.raises(KeyError, match=r"no fit for 'g30'.*mask_var"):
        svg.pl.fit(tissue, "g30")
    svg.tl.detect(tissue, "scgco", mask_var=tissue.var_names == "g30")
    assert svg.pl.fit(tissue, "g30", show=False).get_title() == "g30"


def test_a_fit_can_be_drawn_on_other_coordinates(tissue):
    tissue.obsm["turned"] = -tissue.obsm["spatial"]
    svg.tl.detect(tissue, "scgco", n_fits=1)
    assert (svg.pl.fit(tissue, spatial_key="turned", show=False).collections[0].get_offsets() < 0).all()
