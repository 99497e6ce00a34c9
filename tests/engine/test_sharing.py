"""What is done once for several runs, and that it never changes their results."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import svgenes as svg
from svgenes._engine import geometry
from svgenes._matrix.matrix import Matrix
from tissues import planted


@pytest.fixture(autouse=True)
def kept(monkeypatch):
    monkeypatch.setenv("SVGENES_KEEP_GEOMETRY", "1")
    monkeypatch.setattr(geometry, "_kept", {})


def counting(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(1) or original(*arguments))
    return calls


@pytest.fixture
def graphs(monkeypatch):
    return counting(monkeypatch, svg.methods.Moran, "graph")


def scores(adata, method="moran", **arguments):
    return svg.tl.detect(adata, method, copy=True, **arguments).var["svg_score"].to_numpy()


def test_other_counts_on_the_same_positions_share_the_geometry(tissue, graphs):
    other = tissue.copy()
    other.X = planted(seed=5).X
    alone = scores(other)
    geometry._kept.clear()
    scores(tissue)
    np.testing.assert_array_equal(scores(other), alone)
    assert len(graphs) == 2


def test_moved_spots_and_other_options_get_their_own(tissue, graphs):
    before = scores(tissue)
    tissue.obsm["spatial"][0] += 1e-3
    scores(tissue)
    assert not np.allclose(scores(tissue, svg.methods.Moran(n_neighbors=12)), before)
    assert len(graphs) == 3


def test_sections_of_one_array_share_it_within_a_call_that_keeps_nothing(tissue, graphs, monkeypatch):
    monkeypatch.setenv("SVGENES_KEEP_GEOMETRY", "0")
    study = ad.concat(dict.fromkeys("abc", tissue), label="section", index_unique="-")
    svg.tl.detect(study, "moran", library_key="section")
    assert len(graphs) == 1
    assert not geometry._kept


def test_large_geometry_serves_a_call_and_is_then_dropped(tissue, graphs, monkeypatch):
    monkeypatch.setattr(geometry, "_MOST_BYTES", 1000)
    svg.tl.negative_control(tissue, "moran", nulls="shuffled")
    assert len(graphs) == 1
    assert not geometry._kept


def test_a_consensus_reads_the_matrix_and_raw_once(tissue, monkeypatch):
    tissue.raw, methods = tissue, ["multiscale", "sparkx", "moran"]
    subset, passes = tissue[:, ::2].copy(), counting(monkeypatch, Matrix, "_first_pass")
    joined = svg.tl.consensus(subset, methods, copy=True)
    assert len(passes) == 2
    for method in methods:
        alone = svg.tl.detect(subset, method, copy=True)
        pd.testing.assert_frame_equal(svg.get.results(joined, key=method), svg.get.results(alone))
