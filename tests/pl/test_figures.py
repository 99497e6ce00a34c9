import warnings
from io import BytesIO
from itertools import combinations

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import shapely
from matplotlib import pyplot as plt
from matplotlib.colors import to_hex
from matplotlib.text import Text
from scipy import stats

import svgenes as svg
from svgenes.pl import _panels, _tissue
from svgenes.pl._panels import FAINT, GREY
from tissues import planted


@pytest.fixture
def detected(tissue):
    svg.tl.detect(tissue)
    return tissue


@pytest.fixture
def study():
    study = ad.concat({"a": planted(), "b": planted(seed=1)}, label="section", index_unique="-")
    svg.tl.detect(study)
    return study


def drawn(ax, adata):
    """The value of the circle at each spot."""
    circles = ax.collections[0]
    by_place = dict(zip(map(tuple, circles.get_offsets()), circles.get_array().filled(np.nan)))
    return np.array([by_place[tuple(place)] for place in adata.obsm["spatial"]])


def names(ax):
    return [text for text in ax.texts if text.get_text()]


def test_genes_draws_the_best_genes_log_normalised(detected):
    axes = svg.pl.genes(detected, n_genes=3, show=False)
    best = svg.get.top(detected, 3).index
    assert [ax.get_title() for ax in axes] == list(best)
    totals = detected.uns["svg"]["multiscale"]["spots"]["smooth_size_factor"].to_numpy()
    expected = np.log1p(detected[:, best[0]].X.toarray().ravel() * np.median(totals) / totals)
    np.testing.assert_allclose(drawn(axes[0], detected), expected, rtol=1e-5)
    assert axes[0].collections[0].norm.vmax == pytest.approx(np.percentile(expected, 99))
    assert axes[0].yaxis_inverted()
    assert axes[0].get_aspect() == 1


def test_genes_follows_symbols_and_subsetting(detected):
    detected.var["symbol"] = detected.var_names.str.upper()
    best = svg.get.results(detected).index
    rest = detected[:, detected.var_names != best[0]].copy()
    assert svg.pl.genes(rest, n_genes=1, gene_symbols="symbol", show=False).get_title() == best[1].upper()
    ax = plt.figure().add_subplot()
    assert svg.pl.genes(detected, "G7", gene_symbols="symbol", normalize=False, ax=ax) is ax
    np.testing.assert_array_equal(drawn(ax, detected), detected.X[:, 7].toarray().ravel())


def test_genes_lie_on_the_image_at_their_true_size(detected):
    factors = {"tissue_lowres_scalef": 0.5, "spot_diameter_fullres": 3.0}
    detected.uns["spatial"] = {"a": {"images": {"lowres": np.zeros((40, 50, 3))}, "scalefactors": factors}}
    ax = svg.pl.genes(detected, "g0", show=False)
    np.testing.assert_allclose((ax.images[0].get_transform() - ax.transData).transform([50, 40]), [100, 80])
    np.testing.assert_allclose(ax.collections[0].get_widths(), 3)
    assert not svg.pl.genes(detected, "g0", image=False, show=False).images


def test_many_spots_become_pixels_in_the_right_place(tissue, monkeypatch):
    monkeypatch.setattr(_tissue, "MOST_CIRCLES", 100)
    tissue.X = np.repeat(tissue.obsm["spatial"][:, 1:], tissue.n_vars, axis=1)
    image = svg.pl.genes(tissue, "g0", normalize=False, show=False).images[0]
    _, _, bottom, top = image.get_extent()
    edges = np.linspace(top, bottom, len(image.get_array()) + 1)[:, None]
    assert ((image.get_array() >= edges[:-1] - 1e-4) & (image.get_array() <= edges[1:] + 1e-4)).all()


def test_sections_share_one_colour_scale(study):
    first, second = svg.pl.sections(study, "g1", show=False)
    assert (first.get_title(), second.get_title()) == ("g1 · a", "g1 · b")
    assert first.collections[0].norm is second.collections[0].norm
    assert len(second.collections[0].get_offsets()) == study.n_obs // 2
    assert len(svg.pl.scales(study, show=False)) == 2


