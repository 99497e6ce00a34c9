"""The evidence for the number of domains."""

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from svgenes._read.container import table_of
from svgenes._read.selection import Data
from svgenes._results.store import latest_key, read_run
from svgenes.pl._panels import GREY, PALETTE, Drawn, finish, make_panels, open_frame, set_title


def domain_evidence(
    data: Data,
    key: str | None = None,
    *,
    table_key: str | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
) -> Drawn:
    """Plot how well each number of domains describes spots that had no part in drawing them.

    The dashed line shows what each number would need to be as good as the chosen one, which is circled. Numbers that
    come close to it would do about as well.

    Parameters
    ----------
    data
        An AnnData or a SpatialData on which :func:`svgenes.tl.domains` has run with ``n_domains="auto"``.
    key
        The run. By default the latest that chose its number of domains.
    table_key, ax, show
        As in :func:`genes`.

    Returns
    -------
    The axes, unless the figure is shown.

    Examples
    --------
    >>> import svgenes as svg
    >>> adata = svg.datasets.simulate(category="domain", n_domains=4)
    >>> svg.tl.domains(adata, "auto")
    >>> svg.pl.domain_evidence(adata, show=False).get_title()
    '4 domains'
    """
    table = table_of(data, table_key)
    key = key or latest_key(table, having="evidence")
    evidence = None if key is None else read_run(table, key).tables.get("evidence")
    if evidence is None:
        raise ValueError("There is no evidence to show; it comes from svg.tl.domains with n_domains='auto'.")
    counts, information, chosen = evidence["n_domains"], evidence["information"], evidence[evidence["chosen"]]
    (panel,) = make_panels(1, ax, ncols=1, size=(4.0, 3.0))
    panel.plot(counts, information, marker="o", markersize=4, color=PALETTE[0], label="gained")
    panel.plot(counts, evidence["needed"], linestyle="--", color=GREY, label="needed")
    panel.scatter(chosen["n_domains"], chosen["information"], s=130, facecolors="none", edgecolors=PALETTE[3])
    panel.set(xlabel="Number of domains", ylabel="Information on held-out spots\n(log likelihood per spot)")
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    panel.legend(frameon=False, fontsize="small")
    open_frame(panel)
    n_chosen = chosen["n_domains"].item()
    set_title(panel, f"{n_chosen} domains" if n_chosen > 1 else "1 domain: no spatial structure")
    return finish([panel], ax, show)
