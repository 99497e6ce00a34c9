"""What a tool or a method asks to have read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Needs:
    """By default, the values as they are stored and the spots' totals."""

    #: Who refuses values that are not whole counts, for the message.
    counts_for: str | None = None
    #: Whether to understand the values, recovering counts where that is possible, and to decide depth and background.
    prefers_counts: bool = False
    #: For a published method, what its authors divide by. It sees the data their way, and ours if that would mislead.
    published: Literal["totals", "nothing"] | None = None
    #: Whether it sees depth even in normalised values, so that only counts at an even depth will do for its calls.
    depth_lingers: bool = False
    #: Whether the domains are to be tested, which needs care if they were clustered from these counts.
    tests_domains: bool = False
    reads_labels: bool = False
    graph: bool = False
    histology: bool = False
    #: Option name to the ``obs`` column or ``obsm`` entry that it names.
    inputs: Mapping[str, str] = field(default_factory=dict)
