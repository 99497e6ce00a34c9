"""Checking, before any work, that a method can do what a call asks of it."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import cast

import numpy as np

from svgenes._checks import require_number
from svgenes._engine.significance import SignificanceRule
from svgenes._model.questions import QUESTIONS, Question
from svgenes._read.layout import Spots
from svgenes._read.needs import Needs
from svgenes._read.selection import Selection
from svgenes.methods import Method
from svgenes.methods._base import Category
from svgenes.methods._registry import categories_of, keys_where

Seed = int | np.integer | np.random.Generator | np.random.SeedSequence | None


def seed_from(rng: Seed) -> int:
    """One integer that stands for ``rng``, and can be stored and sent to workers."""
    if isinstance(rng, Integral) and 0 <= int(rng) < 2**63:
        return int(rng)
    try:
        return int(np.random.default_rng(rng).integers(2**63))
    except (TypeError, ValueError) as error:
        raise ValueError(f"rng must be a non-negative integer, a numpy Generator or None, not {rng!r}.") from error


def question_of(selection: Selection) -> Question:
    """The question that these arguments ask. With ``cell_type``, ``cell_type_key`` only says which spots to use."""
    asked = [each for each in QUESTIONS.values() if each.argument and getattr(selection, each.argument) is not None]
    asked = [each for each in asked if each.key != "cell_type" or selection.cell_type is None]
    if len(asked) > 1:
        raise ValueError(
            f"{' and '.join(str(each.argument) for each in asked)} ask different questions; pass one of them."
        )
    return asked[0] if asked else QUESTIONS["overall"]


def category_of(selection: Selection) -> Category:
    """The category of the methods that answer that question."""
    key = question_of(selection).key
    return cast(Category, "overall" if key == "within" else key)


@dataclass(frozen=True)
class Request:
    """A configured method, and what it is asked to do."""

    method: Method
    selection: Selection
    rule: SignificanceRule = SignificanceRule()
    n_perms: int | None = None

    def __post_init__(self) -> None:
        selection = self.selection
        if not isinstance(selection.size_factors, str | None):
            raise TypeError("size_factors must be 'auto', 'total', 'published', None or the name of a column of obs.")
        if selection.covariate_names:
            self._require("covariates", lambda method: method.info.covariates)
        if selection.connectivity_key is not None:
            self._require("connectivity_key", lambda method: method.info.graph)
            if self._graph_options:
                raise ValueError(f"connectivity_key names a graph and {self._graph_options[0]} builds one; pass one.")
        if self.rule.min_effect is not None:
            self._require("min_effect", lambda method: method.info.effect is not None)
        if self.n_perms is not None:
            self._require("n_perms", lambda method: method.can_shuffle())
            require_number("n_perms", self.n_perms, whole=True)
        if self.rule.fdr != SignificanceRule.fdr and not (self.method.info.pvalues or self.permutations):
            self._require("fdr, as it has no p-values here", lambda method: method.info.pvalues)

    @property
    def question(self) -> str:
        """The category, or ``"within"``."""
        return "within" if self.selection.within is not None else self.method.info.category

    @property
    def default_key(self) -> str:
        """The method's key, with a suffix where the method could also answer another question."""
        key = self.method.info.key
        is_ambiguous = self.question == "within" or len(categories_of(self.method)) > 1
        key = f"{key}_{self.question}" if is_ambiguous and self.question != "overall" else key
        return key if self.selection.features is None else f"{key}_features"

    @property
    def permutations(self) -> int | None:
        """The number of permutations to run."""
        return self.n_perms or self.method.default_perms

    @property
    def needs(self) -> Needs:
        """What to read for the method."""
        method, info = self.method, self.method.info
        return Needs(
            counts_for=info.key if info.needs_counts else None,
            prefers_counts=info.prefers_counts or not (info.is_published or info.needs_counts),
            published=("totals" if info.adjusts_depth else "nothing") if info.is_published else None,
            depth_lingers=info.depth_lingers,
            tests_domains=info.category == "domain",
            reads_labels=info.reads_labels,
            graph=info.graph and not self._graph_options,
            histology=method.needs_histology,
            inputs={name: key for name, key in method.options.items() if name.endswith("_key") and key is not None},
        )

    def check_size(self, layout: Spots) -> None:
        """Refuse sections that are too large for the method, or have an axis too many."""
        info = self.method.info
        if not info.three_d and any(layout.coords_of(part.rows).shape[1] == 3 for part in layout.parts):
            self._require("3D coordinates", lambda method: method.info.three_d)
        largest = max(len(part.rows) for part in layout.parts)
        if info.max_spots is not None and largest > info.max_spots:
            self._require(
                f"{largest:,} spots in a section (its limit is {info.max_spots:,})",
                lambda method: (method.info.max_spots or largest) >= largest,
            )

    @property
    def _graph_options(self) -> list[str]:
        return [name for name in self.method.info.graph_options if getattr(self.method, name) is not None]

    def _require(self, what: str, is_able: Callable[[type[Method]], bool]) -> None:
        if not is_able(type(self.method)):
            info = self.method.info
            able = keys_where(lambda other: other.info.category == info.category and is_able(other))
            raise ValueError(f"{info.key} cannot take {what}. Methods that can: {able}.")
