"""The examples in the API reference run, and give what they show."""

import doctest

import pytest
from matplotlib import pyplot as plt

import svgenes as svg

MODULES = ("tl", "pl", "get", "datasets", "benchmark", "io")


@pytest.mark.parametrize(("module", "name"), [(each, name) for each in MODULES for name in getattr(svg, each).__all__])
def test_example(module, name):
    docstring = getattr(getattr(svg, module), name).__doc__
    example = doctest.DocTestParser().get_doctest(docstring, {}, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    plt.close("all")
    assert attempted
    assert not failed