def test_a_cell_types_map_shows_its_own_cells(tissue):
    svg.tl.detect(tissue, cell_type_key="cell_type")
    ax = svg.pl.genes(tissue, groups="B", n_genes=1, show=False)
    np.testing.assert_array_equal(~np.isnan(drawn(ax, tissue)), tissue.obs["cell_type"] == "B")


def test_domains_use_scanpys_colours(tissue):
    tissue.obs["domain"] = tissue.obs["domain"].cat.set_categories(["unused", "L1", "L2/3", "white matter"])
    tissue.uns["domain_colors"] = ["#000000", "#ff0000", "#00ff00", "#0000ff"]
    ax = svg.pl.domains(tissue, "domain", show=False)
    colours = [to_hex(colour) for colour in ax.collections[0].to_rgba(drawn(ax, tissue))]
    assert colours == [tissue.uns["domain_colors"][code] for code in tissue.obs["domain"].cat.codes]
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["L1", "L2/3", "white matter"]


def test_volcano_shows_the_table_and_names_without_overlap(detected):
    ax, table = svg.pl.volcano(detected, against="significance", n_labels=12, show=False), svg.get.results(detected)
    called = table[table["significant"]]
    np.testing.assert_allclose(ax.collections[1].get_offsets(), np.c_[called["effect"], -called["log10_pval"]])
    assert [text.get_text() for text in names(ax)] == list(table.index[:12])
    ax.figure.canvas.draw()
    boxes = [text.get_window_extent() for text in names(ax)]
    assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))
    assert all(ax.bbox.contains(*corner) for box in boxes for corner in box.get_points())


def test_volcano_has_a_panel_per_group_and_a_floor_for_controls(tissue):
    svg.tl.detect(tissue, domain_key="domain")
    assert [ax.get_title().split(":")[0] for ax in svg.pl.volcano(tissue, show=False)] == ["L1", "L2/3", "white matter"]
    tissue.var["control_probe"] = np.arange(40) >= 30
    svg.tl.detect(tissue)
    floor = svg.pl.volcano(tissue, against="significance", show=False).lines[0].get_xdata()[0]
    assert floor == pytest.approx(np.quantile(tissue.var["svg_effect"][30:], 0.95))


def test_volcano_without_pvalues_shows_the_score(tissue):
    svg.tl.detect(tissue, "sinfonia", size_factors="published")
    ax = svg.pl.volcano(tissue, show=False)
    heights = np.concatenate([points.get_offsets()[:, 1] for points in ax.collections])
    assert (ax.get_xlabel(), ax.get_ylabel()[:9]) == ("Rank", "Moran's I")
    np.testing.assert_allclose(np.sort(heights), np.sort(tissue.var["svg_score"]))


def test_qq_draws_sorted_pvalues(detected):
    expected, observed = svg.pl.qq(detected, show=False).lines[1].get_data()
    np.testing.assert_allclose(10**-expected, np.arange(1, 41) / 41)
    np.testing.assert_allclose(10**-observed, np.maximum(np.sort(detected.var["svg_pval"]), 1e-20))
    svg.tl.negative_control(detected)
    assert len(svg.pl.qq(detected, show=False).lines) > 3


def test_scales_draws_each_levels_evidence(detected):
    lengths, evidence = svg.pl.scales(detected, "g0", show=False).lines[0].get_data()
    np.testing.assert_allclose(
        evidence, svg.get.results(detected).loc["g0"].filter(like="z_level").dropna().astype(float)
    )
    assert (np.diff(lengths) > 0).all()


@pytest.mark.parametrize("question", [{"cell_type_key": "cell_type"}, {"within": "cell_type"}], ids=str)
def test_scales_of_a_group_are_those_of_its_cells_alone(study, question):
    svg.tl.detect(study, size_factors="area", **question)
    axes = svg.pl.scales(study, "g0", show=False)
    assert [ax.get_title() for ax in axes] == ["CD4+ T · a", "CD4+ T · b", "B · a", "B · b"]
    alone = study[(study.obs["section"] == "a") & (study.obs["cell_type"] == "B")].copy()
    svg.tl.detect(alone, size_factors="area")
    expected = svg.pl.scales(alone, "g0", show=False).lines[0].get_data()
    np.testing.assert_allclose(axes[2].lines[0].get_data(), expected, rtol=0.02)


