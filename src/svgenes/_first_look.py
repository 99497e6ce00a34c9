"""The analysis behind ``svgenes report``: each question that the data allow and no stored run has answered."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from svgenes import tl
from svgenes._checks import suggest
from svgenes._read.container import table_of
from svgenes._read.selection import Data
from svgenes._read.vocabulary import squeezed
from svgenes._results.store import read_runs
from svgenes._runtime.messages import report

#: The arguments that say where the data are, which every tool takes.
_DATA_ARGUMENTS = ("layer", "spatial_key", "table_key", "coordinate_system", "mask_obs", "library_key")
#: The columns that are used without being named, by the argument that would name them.
_USUAL_COLUMNS = {"cell_type_key": ("celltype", "celltypes"), "condition_key": ("condition",)}


def first_look(data: Data, given: Mapping[str, Any]) -> list[str]:
    """Run the tools on ``data``, and return sentences on what was inferred and on the steps that were not possible.

    What the user named must work. Any other step may be refused, as a section can be too small for it.
    """
    table = table_of(data, given.get("table_key"))
    where = {name: given[name] for name in _DATA_ARGUMENTS if name in given}
    # Stored runs answer for the data as they chose them, and not as the user now does.
    stored = [] if where.keys() - {"table_key"} else list(read_runs(table).values())
    answered = {"control" if "null" in run.tables else run.info.question.key for run in stored}
    notes = ["The file already held results, which are shown as they were stored."] * bool(stored)
    for name in ("cell_type_key", "domain_key", "condition_key", "donor_key", "along"):
        if name in given and given[name] not in table.obs.columns and given[name] not in table.obsm:
            raise KeyError(
                f"--{name.replace('_', '-')}: there is no column {given[name]!r}. {suggest(given[name], table.obs)}"
            )

    def step(question: str, what: str, tool: Callable[..., Any], *arguments: str) -> None:
        chosen = {name: given[name] for name in arguments if name in given}
        if chosen:
            tool(data, **where, **chosen)
        elif question not in answered:
            try:
                tool(data, **where)
            except ValueError as error:
                notes.append(f"{what} could not be analysed. {error}")
                report(notes[-1])

    def column_step(question: str, what: str, tool: Callable[..., Any], argument: str, *others: str) -> None:
        usual = [name for name in table.obs.columns if squeezed(name) in _USUAL_COLUMNS.get(argument, ())]
        if argument in given:
            step(question, what, tool, argument, *others)
        elif usual and question not in answered:
            notes.append(f"{what} were taken from the column {usual[0]!r}.")
            step(question, what, partial(tool, **{argument: usual[0]}), *others)

    if "overall" not in answered:
        tl.detect(data, **where)
    step("modules", "Modules", tl.modules)
    if "domain_key" in given:
        step("domain", "Domains", tl.detect, "domain_key")
    else:
        # The page shows the labels of a stored run from their column, which must therefore stay.
        column = "drawn_domain" if "spatial_domain" in table.obs.columns else None
        step("domain", "Domains", partial(tl.domain_markers, n_domains="auto", key_added=column), "n_domains")
    column_step("cell_type", "Cell types", tl.detect, "cell_type_key")
    if "along" in given:
        step("gradient", "Gradients", tl.gradients, "along")
    column_step("compare", "Conditions", tl.compare, "condition_key", "donor_key")
    step("control", "The negative control", tl.negative_control)
    return notes
