"""Making and finishing a grid of panels, and the look that all figures share."""

from collections.abc import Collection, Sequence
from textwrap import fill
from typing import Any, TypeAlias, TypeVar

import numpy as np
from matplotlib import colormaps
from matplotlib import pyplot as plt
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from svgenes._checks import require_choice, require_number
from svgenes._runtime.messages import report

Name = TypeVar("Name")
AxesArgument: TypeAlias = Axes | Sequence[Axes] | np.ndarray | None
Drawn: TypeAlias = Axes | list[Axes] | None

#: For every string that comes from the user's data: a ``$`` in a gene's name is no formula.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}

# Okabe and Ito's colours, then Paul Tol's muted ones; both sets stay apart under colour blindness.
PALETTE = (
    *("#0072B2", "#E69F00", "#009E73", "#D55E00", "#56B4E9", "#CC79A7", "#F0E442", "#332288"),
    *("#882255", "#999933", "#44AA99", "#117733", "#AA4499", "#DDCC77", "#661100", "#6699CC"),
)
GREY = "#C8C8C8"
#: For spots that a map says nothing about.
FAINT = "#ECECEC"
MOST_PANELS = 150
_SAMPLED_SECTIONS = 48


def chosen_names(argument: str, value: object, valid: Collection[object]) -> list[str]:
    """One label or several as text, each of which must be ``valid``."""
    names = [str(name) for name in np.atleast_1d(np.array(value, dtype=object))]
    if not names:
        raise ValueError(f"{argument} is empty.")
    for name in names:
        require_choice(argument, name, valid)
    return names


def sections_that_fit(names: Sequence[Name], panels_each: int) -> list[Name]:
    """All sections, or an even sample of them if their panels would be too many for one figure."""
    if len(names) * panels_each <= MOST_PANELS or len(names) == 1:
        return list(names)
    n_shown = max(min(_SAMPLED_SECTIONS, MOST_PANELS // panels_each), 1)
    report(f"svgenes: drawing {n_shown} of the {len(names)} sections; choose others with library=.")
    return [names[round(place)] for place in np.linspace(0, len(names) - 1, n_shown)]


def count_columns(n_panels: int, ncols: int | None, *, at_most: int = 4) -> int:
    """The user's panels in a row; by default those that fill the fewest rows most evenly."""
    if ncols is None:
        n_rows = -(-n_panels // at_most)
        return -(-n_panels // n_rows)
    require_number("ncols", ncols, whole=True)
    return min(ncols, n_panels)


def make_panels(
    n_panels: int, ax: AxesArgument, *, ncols: int, size: tuple[float, float], together: int | None = None
) -> list[Axes]:
    """The user's axes, or a new figure with panels of ``size`` inches; a new row starts after each ``together``."""
    if ax is not None:
        axes = list(np.ravel(np.array(ax, dtype=object)))
        if len(axes) != n_panels:
            raise ValueError(f"This figure has {n_panels} panels, so ax must hold {n_panels} axes, not {len(axes)}.")
        return axes
    if n_panels > MOST_PANELS:
        raise ValueError(f"This figure would have {n_panels} panels; choose at most {MOST_PANELS}.")
    together = together or n_panels
    stride = -(-together // ncols) * ncols
    places = [number // together * stride + number % together for number in range(n_panels)]
    nrows = places[-1] // ncols + 1
    figure = plt.figure(figsize=(size[0] * ncols, size[1] * nrows), layout="compressed")
    return [figure.add_subplot(nrows, ncols, place + 1) for place in places]


def set_title(ax: Axes, title: str, width: int = 32) -> None:
    """A title that shows the user's text as it is, in lines that fit the panel."""
    ax.set_title("\n".join(fill(line, width) for line in title.split("\n")), fontsize="medium", y=1, **PLAIN)


def open_frame(ax: Axes) -> None:
    """Keep the left and bottom axis only."""
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(False)


def compress_heights(ax: Axes, heights: np.ndarray) -> None:
    """Make the y axis logarithmic above 10 where the strongest genes would press all others onto the x axis."""
    if (highest := np.nanmax(heights, initial=0)) > 100:
        ax.set_yscale("asinh", linear_width=10)
        ticks = [0, *(10**power * lead for power in range(1, 8) for lead in (1, 3))]
        ax.set_yticks(ticks, [f"{tick:,}" for tick in ticks])
        ax.set_yticks([], minor=True)
        ax.set_ylim(np.nanmin(heights, initial=0) - 1, 1.6 * highest)


def finish(axes: list[Axes], ax: AxesArgument, show: bool | None) -> Drawn:
    """Show the figure, or return its axes: by default a new figure is shown and the user's own axes are returned."""
    if ax is None if show is None else show:
        plt.show()
        return None
    return axes[0] if len(axes) == 1 else axes


def plain_legend(ax: Axes, handles: Sequence[Artist], names: Sequence[str], *, ncols: int = 1) -> None:
    """A legend beside the axes that shows names as they are, also those that start with an underscore."""
    legend = ax.legend(
        handles,
        [" "] * len(names),
        loc="center left",
        bbox_to_anchor=(1, 0.5),
        frameon=False,
        fontsize="small",
        ncols=ncols,
        handlelength=1.2,
        handletextpad=0.4,
        labelspacing=0.25,
        columnspacing=0.6,
    )
    for text, name in zip(legend.get_texts(), names):
        text.set(text=name, **PLAIN)


def labelled_grid(
    ax: Axes, shade: np.ndarray, text: np.ndarray | None, rows: Sequence[str], columns: Sequence[str]
) -> None:
    """A table whose cells are shaded from 0 to 1, with ``text`` in them."""
    ax.imshow(shade, cmap=colormaps["Blues"].with_extremes(bad="white"), vmin=0, vmax=1.15, aspect="auto")
    ax.set_yticks(range(len(rows)), rows, fontsize="small", **PLAIN)
    ax.set_xticks(
        range(len(columns)), columns, fontsize="small", rotation=45, ha="right", rotation_mode="anchor", **PLAIN
    )
    ax.tick_params(length=0)
    ax.grid(False)
    ax.set_frame_on(False)
    if text is not None:
        for (row, column), value in np.ndenumerate(text):
            colour = "white" if shade[row, column] > 0.7 else "black"
            ax.text(column, row, value, ha="center", va="center", fontsize="x-small", color=colour, in_layout=False)