@pytest.mark.parametrize("argument", ["cell_type_key", "within"])
def test_scales_marks_a_group_that_a_section_lacks(study, argument):
    study.obs.loc[study.obs["section"] == "b", "cell_type"] = "B"
    svg.tl.detect(study, **{argument: "cell_type"})
    axes = svg.pl.scales(study, show=False)
    assert [[text.get_text() for text in ax.texts] for ax in axes] == [[], ["Not tested"], [], []]


def test_scales_of_mixtures_and_of_other_runs(detected):
    svg.tl.detect(detected, cell_type_key="proportions")
    ax = svg.pl.scales(detected, n_genes=1, groups="B", show=False)
    best = svg.get.results(detected, by="group").query("group == 'B'").sort_values("rank").iloc[0]
    np.testing.assert_allclose(ax.lines[0].get_ydata(), best.filter(like="z_level").dropna().astype(float))

    svg.tl.detect(detected, domain_key="domain")
    ax = svg.pl.scales(detected, n_genes=1, groups="L1", show=False)
    marker = svg.get.results(detected, by="group").query("group == 'L1'").sort_values("rank")["gene"].iloc[0]
    assert ax.get_legend().get_texts()[0].get_text() == f"{marker} · L1"
    expected = svg.get.results(detected, "multiscale").loc[marker].filter(like="z_level").dropna().astype(float)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), expected)


def test_agreement_draws_correlation_and_overlap(detected):
    svg.tl.detect(detected, "sparkx")
    svg.tl.detect(detected, domain_key="domain")
    svg.tl.detect(detected, "moran")
    correlation, overlap = svg.pl.agreement(detected, show=False)
    assert [label.get_text() for label in overlap.get_yticklabels()] == ["multiscale", "sparkx", "moran"]
    one, other = (svg.get.results(detected, key).loc[detected.var_names] for key in ("multiscale", "sparkx"))
    assert correlation.images[0].get_array()[0, 1] == pytest.approx(stats.spearmanr(one["score"], other["score"])[0])
    jaccard = (one["significant"] & other["significant"]).sum() / (one["significant"] | other["significant"]).sum()
    assert overlap.images[0].get_array()[0, 1] == pytest.approx(jaccard)


def test_modules_draws_their_maps(tissue):
    svg.tl.modules(tissue, min_genes=2)
    ax = svg.pl.modules(tissue, "M1", show=False)
    np.testing.assert_allclose(drawn(ax, tissue), tissue.obsm["svg_modules"]["M1"])


def test_benchmark_puts_the_best_method_first():
    rows = [("overall", "slow", "seconds", 9.0, False), ("overall", "quick", "seconds", 1.0, False)]
    ax = svg.pl.benchmark(
        pd.DataFrame(rows, columns=["category", "method", "metric", "value", "higher_is_better"]), show=False
    )
    assert [label.get_text() for label in ax.get_yticklabels()] == ["quick", "slow"]
    assert [text.get_text() for text in ax.texts] == ["1", "9"]


@pytest.mark.parametrize("figure", ["genes", "volcano", "scales", "domains"])
def test_users_text_stays_text(tissue, figure):
    tissue.var_names = [rf"_$\bad{{{number}$" for number in range(40)]
    tissue.obs["spatial_domain"] = tissue.obs["domain"].cat.rename_categories(list(tissue.var_names[:3]))
    svg.tl.detect(tissue)
    getattr(svg.pl, figure)(tissue, show=False)
    plt.gcf().savefig(BytesIO(), format="svg")
    assert tissue.var_names[0] in {text.get_text() for text in plt.gcf().findobj(Text)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"genes": "gg1"}, "Did you mean 'g1'"),
        ({"vmax": "top"}, "percentile"),
        ({"groups": "x"}, "no groups"),
        ({"library": "x"}, "library"),
        ({"library": []}, "library is empty"),
        ({"ncols": 0}, "ncols"),
        ({"vmin": 3, "vmax": 1}, "below vmax"),
    ],
)
def test_bad_arguments_leave_no_figure(detected, arguments, message):
    with pytest.raises((KeyError, ValueError), match=message):
        svg.pl.genes(detected, show=False, **arguments)
    assert not plt.get_fignums()


