"""What a tool is given to compute with."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any
from zlib import crc32

import numpy as np

from svgenes._call.compute import recorded_selection, run_on_study
from svgenes._call.reading import read_inputs
from svgenes._call.request import Request
from svgenes._read.layout import Spots
from svgenes._read.needs import Needs
from svgenes._read.one_cell_type import read_spots
from svgenes._read.selection import Data, Selection
from svgenes._read.study import Inputs
from svgenes._results.run import Result, Run
from svgenes._results.store import stored_runs
from svgenes._runtime.messages import report
from svgenes._types import BoolArray


@dataclass(frozen=True, kw_only=True, eq=False)
class Call:
    """One call of a tool: the user's spots, and the means to read and test their genes."""

    spots: Spots
    #: The run's name, and what the user passed for it.
    key: str
    key_added: str | None
    seed: int
    n_jobs: int
    #: Moves the progress bar by a share of the whole call.
    advance: Callable[[float], None]
    #: What was chosen on the way, to be recorded with the run. A call derived from this one has its own.
    choices: dict[str, Any] = field(default_factory=dict)
    #: Runs that had to be made first, and are stored too; see :meth:`keep`.
    runs_on_the_way: dict[str, Run] = field(default_factory=dict)
    #: What the user has been told. A call derived from this one shares it.
    told: set[str] = field(default_factory=set)

    def tell(self, notes: Iterable[str]) -> None:
        """Say in one line what was inferred or left out, unless this call has said so already."""
        if new := [note for note in dict.fromkeys(notes) if note not in self.told]:
            report(f"svgenes: {'; '.join(new)}.")
        self.told.update(new)

    def read(self, needs: Needs | None = None, *, quietly: bool = False) -> Inputs:
        """Read the matrix and cut it into sections. A tool that never calls this never touches the matrix.

        Read ``quietly`` what the user did not pass, such as half the spots or a null copy: its numbers would mislead.
        """
        inputs = read_inputs(self.spots, needs, seed=self.seed, n_jobs=self.n_jobs)
        if not quietly:
            self.tell(inputs.notes)
        self.choices.update(inputs.choices)
        return inputs

    def test(self, request: Request, inputs: Inputs | None = None, *, share: float = 1) -> Result:
        """Run a method, on ``inputs`` if they are already read, as this share of the call's work."""
        if inputs is None:
            request.check_size(self.spots)
            inputs = self.read(request.needs)
        run = run_on_study(inputs, request, lambda done: self.advance(share * done))
        return Result(run.tables, self.params | run.params | self._regions | {"joins_sections": True})

    def keep(self, key: str, result: Result) -> str:
        """Have the result of :meth:`test` stored as well, under a name like ``key`` that replaces no run."""
        taken = {self.key, *self.runs_on_the_way, *stored_runs(self.spots.table)}
        key = next(name for name in (key, *(f"{key}_{n}" for n in range(2, len(taken) + 2))) if name not in taken)
        self.runs_on_the_way[key] = Run(result.params | {"function": "detect"}, result.tables)
        return key

    def on_spots(self, mask: BoolArray) -> "Call":
        """The same call on those of its spots where ``mask`` is true."""
        return self.on(replace(self.spots, used=self.spots.used & mask))

    def on_data(self, data: Data, selection: Selection) -> "Call":
        """The same call on a second object, or on the same one with other data arguments."""
        return self.on(read_spots(data, selection))

    def on(self, spots: Spots) -> "Call":
        """The same call on other spots. Runs that it keeps are stored only if they are of the same table."""
        runs = self.runs_on_the_way if spots.table is self.spots.table else {}
        return replace(self, spots=spots, choices={}, runs_on_the_way=runs)

    @property
    def params(self) -> dict[str, Any]:
        """The data arguments, and what has been made of them."""
        spots = self.spots
        found = {"library_key": spots.library_key, "unit": spots.unit, "positions": self.positions_digest}
        return recorded_selection(spots.selection) | found | {"rng": self.seed} | self.choices | self._regions

    @property
    def _regions(self) -> dict[str, str]:
        """Polygons are recorded by the column of ``obs`` that their labels go to."""
        return {argument: labels.key for argument, labels in self.spots.drawn.items()}

    @cached_property
    def positions_digest(self) -> str:
        """Identifies the spots in use and their coordinates."""
        used = self.spots.used
        coords = np.compress(used, self.spots.coords, axis=0).astype(np.float32, order="C")
        return f"{crc32(coords.data, crc32(np.packbits(used).data)):08x}"
