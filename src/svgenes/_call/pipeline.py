"""Check, read, compute and write: the steps that every tool shares."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, ClassVar

from svgenes import __version__
from svgenes._call.call import Call
from svgenes._call.request import Seed, seed_from
from svgenes._engine.significance import SignificanceRule
from svgenes._model.questions import Question
from svgenes._read.one_cell_type import read_spots
from svgenes._read.selection import Data, Selection
from svgenes._results.run import Result
from svgenes._results.store import check_key, is_plain
from svgenes._results.write import check_writable, write_result
from svgenes._runtime.notes import taking_notes
from svgenes._runtime.progress import with_progress
from svgenes._runtime.threads import count_threads


@dataclass(frozen=True, eq=False)
class Tool(ABC):
    """A frozen dataclass of a public function's own options, which it checks in ``__post_init__``.

    Options that are numbers, text, lists of them or a :class:`SignificanceRule` are recorded with the run.
    """

    #: The function's name in ``tl``.
    name: ClassVar[str]

    @property
    @abstractmethod
    def question(self) -> Question:
        """What the run answers. Most tools set it as a class attribute."""

    @property
    def default_key(self) -> str:
        """The run's name unless the user gives one."""
        return self.name

    @property
    def ranks_genes(self) -> bool:
        """Whether its table of genes, if it has one, is a ranking that ``get`` and ``pl`` may show by default."""
        return True

    @abstractmethod
    def compute(self, call: Call) -> Result:
        """Do the work, without changing the user's object. Check ``call.spots`` before reading the matrix."""


def run_tool(
    tool: Tool,
    data: Data,
    selection: Selection,
    *,
    key_added: str | None,
    copy: bool,
    rng: Seed = 0,
    n_jobs: int | None = None,
) -> "Data | None":
    """Run a tool on the user's object, which an error at any step leaves as it was."""
    key = check_key(tool.default_key if key_added is None else key_added)
    seed, n_threads = seed_from(rng), count_threads(n_jobs)
    check_writable(data, selection.table_key, copy=copy)
    with taking_notes() as notes:
        spots = read_spots(data, selection)

        def work(advance: Callable[[float], None]) -> tuple[Call, Result]:
            call = Call(spots=spots, key=key, key_added=key_added, seed=seed, n_jobs=n_threads, advance=advance)
            return call, tool.compute(call)

        call, result = with_progress(work, label=key, total=1)
        call.tell(spots.notes)  # For a tool that does not read the matrix.

    question = tool.question
    params = {"joins_sections": False} | call.params | _options(tool) | result.params
    params |= {"function": tool.name, "version": __version__, "ranks": tool.ranks_genes, "notes": notes}
    params |= {"category": question.key, "question_name": question.name, "asks": question.asks}
    regions = {labels.key: labels.as_column() for labels in spots.drawn.values()}
    result = replace(result, params=params, obs=regions | result.obs)
    return write_result(data, selection.table_key, result, copy=copy, key=key, on_the_way=call.runs_on_the_way)


def _options(tool: Tool) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for option in fields(tool):
        if isinstance(value := getattr(tool, option.name), SignificanceRule):
            options |= asdict(value)
        elif is_plain(value):
            options[option.name] = value
    return options
