from dataclasses import dataclass, replace
from typing import ClassVar

import pytest

import svgenes as svg
from svgenes.methods import _registry
from svgenes.methods.nonparametric.sparkx import SparkX


def keyed(key):
    @dataclass(frozen=True, kw_only=True)
    class Own(SparkX):
        info: ClassVar = replace(SparkX.info, key=key, name="Own")

    return Own


@pytest.mark.parametrize("key", ["graph", "domain", "cell_type", "overall"])
def test_the_name_of_a_folder_or_file_is_free_for_a_users_method(tissue, key, monkeypatch):
    monkeypatch.setitem(_registry._registered, key, {})
    svg.methods.register(keyed(key))
    svg.tl.detect(tissue, key)
    assert list(tissue.uns["svg"]) == [key]


def test_exactly_the_built_in_keys_are_taken():
    built_in = {each.info.key for each in svg.methods.all_methods() if each.__module__.startswith("svgenes.")}
    assert set(_registry._modules()) == built_in
    with pytest.raises(ValueError, match="key of a built-in method"):
        svg.methods.register(keyed("multiscale"))
