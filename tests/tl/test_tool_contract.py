"""What every function in ``tl`` promises. A new file there is enrolled by its name."""

import ast
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import svgenes as svg
import tissues
from svgenes._call.pipeline import Tool, run_tool
from svgenes._model.questions import Question
from svgenes._read.selection import Selection
from svgenes._results.run import Result
from svgenes._results.store import read_runs

TOOLS = sorted(path.stem[1:] for path in Path(svg.tl.__file__).parent.glob("_[a-z]*.py"))
ARGUMENTS = {
    "boundary_genes": {"domain_key": "domain", "min_contact": 3},
    "compare": {"condition_key": "arm"},
    "consensus": {"methods": ["moran", "sparkx"]},
    "distance": {"label_key": "domain", "to": "L1"},
    "domain_markers": {"n_domains": 2},
    "domains": {"n_domains": 3},
    "gradients": {"along": "x"},
    "locate": {"genes": ["g0", "g1"]},
    "modules": {"min_genes": 2},
    "negative_control": {"method": "sparkx", "nulls": "shuffled"},
    "transfer": {"label_key": "domain"},
}


@pytest.fixture(scope="module")
def study():
    sections = [tissues.planted(side=14, n_genes=24, seed=seed) for seed in range(4)]
    study = ad.concat(sections, label="section", index_unique="-")
    study.obs["arm"] = pd.Categorical(np.where(study.obs["section"].isin(["0", "1"]), "a", "b"))
    study.obs["x"] = study.obsm["spatial"][:, 0]
    return study


def prepared(name, study):
    """A fresh object, and the tool as a function of it."""
    adata, arguments = study.copy(), ARGUMENTS.get(name, {})
    if name == "export_markers":
        svg.tl.detect(adata, domain_key="domain")
    if name == "transfer":
        arguments = arguments | {"reference": study}
    return adata, lambda data, **more: getattr(svg.tl, name)(data, **arguments, **more)


def assert_equal(found, expected):
    if isinstance(expected, ad.AnnData):
        assert (found.X != expected.X).nnz == 0
        for part in ("obs", "var", "obsm", "uns"):
            assert_equal(getattr(found, part), getattr(expected, part))
    elif isinstance(expected, Mapping):
        assert set(found) == set(expected)
        for name in expected:
            assert_equal(found[name], expected[name])
    elif isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(
            *(frame.reset_index().astype(object) for frame in (found, expected)), check_column_type=False
        )
    else:
        np.testing.assert_equal(found, expected)


def leaves(value):
    return [leaf for item in value.values() for leaf in leaves(item)] if isinstance(value, Mapping) else [value]


@pytest.mark.parametrize("name", TOOLS)
def test_a_copy_gets_what_the_object_would_and_survives_saving(name, study, tmp_path):
    adata, tool = prepared(name, study)
    before = adata.copy()
    result = tool(adata, copy=True)
    assert_equal(adata, before)
    tool(adata)
    assert_equal(adata, result)
    assert not any(leaf is None for leaf in leaves(result.uns))

    result.write_h5ad(tmp_path / "result.h5ad")
    reloaded = read_runs(ad.read_h5ad(tmp_path / "result.h5ad"))
    assert list(reloaded) == list(read_runs(result))
    for run, stored in zip(read_runs(result).values(), reloaded.values(), strict=True):
        assert stored.info.version == svg.__version__
        assert (stored.info.question, stored.info.wrote) == (run.info.question, run.info.wrote)
        assert_equal(stored.tables, run.tables)


@pytest.mark.parametrize("name", TOOLS)
def test_an_error_leaves_the_object_as_it_was(name, study, monkeypatch):
    adata, tool = prepared(name, study)
    before = adata.copy()
    with pytest.raises(ValueError, match="cannot be saved"):
        tool(adata, key_added="a/b")

    def fail(*arguments, **more):
        raise MemoryError

    # The first step of the write, when all the work is done.
    monkeypatch.setattr("svgenes._results.write.target_of", fail)
    with pytest.raises(MemoryError):
        tool(adata)
    assert_equal(adata, before)


@pytest.mark.parametrize("name", TOOLS)
def test_no_argument_is_dropped(name):
    """``Selection.among(locals())`` would pass over a misspelt data argument in silence."""
    function = getattr(svg.tl, name)
    used = {node.id for node in ast.walk(ast.parse(inspect.getsource(function))) if isinstance(node, ast.Name)}
    selected = {field.name for field in fields(Selection)} if "locals" in used else set()
    assert not set(inspect.signature(function).parameters) - used - selected


@dataclass(frozen=True)
class Centres(Tool):
    weight: float

    name = "centres"
    question = Question("centre", "centres", "where a section's middle is")

    def compute(self, call):
        coords = call.spots.coords
        middle = pd.DataFrame([coords[call.spots.used].mean(axis=0)], columns=["x", "y"])
        return Result({"centres": middle}, obs={"offset": self.weight * (coords[:, 0] - middle["x"][0])})


def test_a_new_tool_needs_no_other_file_and_no_matrix(tissue):
    tissue.X = None
    selection = Selection(cell_type_key="cell_type", cell_type="B")
    run_tool(Centres(2.0), tissue, selection, key_added=None, copy=False)
    expected = tissue.obsm["spatial"][tissue.obs["cell_type"] == "B"].mean(axis=0)
    np.testing.assert_allclose(svg.get.results(tissue, by="centre").iloc[0], expected)
    run = read_runs(tissue)["centres"]
    assert (run.params["weight"], run.info.wrote["obs"], run.info.selection.cell_type) == (2, ["offset"], "B")
    with pytest.raises(ValueError, match="Did you mean 'centre'"):
        svg.get.results(tissue, by="center")