def test_a_map_keeps_its_pattern_among_the_spatial_genes_alone(detected):
    expected = drawn(svg.pl.genes(detected, "g0", show=False), detected)
    alike = detected[::-1, [0, 2, 4, *range(30, 37)]].copy()
    alike.X = alike.X[:, [0, 1, 2] * 3 + [0]]
    assert np.corrcoef(drawn(svg.pl.genes(alike, "g0", show=False), detected), expected)[0, 1] > 0.98


def test_renamed_genes_keep_their_rank(detected):
    best = svg.get.top(detected, 2).index
    detected.var_names = [*detected.var_names[:-1].str.upper(), detected.var_names[-1]]
    assert [ax.get_title() for ax in svg.pl.genes(detected, n_genes=2, show=False)] == list(best.str.upper())


def test_agreement_is_that_of_the_runs_whatever_is_left_of_the_table(detected):
    def grids(adata):
        return [ax.images[0].get_array() for ax in svg.pl.agreement(adata, show=False)]

    svg.tl.detect(detected, "sparkx")
    expected = grids(detected)
    svg.tl.modules(detected, like="g0")
    np.testing.assert_allclose(grids(detected[:, [5, 2, 0]]), expected)
    detected.var_names = detected.var_names.str.upper()
    np.testing.assert_allclose(grids(detected), expected)
    svg.tl.detect(detected, "sparkx")
    with pytest.raises(ValueError, match="share no tested gene"):
        grids(detected)
    detected.var_names = [f"twin{number // 2}" for number in range(40)]
    svg.tl.detect(detected)
    svg.tl.detect(detected, "sparkx")
    np.testing.assert_allclose(grids(detected), expected)


def test_qq_draws_the_negative_control_of_a_method_without_pvalues(tissue):
    svg.tl.negative_control(tissue, "sinfonia", nulls="shuffled")
    observed, shuffled = (line.get_ydata() for line in svg.pl.qq(tissue, show=False).lines)
    np.testing.assert_allclose(observed, np.sort(svg.get.results(tissue, "negative_control")["score"])[::-1])
    assert shuffled[0] < observed[0] / 2


def test_labels_are_not_masked_by_a_run_that_did_not_draw_them(tissue):
    tissue.obs["half"] = np.arange(tissue.n_obs) % 2 == 0
    svg.tl.detect(tissue, mask_obs="half")
    ax = svg.pl.domains(tissue, "domain", palette=np.array(["r", "g", "b"]), show=False)
    np.testing.assert_array_equal(drawn(ax, tissue), tissue.obs["domain"].cat.codes)


def test_a_map_does_without_the_runs_arguments_that_are_gone(tissue):
    tissue.layers["counts"], tissue.obs["kept"] = tissue.X, True
    svg.tl.detect(tissue, layer="counts", mask_obs="kept")
    expected = drawn(svg.pl.genes(tissue, "g0", show=False), tissue)
    del tissue.layers["counts"], tissue.obs["kept"]
    np.testing.assert_array_equal(drawn(svg.pl.genes(tissue, "g0", show=False), tissue), expected)


def test_each_gene_starts_a_row_of_its_many_sections():
    axes = svg.pl.sections(svg.datasets.simulate(30, 5, n_sections=7), ["gene0", "gene1"], show=False)
    assert [ax.get_subplotspec().num1 for ax in axes] == [*range(7), *range(8, 15)]


def test_axis_labels_fit_the_figure(tissue):
    svg.tl.detect(tissue, domain_key="domain")
    for ax in svg.pl.volcano(tissue, show=False):
        assert ax.xaxis.label.get_window_extent().width < ax.bbox.width


def test_benchmark_marks_a_method_that_missed_data_sets():
    rows = [("a", "all", 1.0), ("b", "all", 1.0), ("a", "some", 2.0)]
    scores = pd.DataFrame(rows, columns=["dataset", "method", "value"])
    ax = svg.pl.benchmark(scores.assign(category="overall", metric="seconds", higher_is_better=False), show=False)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["all", "some (1 of 2 data sets)"]


def test_a_map_of_fewer_genes_has_every_spot_after_a_run_on_half_of_them(detected):
    svg.tl.domain_markers(detected, 2)
    assert np.isfinite(drawn(svg.pl.genes(detected[:, :20], "g0", show=False), detected)).all()


