"""What a tool hands to the writer, and what readers get back."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, TypeVar

import pandas as pd

from svgenes._engine.significance import SignificanceRule
from svgenes._model.questions import QUESTIONS, Question
from svgenes._read.selection import Selection

Record = TypeVar("Record", Selection, SignificanceRule)

#: Stands for a data argument that was given as an object, and not by name.
NOT_STORED = "<array>"


@dataclass(frozen=True, kw_only=True)
class RunInfo:
    """What a reader needs to know of a run, whichever tool made it."""

    #: The function in ``tl``.
    function: str
    #: The package's version that made the run.
    version: str
    question: Question
    #: The key of the method that tested the genes, if one did, and its published name or else the question's.
    method: str | None
    title: str
    #: What ``effect`` measures.
    effect: str | None
    #: Whether ``genes`` is a ranking of its own. A table that only annotates genes, as with modules, is not.
    ranks_genes: bool
    #: Whether the rows of ``genes`` are those of ``var``, and not other features.
    of_genes: bool
    #: Whether ``genes`` and ``groups`` combine the tests in ``libraries`` and ``library_groups``.
    joins_sections: bool
    #: The ``obs`` column or ``obsm`` entry whose labels are the run's groups.
    groups_from: str | None
    #: The data arguments that were given by name, with the ``library_key`` that was inferred.
    selection: Selection
    rule: SignificanceRule
    #: By ``"obs"``, ``"var"``, ``"obsm"`` and ``"shapes"``, the names that the run wrote there.
    wrote: dict[str, list[str]]
    #: The unit of lengths, to follow a number.
    unit: str
    #: What the user was told during the call.
    notes: list[str]

    @classmethod
    def of(cls, params: Mapping[str, Any]) -> "RunInfo":
        """Read stored parameters. The defaults are what holds for runs of version 0.1.0, which stored fewer."""
        function = params["function"]
        key = params.get("category") or function
        question = QUESTIONS.get(key) or Question(key, params.get("question_name", key), params.get("asks", ""))
        named = {name: value for name, value in params.items() if not (isinstance(value, str) and value == NOT_STORED)}
        named["covariates"] = _texts(params.get("covariates")) or None
        named["values"] = params.get("values_stated")  # Under "values" stands what was made of them.
        if params.get("pooled"):
            named["library_key"] = False
        wrote = {"obs": params.get("obs_key"), "var": params.get("var_key")}
        wrote["obsm"] = wrote["var"] and f"{wrote['var']}s"
        wrote = params.get("wrote") or {where: [name] for where, name in wrote.items() if name}
        return cls(
            function=function,
            version=params.get("version", "0.1.0"),
            question=question,
            method=params.get("method") if "method_name" in params else None,
            title=params.get("method_name") or question.name[:1].upper() + question.name[1:],
            effect=params.get("effect"),
            ranks_genes=bool(params.get("ranks", True)),
            of_genes=params.get("features") is None,
            joins_sections=bool(params.get("joins_sections", function != "compare")),
            groups_from=named.get(question.argument) if question.argument else None,
            selection=_record(Selection, named),
            rule=_record(SignificanceRule, params),
            wrote={where: _texts(wrote.get(where)) for where in ("obs", "var", "obsm", "shapes")},
            unit=params.get("unit") or "coordinate units",
            notes=_texts(params.get("notes")),
        )


def _texts(values: Any) -> list[str]:
    """Lists come back from a file as arrays."""
    return [] if values is None else [str(value) for value in values]


def _record(kind: type[Record], params: Mapping[str, Any]) -> Record:
    return kind(**{each.name: params[each.name] for each in fields(kind) if params.get(each.name) is not None})


@dataclass(frozen=True, eq=False)
class Run:
    """What one call of a tool stores in ``uns``."""

    #: Scalars, lists of text and nested dicts of them.
    params: dict[str, Any]
    #: ``genes``, if present, is indexed by gene in the order of ``var`` and has the standard columns.
    tables: dict[str, pd.DataFrame]

    @cached_property
    def info(self) -> RunInfo:
        """The parameters that every run has."""
        return RunInfo.of(self.params)


@dataclass(eq=False)
class Result:
    """All that a tool wants written. Nothing touches the user's object until the whole of it is known."""

    #: ``get.results(by="region")`` reads the table ``"regions"``, and likewise for any other name.
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    #: What to record beside the tool's options, the data arguments and the choices made in reading.
    params: dict[str, Any] = field(default_factory=dict)
    #: Arrays or categoricals, with a value for each row of the table, or each gene.
    obs: dict[str, Any] = field(default_factory=dict)
    var: dict[str, Any] = field(default_factory=dict)
    #: Arrays, or DataFrames whose index the writer sets.
    obsm: dict[str, Any] = field(default_factory=dict)
    #: Elements parsed by ``ShapesModel``, for a SpatialData only. None removes the element of an earlier call.
    shapes: dict[str, Any] = field(default_factory=dict)
    uns: dict[str, Any] = field(default_factory=dict)
    #: The entry of ``obs`` above that holds labels drawn from these counts, which ``detect`` must then know.
    drawn: str | None = None
