"""P-values against the uniform distribution."""

import numpy as np
from matplotlib.axes import Axes
from scipy import special

from svgenes._read.container import table_of
from svgenes._read.selection import Data
from svgenes._results.store import latest_key, read_run
from svgenes.pl._panels import PALETTE, AxesArgument, Drawn, finish, make_panels, open_frame, set_title
from svgenes.pl._runs import without_controls

_HIGHEST = 20


def qq(
    data: Data,
    key: str | None = None,
    *,
    table_key: str | None = None,
    ax: AxesArgument = None,
    show: bool | None = None,
) -> Drawn:
    """Plot sorted p-values against those expected by chance.

    The null copies of :func:`svgenes.tl.negative_control` should stay in the grey band, which holds 95% of uniform
    p-values. P-values below 1e-20 are drawn at 1e-20. For a method without p-values, a negative control shows the
    sorted scores of the data and of each copy. Arguments not listed are those of :func:`genes`.

    Parameters
    ----------
    data
        An AnnData or a SpatialData.
    key
        The run; by default the latest negative control, else the latest run.

    Returns
    -------
    The axes, unless the figure is shown.

    Examples
    --------
    >>> import svgenes as svg
    >>> adata = svg.datasets.simulate()
    >>> svg.tl.detect(adata)
    >>> len(svg.pl.qq(adata, show=False).lines)
    2
    """
    table = table_of(data, table_key)
    run = read_run(table, key or latest_key(table, having="null"))
    if "null" not in run.tables and "genes" not in run.tables:
        raise ValueError(f"The run {key!r} has no p-values.")
    results = run.tables["null"] if "null" in run.tables else run.tables["genes"].assign(null="observed")
    results, has_pvalues = without_controls(results), results["pval"].notna().any()
    if not has_pvalues and "null" not in run.tables:
        raise ValueError("This run has no p-values. Get them with n_perms, or run svg.tl.negative_control.")
    results = results.assign(height=np.minimum(-results["log10_pval"], _HIGHEST) if has_pvalues else results["score"])
    kinds = dict(list(results.dropna(subset="height").groupby("null", observed=True)))

    (panel,) = make_panels(1, ax, ncols=1, size=(4.6, 4))
    if has_pvalues:
        _draw_chance(panel, max(map(len, kinds.values()), default=1))
        panel.set(xlabel="Expected −log₁₀ p", ylabel="Observed −log₁₀ p")
    else:
        panel.set(xlabel="−log₁₀ share of genes that score as high", ylabel="Score")
    colours = iter(PALETTE)
    for kind, part in kinds.items():
        panel.plot(
            -np.log10(np.arange(1, len(part) + 1) / (len(part) + 1)),
            np.sort(part["height"])[::-1],
            ".",
            markersize=4,
            color="0.15" if kind == "observed" else next(colours),
            label=f"{kind}: {part['significant'].sum():,} called",
            rasterized=True,
        )
    set_title(panel, run.info.title)
    panel.legend(frameon=False, fontsize="small", handletextpad=0.1, markerscale=2)
    open_frame(panel)
    return finish([panel], ax, show)


def _draw_chance(ax: Axes, n_tests: int) -> None:
    ranks = np.unique(np.geomspace(1, n_tests, 200).astype(int))
    expected = -np.log10(ranks / (n_tests + 1))
    band = (-np.log10(special.betaincinv(ranks, n_tests + 1 - ranks, level)) for level in (0.025, 0.975))
    ax.fill_between(expected, *band, color="0.9", linewidth=0)
    ax.plot([0, expected[0]], [0, expected[0]], color="0.5", linewidth=0.8)
