"""What is inferred about the spots of an object that comes with no arguments."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import svgenes as svg
from svgenes._read.layout import read_layout
from svgenes._read.selection import Selection
from svgenes._results.positions import positions_now
from tissues import planted, real, run

seeds = st.integers(0, 10**6)
three_seeds = pytest.mark.parametrize("seed", range(3))


def table(coords, **obs):
    """Positions and columns alone, which is all that reading the spots looks at."""
    frame = pd.DataFrame(obs, index=np.arange(len(coords)).astype(str))
    return ad.AnnData(np.ones((len(coords), 1)), obs=frame, obsm={"spatial": np.asarray(coords, float)})


def spots_of(adata, **arguments):
    return read_layout(adata, Selection(**arguments))


def assert_sections(adata, truth, **arguments):
    libraries = spots_of(adata, **arguments).libraries
    found = np.zeros(adata.n_obs) if libraries is None else libraries.codes
    np.testing.assert_array_equal(pd.factorize(found)[0], pd.factorize(np.broadcast_to(truth, adata.n_obs))[0])


def square(rng, n=600):
    return rng.uniform(size=(n, 2))


def disc(rng, n=300):
    angle = rng.uniform(0, 2 * np.pi, n)
    return np.sqrt(rng.uniform(size=(n, 1))) * np.c_[np.cos(angle), np.sin(angle)]


def lattice(side=24):
    row, column = np.divmod(np.arange(side**2), side)
    return np.c_[column + row % 2 / 2, row * np.sqrt(3) / 2] / side


def cells(rng, side=24):
    """Positions that keep their distance, as the centres of cells do."""
    return lattice(side) + rng.uniform(-0.2, 0.2, (side**2, 2)) / side


def moved(coords, rng):
    """The same tissue at another angle, origin and unit."""
    angle = rng.uniform(0, 2 * np.pi)
    turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    return (coords @ turn + rng.normal(0, 10, 2)) * 10 ** rng.uniform(-3, 4)


def stacked(parts):
    return np.vstack(parts), np.repeat(np.arange(len(parts)), [len(part) for part in parts])


def microarray(rng, rows=3, columns=4, pitch=2.7):
    return stacked([disc(rng) + pitch * np.array([x, y]) for y in range(rows) for x in range(columns)])


def with_levels(coords, samples, rng):
    """Five genes rise across each sample. The others are flat, at a level that differs between samples."""
    x = pd.Series(coords[:, 0]).groupby(samples).rank(pct=True).to_numpy()
    mean = rng.uniform(1, 6, (samples.max() + 1, 60))[samples] * np.exp(np.outer(x, np.arange(60) < 5))
    return ad.AnnData(rng.poisson(mean).astype(np.float32), obsm={"spatial": coords})


def assert_calls_are_right(adata):
    called = run(adata)["significant"].to_numpy()
    assert called[:5].all()
    assert called[5:].sum() <= 3


TELLING_NAMES = ["orig.ident", "list_ID", "sample_id", "imageid", "ImageNumber", "donor_id", "batch", "Sample.Name"]
TELLING_NAMES += ["brain_section_label", "patientID", "slide_ID_numeric", "Mouse", "capture_area", "SampleName"]


@pytest.mark.parametrize("name", TELLING_NAMES)
def test_a_telling_name_is_enough(name):
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=600)
    assert_sections(table(square(rng), **{name: labels}), labels)


@three_seeds
@pytest.mark.parametrize("name", ["orig.ident", "Probe"])
def test_samples_in_one_frame_are_not_pooled(name, seed):
    rng = np.random.default_rng(seed)
    coords, samples = stacked([square(rng), square(rng) + [0.5, 0]])
    adata = with_levels(coords, samples, rng)
    adata.obs[name] = samples
    assert_calls_are_right(adata[rng.permutation(adata.n_obs)].copy())


@given(seeds, st.integers(2, 6), st.sampled_from(["lattice", "shifted lattice", "cells"]))
def test_overlaid_sections_are_known_by_their_positions_alone(seed, n_sections, kind):
    rng = np.random.default_rng(seed)
    make = {"lattice": lattice, "shifted lattice": lambda: lattice() + rng.uniform(-0.008, 0.008, 2)}.get(kind)
    parts = [make() if make else cells(rng) + rng.uniform(-0.2, 0.2, 2) for _ in range(n_sections)]
    coords, samples = stacked(parts)
    order = rng.permutation(len(coords))
    other = rng.choice(["u", "v", "w"], len(coords))
    adata = table(
        moved(coords, rng)[order], other=other, finer=(samples * 3 + (other == "u"))[order], what=samples[order]
    )
    assert_sections(adata, samples[order])


@pytest.mark.filterwarnings("ignore:Observation names are not unique")
@pytest.mark.parametrize("separator", ["-", "_", None])
def test_the_names_of_joined_spots_show_the_samples(separator):
    rng = np.random.default_rng(0)
    joined = ad.concat([table(square(rng)) for _ in range(3)], label="what", index_unique=separator)
    assert_sections(joined, np.repeat([0, 1, 2], 600))
    if separator:
        del joined.obs["what"]
        with pytest.raises(ValueError, match="samples were joined.*library_key"):
            spots_of(joined)


@pytest.mark.parametrize(("name", "labels"), [("sample_type", ["u", "v"]), ("treated", [False, True])])
def test_samples_under_a_name_that_could_describe_cells_are_asked_about(name, labels):
    coords, samples = stacked([lattice(), lattice() + 0.002])
    with pytest.raises(ValueError, match=f"library_key={name!r}"):
        spots_of(table(coords, **{name: np.take(labels, samples)}))


def test_one_donors_unlabelled_sections_are_not_pooled_unless_they_lie_apart():
    row, column = np.tile(np.divmod(np.arange(576), 24), 4)
    coords, sections = stacked([lattice() + 0.002 * number for number in range(4)])
    with pytest.raises(ValueError, match="Array positions repeat"):
        spots_of(table(coords, donor=sections // 2, array_row=row, array_col=column))
    assert_sections(table(coords + 1.3 * sections[:, None], array_row=row, array_col=column), sections)


def test_a_small_donors_sections_are_found_beside_a_large_donor():
    coords, sections = stacked([lattice(40), lattice(), lattice() + 0.002])
    adata = table(coords, donor=np.minimum(sections, 1), age=sections + 0.5, what=sections.astype(str))
    assert_sections(adata, sections)
    assert spots_of(adata).library_key == "what"


def test_runs_of_rows_with_no_other_evidence_are_ambiguous():
    adata = table(square(np.random.default_rng(0)), what=np.repeat(["u", "v"], 300))
    with pytest.raises(ValueError, match=r"obs\['what'\] looks like samples.*library_key=False"):
        spots_of(adata)
    assert_sections(adata, 0, library_key=False)
    assert_sections(adata, 0, domain_key="what")


@given(seeds, st.sampled_from([square, cells, lambda rng: lattice()]), st.booleans())
def test_no_annotation_is_taken_for_sections_whatever_its_name(seed, make, is_sorted):
    rng = np.random.default_rng(seed)
    coords = make(rng)
    x, y = coords.T
    columns = {
        "mingled": rng.integers(4, size=len(x)),
        "clumped": np.argmax(np.cos(coords @ rng.normal(0, 8, (2, 4))) + rng.gumbel(size=(len(x), 4)), axis=1),
        "stripes": (x * 5).astype(int),
        "rings": (np.hypot(x - 0.5, y - 0.5) * 6).astype(int),
        "tiles": (coords * 3).astype(int) @ [1, 4],
        "alternating": np.arange(len(x)) % 2,
    }
    adata = table(moved(coords, rng), **columns)
    order = np.argsort(columns[rng.choice(list(columns))], kind="stable")
    assert_sections(adata[order].copy() if is_sorted else adata, 0)


@pytest.mark.parametrize(("name", "labels"), [("z_plane", [2, 5]), ("ZIndex", [0, 1]), ("what", ["z2", "z5"])])
def test_optical_planes_are_one_section(name, labels):
    rng = np.random.default_rng(0)
    coords, planes = stacked([cells(rng), cells(rng) + 0.02])
    assert_sections(table(coords, **{name: np.take(labels, planes)}), 0)


def test_donors_mingled_in_one_tissue_are_no_sections():
    rng = np.random.default_rng(0)
    assert_sections(table(cells(rng), donor_id=rng.integers(2, size=576)), 0)


def test_sections_that_need_two_columns_are_stored_as_one():
    rng = np.random.default_rng(0)
    coords, sections = stacked([cells(rng, 12) for _ in range(4)])
    adata = with_levels(coords, sections, rng)
    adata.obs["Animal_ID"], adata.obs["Bregma"] = sections // 2 + 1, np.take([-0.04, 0.11], sections % 2)
    svg.tl.detect(adata)
    assert list(adata.obs["svg_section"].unique()) == ["1, -0.04", "1, 0.11", "2, -0.04", "2, 0.11"]
    assert spots_of(adata, library_key="Bregma").libraries.names == ("-0.04", "0.11")


@given(seeds, st.integers(1, 3), st.integers(2, 4), st.sampled_from([2.7, 4, 1000]))
def test_the_cores_of_a_microarray_are_found(seed, rows, columns, pitch):
    rng = np.random.default_rng(seed)
    coords, cores = microarray(rng, rows, columns, pitch)
    order = rng.permutation(len(coords))
    assert_sections(table(moved(coords, rng)[order]), cores[order])


@three_seeds
def test_differences_between_unlabelled_pieces_are_no_pattern(seed, caplog):
    rng = np.random.default_rng(seed)
    adata = with_levels(*stacked([square(rng, 1200), 0.6 * square(rng, 400) + [1.25, 0.1]]), rng)
    assert_calls_are_right(adata)
    assert "2 sections, from separate pieces of tissue" in caplog.text
    svg.tl.detect(adata)
    assert list(adata.obs["svg_section"]) == ["piece 1"] * 1200 + ["piece 2"] * 400
    assert set(svg.get.results(adata, by="library")["library"]) == {"piece 1", "piece 2"}


@three_seeds
def test_a_sparse_section_beside_a_dense_one_and_needles_far_apart_are_pieces(seed):
    rng = np.random.default_rng(seed)
    for parts in ([disc(rng, 3000), disc(rng, 300) + [3, 0]], [square(rng) * [1, 8], square(rng) * [1, 8] + [20, 0]]):
        coords, pieces = stacked(parts)
        assert_sections(table(coords), pieces)


def test_pieces_take_the_names_of_a_column_and_divide_a_slide_but_not_a_sample():
    coords, cores = microarray(np.random.default_rng(0))
    assert spots_of(table(coords, what=cores)).library_key == "what"
    assert_sections(table(coords, outcome=cores % 2), cores)
    assert_sections(table(coords, slide=cores // 4), cores)
    assert_sections(table(coords, sample=cores // 4), cores // 4)
    assert_sections(table(coords, cell_type=["tumour"] * len(cores)), cores)


@given(seeds, st.sampled_from(["holes", "tear", "ring", "crumbs", "strays", "sparse middle", "bands"]), st.booleans())
def test_one_tissue_stays_whole(seed, flaw, on_lattice):
    rng = np.random.default_rng(seed)
    coords = lattice(60) if on_lattice else square(rng, 3600)
    x, y = coords.T
    holes = np.linalg.norm(coords[:, None] - rng.uniform(size=(5, 2)), axis=2).min(axis=1) < 0.12
    keep = {
        "holes": ~holes,
        "tear": np.abs(x - 0.5 - 0.05 * np.sin(9 * y)) > 0.03,
        "ring": np.abs(np.hypot(x - 0.5, y - 0.45) - 0.25) > 0.06,
        "sparse middle": (np.abs(x - 0.5) > 0.15) | (rng.uniform(size=len(x)) < 0.12),
        "bands": np.abs(x % 0.4 - 0.05) < 0.05,
    }.get(flaw, x > -1)
    extra = {"crumbs": 0.07 * disc(rng, 60) + [1.3, 0.5], "strays": rng.uniform(-1, 2, (30, 2))}.get(flaw, coords[:0])
    assert_sections(table(moved(np.r_[coords[keep], extra], rng)), 0)


def test_what_is_left_by_a_mask_or_a_subset_is_one_tissue():
    rng = np.random.default_rng(0)
    coords = square(rng, 5000)
    centres = np.array([[0.2, 0.2], [0.7, 0.3], [0.45, 0.8]])
    in_follicle = np.linalg.norm(coords[:, None] - centres, axis=2).min(axis=1) < 0.13
    adata = table(coords, cell_type=np.where(in_follicle, "B", "T"))
    assert_sections(adata, 0, mask_obs=in_follicle)
    assert_sections(adata[in_follicle].copy(), 0)


@pytest.mark.parametrize("where", ["spatial_fov", "global", "obs", "in place"])
@pytest.mark.parametrize(("name", "margin"), [("fov", 0), ("fov", 0.4), ("library_id", 0)])
def test_fields_of_view_are_one_slide(where, name, margin):
    corner, local = np.divmod(3 * square(np.random.default_rng(0), 4000), 1)
    fields, on_slide = (corner @ [1, 3]).astype(int).astype(str), corner * (1 + margin) + local
    adata = table(on_slide if where == "in place" else local, **{name: fields})
    adata.uns["spatial"] = {field: {} for field in set(fields)}
    if where == "obs":
        adata.obs[["CenterX_global_px", "CenterY_global_px"]] = on_slide
    else:
        adata.obsm[where] = on_slide
    assert_sections(adata, 0)
    np.testing.assert_array_equal(spots_of(adata).coords, on_slide)
    np.testing.assert_array_equal(spots_of(adata, library_key=name).coords, adata.obsm["spatial"])


def test_two_pieces_may_number_their_fields_alike():
    rng = np.random.default_rng(0)
    coords, pieces = stacked([disc(rng, 1500), disc(rng, 1500)])
    assert_sections(table(coords + 2.5 * pieces[:, None], fov=np.floor(2 * coords).astype(int) @ [1, 4]), pieces)


def test_fields_that_are_numbered_alike_in_touching_tissues_are_no_sections():
    coords = square(np.random.default_rng(0), 4000) * [2, 1]
    assert_sections(table(coords, fov=(3 * (coords % 1)).astype(int) @ [1, 3]), 0)


def test_fields_of_two_slides_and_fields_with_no_common_frame():
    corner, local = np.divmod(3 * square(np.random.default_rng(0), 4000), 1)
    fields, slides = (corner @ [1, 3]).astype(int), np.arange(4000) // 2000
    adata = table(local, fov=fields, slide=slides)
    assert_sections(adata, slides * 9 + fields)
    adata.obsm["spatial_fov"] = corner + local
    assert_sections(adata, slides)


@pytest.mark.parametrize("name", ["in_tissue", "in.tissue", "inTissue", "tissue"])
@pytest.mark.parametrize("answers", [[0, 1], [0.0, 1.0], [False, True], ["0", "1"], ["FALSE", "TRUE"], ["no", "yes"]])
def test_spots_off_the_tissue_are_left_out_and_counted(name, answers):
    inside = np.hypot(*(lattice() - 0.45).T) < 0.35
    spots = spots_of(table(lattice(), **{name: np.take(answers, inside.astype(int))}))
    np.testing.assert_array_equal(spots.used, inside)
    assert spots.notes == (f"{(~inside).sum()} spots off the tissue (obs[{name!r}]) left out",)


def test_the_tissue_flag_gives_way_to_a_choice_and_to_a_numbering():
    adata = table(lattice(), in_tissue=np.arange(576) % 24 < 12)
    assert spots_of(adata, mask_obs=~adata.obs["in_tissue"]).used.sum() == 288
    coords, tissues = stacked([lattice(), lattice() + 0.003])
    assert spots_of(table(coords, tissue=tissues)).used.all()
    assert_sections(table(coords, tissue=tissues), tissues)


@pytest.mark.parametrize("missing", [None, "", "nan"])
@pytest.mark.parametrize("n_labelled", [30, 300, 560])
def test_a_partly_filled_column_of_samples_is_refused(missing, n_labelled):
    labels = [*["a", "b"] * (n_labelled // 2), *[missing] * (600 - n_labelled)]
    adata = table(square(np.random.default_rng(0)), sample=labels)
    with pytest.raises(ValueError, match=rf"obs\['sample'\].* {600 - n_labelled} spots have no value"):
        spots_of(adata)
    assert spots_of(adata, library_key="sample").used.sum() == n_labelled
    adata.obs["section"] = np.arange(600) % 2
    assert spots_of(adata).used.all()


PLACEHOLDERS = [(-999_999, -999_999), (1e9, None), (None, -9999), (0, 0), (-1, -1), (np.nan, np.nan)]


@given(seeds, st.sampled_from(PLACEHOLDERS), st.sampled_from([1, 3, 200]), st.sampled_from([square, cells]))
def test_placeholder_positions_are_left_out(seed, placeholder, count, make):
    rng = np.random.default_rng(seed)
    coords = 100 * make(rng) + 60
    rows = rng.choice(len(coords), count, replace=False)
    for axis, value in enumerate(placeholder):
        if value is not None:
            coords[rows, axis] = value
    spots = spots_of(table(coords))
    assert set(np.flatnonzero(~spots.used)) == set(rows)
    assert spots.libraries is None


def test_a_real_spot_at_the_origin_stays_and_a_pile_there_goes():
    assert spots_of(table(np.tile(lattice(), (6, 1)), sample=np.arange(6 * 576) // 576)).used.all()
    coords = square(np.random.default_rng(0)) - 0.5
    coords[:20] = 0
    assert spots_of(table(coords)).used.sum() == 580


def test_a_small_section_far_away_is_no_placeholder():
    rng = np.random.default_rng(0)
    coords, samples = stacked([square(rng, 2000), 0.2 * square(rng, 80) + 50])
    assert spots_of(table(coords)).used.all()
    assert_sections(table(coords), samples)


def test_a_placeholder_gives_the_result_without_that_cell(tissue):
    expected = run(tissue[1:].copy())
    tissue.obsm["spatial"][0] = -999_999
    pd.testing.assert_frame_equal(run(tissue), expected)


@pytest.mark.parametrize("kind", [int, float, "uint8", "Int64", "category", str])
def test_a_mask_may_be_zeros_and_ones(kind):
    keep = np.arange(576) % 3 > 0
    adata = table(lattice(), chosen=pd.Series(keep.astype(int)).astype(kind).array)
    np.testing.assert_array_equal(spots_of(adata, mask_obs="chosen").used, keep)
    np.testing.assert_array_equal(spots_of(adata, mask_obs=keep.astype(int)).used, keep)


@pytest.mark.parametrize(
    "names",
    ["X_spatial", "Spatial", "spatial_coords", ("x", "y"), ("X_centroid", "Y_centroid"), ("imagecol", "imagerow")]
    + [("pxl_col_in_fullres", "pxl_row_in_fullres"), ("sdimx", "sdimy"), ("pixel_x", "pixel_y")],
)
def test_positions_are_found_under_other_names(names):
    adata = table(lattice())
    adata.obsm["X_umap"] = adata.obsm.pop("spatial")[::-1]
    with pytest.raises(KeyError, match="spatial_key"):
        spots_of(adata)
    if isinstance(names, str):
        adata.obsm[names] = lattice()
    else:
        adata.obs[list(names)] = lattice()
    spots = spots_of(adata)
    np.testing.assert_array_equal(spots.coords, lattice())
    assert spots.notes[0].startswith("positions from")


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
@pytest.mark.parametrize("made_unique", ["before", "after", "never"])
@pytest.mark.parametrize("kept", [[39, 5, 6], [0, 5], [39, 3, 0], list(range(39, -1, -1))])
def test_namesakes_keep_their_results_through_subsetting(made_unique, kept):
    adata = planted(side=10)
    adata.var_names = names = pd.Index(["twin", *adata.var_names[1:-1], "twin"])
    svg.tl.detect(adata)
    if made_unique == "before":
        adata.var_names_make_unique()
    adata = adata[:, kept].copy()
    if made_unique == "after":
        adata.var_names_make_unique()
    np.testing.assert_array_equal(positions_now(adata, names), pd.Index(kept).get_indexer(range(40)))


SECTIONS = {"dlpfc_4sections": 4, "breast_cancer_4_sections": 4, "st_her2_3sections": 3, "st_her2_3patients": 3}
SINGLE = [
    "visium_placenta",
    "slideseq_ovary",
    "seqfish_embryo",
    "osmfish_cortex",
    "starmap_mpfc",
    "cosmx_lung",
    "xenium_breast",
]


@pytest.mark.parametrize("name", [*SECTIONS, *SINGLE])
def test_real_sections_are_found_with_no_help_from_names(name):
    adata = real(name)[:, :1].copy()
    truth = adata.obs["section"].cat.codes.to_numpy() if name in SECTIONS else np.zeros(adata.n_obs)
    assert spots_of(adata).used.all()
    assert_sections(adata, truth)
    order = np.random.default_rng(0).permutation(adata.n_obs)
    columns = {"what" + "abcdefgh"[n]: values.array[order] for n, (_, values) in enumerate(adata.obs.items())}
    assert_sections(table(adata.obsm["spatial"][order], **columns), truth[order])
