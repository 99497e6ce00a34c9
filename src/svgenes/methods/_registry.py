"""Finding a method by its key. A method's file is imported when it is first asked for."""

import re
from collections.abc import Callable
from dataclasses import fields, replace
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from svgenes._checks import suggest
from svgenes._model.questions import QUESTIONS
from svgenes.methods._base import Category, Method

MethodClass = TypeVar("MethodClass", bound=type[Method])

DEFAULT_METHOD = "multiscale"

_registered: dict[str, dict[Category, type[Method]]] = {}


def register(method: MethodClass) -> MethodClass:
    """Make a :class:`Method` class available under its key. A key may have one class per category."""
    key, category = method.info.key, method.info.category
    if not method.__module__.startswith(f"{__package__}.") and key in _modules():
        raise ValueError(f"{key!r} is the key of a built-in method; choose another.")
    _registered.setdefault(key, {})[category] = method
    return method


@cache
def _modules() -> dict[str, list[str]]:
    """The built-in modules by key. A file is named after its key; the default has a folder of that name."""
    modules: dict[str, list[str]] = {}
    for path in sorted(Path(__file__).parent.glob("[!_]*/[!_]*.py")):
        key = DEFAULT_METHOD if path.parent.name == DEFAULT_METHOD else path.stem
        modules.setdefault(key, []).append(f"{__package__}.{path.parent.name}.{path.stem}")
    return modules


def all_methods() -> list[type[Method]]:
    """Every registered class, by key; of a key's classes, the overall one comes first."""
    for modules in _modules().values():
        for module in modules:
            import_module(module)
    classes = [method for by_category in _registered.values() for method in by_category.values()]
    return sorted(
        classes, key=lambda method: (method.info.key, method.info.category != "overall", method.info.category)
    )


def keys_where(condition: Callable[[type[Method]], bool]) -> str:
    """The keys of the methods that meet a condition, for an error message."""
    return ", ".join(dict.fromkeys(method.info.key for method in all_methods() if condition(method))) or "none"


def _plain(spelling: str) -> str:
    return re.sub(r"[\W_]", "", spelling.lower())


def classes_of(name: str) -> dict[Category, type[Method]]:
    """The classes, by category, of a key or a published spelling."""
    for module in _modules().get(name, ()):
        import_module(module)
    if name in _registered:
        return _registered[name]
    infos = [method.info for method in all_methods()]
    for info in infos:
        if _plain(name) in map(_plain, (info.key, info.name, *info.aliases)):
            return _registered[info.key]
    raise ValueError(f"There is no method {name!r}. {suggest(name, dict.fromkeys(info.key for info in infos))}")


def categories_of(method: str | Method | type[Method]) -> set[Category]:
    """Of a key, a published spelling or a method object, registered or not."""
    if isinstance(method, str):
        return set(classes_of(method))
    if not isinstance(method, Method) and not (isinstance(method, type) and issubclass(method, Method)):
        raise TypeError(f"A method must be a key such as 'multiscale' or a method object, not {method!r}.")
    try:
        return {method.info.category, *classes_of(method.info.key)}
    except ValueError:
        return {method.info.category}


def resolve(method: str | Method | type[Method], category: Category, options: dict[str, Any]) -> Method:
    """The configured method that answers this category of question."""
    if isinstance(method, type) and issubclass(method, Method):
        method = method()
    if not isinstance(method, str | Method):
        raise TypeError(f"method must be a key such as 'multiscale' or a method object, not {method!r}.")
    if isinstance(method, Method) and method.info.category == category:
        _check_options(type(method), options)
        return replace(method, **options)

    if isinstance(method, str):
        classes = classes_of(method)
    else:
        is_built_in = method.info.key in _modules()
        classes = classes_of(method.info.key) if is_built_in else {method.info.category: type(method)}
        changed = {option.name for option in fields(method) if getattr(method, option.name) != option.default}
        options = {name: value for name, value in method.options.items() if name in changed} | options
    if category not in classes:
        info = next(iter(classes.values())).info
        if category == "overall":
            raise ValueError(f"{info.key} needs {QUESTIONS[info.category].argument}.")
        able = keys_where(lambda other: other.info.category == category)
        raise ValueError(f"{info.key} cannot use {QUESTIONS[category].argument}. Methods that can: {able}.")
    _check_options(classes[category], options)
    return classes[category](**options)


def _check_options(method: type[Method], options: dict[str, Any]) -> None:
    valid = [option.name for option in fields(method)]
    if unknown := [name for name in options if name not in valid]:
        raise UnknownOptionError(method, unknown[0], valid)


class UnknownOptionError(TypeError):
    """An option that the method does not have."""

    def __init__(self, method: type[Method], name: str, valid: list[str]) -> None:
        super().__init__(method, name, valid)
        self.method, self.name, self.valid = method, name, valid

    def __str__(self) -> str:
        owners = keys_where(lambda other: self.name in {option.name for option in fields(other)})
        elsewhere = "" if owners == "none" else f" Methods that have it: {owners}."
        return f"{self.method.info.key} has no option {self.name!r}. {suggest(self.name, self.valid)}{elsewhere}"