def test_many_sections_show_one_gene():
    study = svg.datasets.simulate(40, 5, n_sections=7)
    svg.tl.detect(study, "sparkx")
    assert len(svg.pl.genes(study, show=False)) == 7


def test_an_explicit_spatial_key_beats_the_runs(tissue):
    tissue.obsm["other"] = tissue.obsm["spatial"][:, ::-1] + 500
    svg.tl.detect(tissue, spatial_key="other")
    svg.tl.modules(tissue, spatial_key="other", min_genes=2)
    for draw, name in ((svg.pl.genes, "g0"), (svg.pl.modules, "M1")):
        assert draw(tissue, name, show=False).collections[0].get_offsets().min() > 500
        assert draw(tissue, name, spatial_key="spatial", show=False).collections[0].get_offsets().max() < 100


def test_zeros_are_grey_and_other_cell_types_fainter(tissue):
    ax = svg.pl.genes(tissue, "g9", cell_type_key="cell_type", cell_type="B", show=False)
    colours = np.array([to_hex(colour).upper() for colour in ax.collections[0].to_rgba(drawn(ax, tissue))])
    is_b, is_zero = (tissue.obs["cell_type"] == "B").to_numpy(), tissue.X[:, 9].toarray().ravel() == 0
    np.testing.assert_array_equal(colours == FAINT, ~is_b)
    np.testing.assert_array_equal(colours == GREY, is_b & is_zero)
    assert ax.get_title() == "g9 · B"


def test_a_cell_types_best_genes_come_from_its_run(tissue):
    svg.tl.detect(tissue, cell_type_key="cell_type", key_added="types")
    svg.tl.detect(tissue)
    axes = svg.pl.genes(tissue, cell_type="B", n_genes=3, show=False)
    assert [ax.get_title() for ax in axes] == [
        f"{gene} · B" for gene in svg.get.top(tissue, 3, "types", group="B").index
    ]


@pytest.mark.parametrize(
    ("unit", "scale", "label"), [("µm", 1, "20 µm"), ("µm", 70, "2 mm"), ("pixels", 200, "5,000 pixels")]
)
def test_the_scale_bar_is_as_long_as_it_says(tissue, unit, scale, label):
    ax = plt.figure().add_subplot()
    _tissue.Tissue(None, np.arange(324), scale * tissue.obsm["spatial"], 1, None, unit).add_scale_bar(ax)
    number, named = label.replace(",", "").split()
    assert ax.artists[0].txt_label.get_text() == label
    assert ax.artists[0].size_bar.get_children()[0].get_width() == float(number) * (1000 if named == "mm" else 1)
    assert svg.pl.genes(tissue, "g0", show=False).artists
    assert not svg.pl.genes(tissue, "g0", scale_bar=False, show=False).artists


def test_outlines_and_denoised_maps_are_those_of_locate(tissue):
    with pytest.raises(KeyError, match=r"run svg\.tl\.locate first"):
        svg.pl.genes(tissue, "g0", outlines=True)
    svg.tl.locate(tissue, ["g1", "g0"])
    assert len(svg.pl.genes(tissue, show=False)) == 2
    axes = svg.pl.genes(tissue[:, ::-1], outlines=True, denoised=True, show=False)
    assert [ax.get_title() for ax in axes] == ["g1", "g0"]
    np.testing.assert_allclose(drawn(axes[1], tissue), np.log1p(tissue.obsm["svg_fitted"]["g0"]), rtol=1e-6)
    area = shapely.build_area(shapely.MultiLineString(axes[1].collections[1].get_segments()))
    inside = shapely.contains_xy(area, *tissue.obsm["spatial"].T)
    np.testing.assert_array_equal(inside, tissue.obsm["svg_hotspots"]["g0"] == 1)
    with pytest.raises(KeyError, match="'g5' has not been located"):
        svg.pl.genes(tissue, "g5", denoised=True)


