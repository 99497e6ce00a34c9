import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import svgenes as svg
from tissues import real

# Forty genes show the first pattern strongly; the other patterns have three weaker genes each.
PATTERN = np.r_[np.zeros(40, int), np.repeat([1, 2, 3], 3), np.full(100, -1)]


@pytest.fixture
def adata():
    rng = np.random.default_rng(0)
    coords = rng.uniform(0, 1, (1600, 2))
    quarter = (coords[:, 0] > 0.5) + 2 * (coords[:, 1] > 0.5)
    means = np.where(quarter[:, None] == PATTERN, np.where(PATTERN == 0, 5, 2.5), 1)
    adata = ad.AnnData(sparse.csr_matrix(rng.poisson(means).astype(np.float32)), obsm={"spatial": coords})
    adata.var["pattern"] = PATTERN
    adata.obs["quarter"], adata.obs["type"] = pd.Categorical(quarter), pd.Categorical(rng.choice(["a", "b"], 1600))
    return adata


def patterns(adata, rows):
    return sorted(adata.var.loc[rows.index, "pattern"])


@pytest.mark.parametrize("arguments", [{}, {"method": "moran", "size_factors": None}, {"library_key": "type"}])
def test_each_pattern_is_listed_once(adata, arguments):
    svg.tl.detect(adata, **arguments)
    everything, top = svg.get.results(adata), svg.get.top(adata, 4)
    assert patterns(adata, everything[:4]) == [0] * 4
    assert patterns(adata, top) == [0, 1, 2, 3]
    assert top.index[0] == everything.index[0]
    pd.testing.assert_frame_equal(top, everything[everything.index.isin(top.index)])


def test_only_significant_genes_that_are_biology_are_listed(adata):
    adata.var_names = ["NegControlProbe_1", *adata.var_names[1:]]
    adata.X.data[(adata.X.indices == 0) & (adata.X.data < 7)] = 0
    adata.X.data[adata.X.indices == 0] = adata.X.data[adata.X.indices == 0] > 0
    svg.tl.detect(adata)
    genes = adata.uns["svg"]["multiscale"]["genes"]
    genes["follows_tiles"] = PATTERN == 1
    assert set(svg.get.top(adata, 500).index) == set(genes.index[genes["significant"] & (PATTERN != 1)])
    assert "NegControlProbe_1" not in svg.get.top(adata, 500).index
    genes["significant"] = False
    assert svg.get.top(adata).empty


def test_after_subsetting_and_from_disk(adata, tmp_path):
    svg.tl.detect(adata)
    assert patterns(adata, svg.get.top(adata[::2, np.flatnonzero(PATTERN != 2)[::-1]], 3)) == [0, 1, 3]
    adata.write_h5ad(tmp_path / "a.h5ad")
    backed = ad.read_h5ad(tmp_path / "a.h5ad", backed="r")
    assert list(svg.get.top(backed, 6).index) == list(svg.get.top(adata, 6).index)
    backed.file.close()


@pytest.mark.parametrize("argument", ["cell_type_key", "within"])
def test_patterns_within_a_group(adata, argument):
    svg.tl.detect(adata, **{argument: "type"})
    top = svg.get.top(adata, 4, group="b")
    assert patterns(adata, top) == [0, 1, 2, 3]
    assert set(top["group"]) == {"b"}
    # Whichever type a shared pattern is credited to, no chance call takes a turn.
    assert set(patterns(adata, svg.get.top(adata, 8))) == {0, 1, 2, 3}


def test_features_are_listed_like_genes(adata):
    sets = {f"set{gene}": list(adata.var_names[gene : gene + 3]) for gene in (0, 3, 6, 9, 40, 43, 46)}
    svg.tl.detect(adata, features=sets)
    assert {"set40", "set43", "set46"} < set(svg.get.top(adata, 4).index)


def test_domains_take_turns(adata):
    svg.tl.detect(adata, domain_key="quarter")
    assert patterns(adata, svg.get.top(adata, 8)) == [0, 0, 1, 1, 2, 2, 3, 3]
    assert patterns(adata, svg.get.top(adata, 3, group=2)) == [2] * 3


def test_without_its_data_a_run_is_listed_by_rank(adata):
    adata.layers["counts"] = adata.X
    svg.tl.detect(adata, layer="counts")
    del adata.layers["counts"]
    assert list(svg.get.top(adata, 4)["rank"]) == [1, 2, 3, 4]


def test_errors(adata):
    with pytest.raises(KeyError, match="no results yet"):
        svg.get.top(adata)
    svg.tl.detect(adata)
    with pytest.raises(ValueError, match="n must be a whole number"):
        svg.get.top(adata, "multiscale")
    with pytest.raises(ValueError, match="has no groups"):
        svg.get.top(adata, group="a")


def test_twelve_genes_cover_the_cortex():
    adata = real("dlpfc_151673")
    svg.tl.detect(adata)
    shares = pd.DataFrame(adata[:, svg.get.top(adata).index].X.toarray() / np.asarray(adata.X.sum(axis=1)))
    assert shares.groupby(adata.obs["layer"].to_numpy()).mean().idxmax().nunique() >= 5


def test_a_run_that_tested_nothing_says_why(adata):
    adata.X = sparse.hstack([adata.X[:, :-3], sparse.csr_matrix((adata.n_obs, 3))], format="csr")
    svg.tl.detect(adata, mask_var=np.arange(adata.n_vars) >= adata.n_vars - 3)
    with pytest.raises(ValueError, match="tested no gene.*masked: 146"):
        svg.get.top(adata)