def test_too_many_sections_are_sampled(monkeypatch, caplog):
    monkeypatch.setattr(_panels, "MOST_PANELS", 4)
    study = svg.datasets.simulate(60, 12, n_sections=7)
    svg.tl.detect(study)
    for figure in (svg.pl.genes, svg.pl.sections, svg.pl.scales):
        assert len(figure(study, show=False)) == 4
    assert "drawing 4 of the 7 sections" in caplog.text


def test_all_modules_are_drawn(tissue):
    svg.tl.modules(tissue, min_genes=2)
    tissue.obsm["svg_modules"] = pd.DataFrame({f"M{n + 1}": tissue.obs["area"] for n in range(14)})
    assert len(svg.pl.modules(tissue, show=False)) == 14


def test_a_flat_gene_is_drawn_flat_beside_abundant_spatial_ones(tissue):
    counts, is_left = tissue.X.toarray(), tissue.obsm["spatial"][:, 0] < 40
    counts[:, :3] = np.random.default_rng(0).poisson(np.where(is_left, 400, 20)[:, None], (324, 3))
    tissue.X = counts
    values = np.mean([drawn(ax, tissue) for ax in svg.pl.genes(tissue, tissue.var_names[20:26], show=False)], axis=0)
    assert values[is_left].mean() == pytest.approx(values[~is_left].mean(), rel=0.1)


def test_volcano_puts_effect_against_expression(tissue):
    tissue.var["control_probe"] = np.arange(40) >= 30
    svg.tl.detect(tissue)
    ax, table = svg.pl.volcano(tissue, show=False), svg.get.results(tissue)
    np.testing.assert_allclose(ax.collections[1].get_offsets(), table.loc[table["significant"], ["mean", "effect"]])
    np.testing.assert_allclose(ax.collections[2].get_offsets(), table.loc[table["control"], ["mean", "effect"]])
    by_mean = table.sort_values("mean")
    np.testing.assert_allclose(ax.lines[0].get_ydata(), by_mean["effect"] - by_mean["effect_above_controls"])


def test_features_are_drawn_like_genes(tissue):
    svg.tl.detect(
        tissue, features={"none": ["absent"], "flat": ["g20", "g21"], "upper": ["g0", "g2"]}, key_added="sets"
    )
    best = svg.pl.genes(tissue, n_genes=1, show=False)
    assert best.get_title() == "upper"
    assert np.corrcoef(drawn(best, tissue), tissue.obs["domain"] == "L1")[0, 1] > 0.7
    assert [text.get_text() for text in names(svg.pl.volcano(tissue, genes="flat", show=False))] == ["flat"]
    assert svg.pl.scales(tissue, show=False).get_legend().get_texts()[0].get_text() == "upper"

    svg.tl.detect(tissue, features="features", key_added="scores")
    assert svg.pl.genes(tissue, "upper", show=False).get_title() == "upper"
    assert svg.pl.genes(tissue, "g1", show=False).get_title() == "g1"
    svg.tl.locate(tissue, "features_1", features="features")
    ax = svg.pl.genes(tissue, outlines=True, show=False)
    np.testing.assert_allclose(drawn(ax, tissue), tissue.obsm["features"][:, 1])
    high = tissue.obsm["svg_hotspots"]["features_1"] == 1
    assert (high == (tissue.obs["domain"] == "white matter")).mean() > 0.95


def test_a_map_keeps_to_the_one_section_of_its_run(detected):
    detected.obs["sample"] = np.where(np.arange(324) % 2, "a", "b")
    assert len(svg.pl.genes(detected, "g0", show=False).collections[0].get_offsets()) == 324
    assert len(svg.pl.genes(detected, "g0", library_key="sample", show=False)) == 2


def test_outlines_are_drawn_from_a_lazy_store(tissue, tmp_path):
    svg.tl.locate(tissue, "g0")
    expected = svg.pl.genes(tissue, outlines=True, show=False)
    with warnings.catch_warnings(action="ignore"):  # Of Zarr's formats.
        tissue.write_zarr(tmp_path / "tissue.zarr")
        ax = svg.pl.genes(ad.experimental.read_lazy(tmp_path / "tissue.zarr"), outlines=True, show=False)
    np.testing.assert_allclose(drawn(ax, tissue), drawn(expected, tissue), rtol=1e-5)
    np.testing.assert_allclose(ax.collections[1].get_segments(), expected.collections[1].get_segments())
