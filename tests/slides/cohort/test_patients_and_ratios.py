import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from histovote.errors import InputError, UsageError
from histovote.slides import scan_slides
from histovote.slides.cohort.tables import pair_slides, read_patients
from histovote.slides.fine_map import FineMap
from histovote.slides.outputs.measures import measure
from histovote.slides.outputs.summary import Ratio, TileAnswers, parse_ratio
from tests.slides.makers import feature, mosaic, read_csv, ring, write_geojson, write_svs

TILE_MM2 = 0.032**2
CLASSES = ["a", "b", "c"]


def count(truth, name):
    return list(truth.values()).count(name)


def test_named_annotations_get_their_own_rows(tmp_path, model):
    pixels, truth = mosaic()
    core, margin = feature(ring(128, 128, 64, 192), name="Core"), feature(ring(128, 128, 256, 64), name="=Margin")
    region = write_geojson(tmp_path / "r.geojson", core, margin)
    (result,) = scan_slides(write_svs(tmp_path / "a.svs", pixels), tmp_path, model=model, region=region)
    rows = read_csv(tmp_path / "cohort.annotations.csv")
    assert [(row["slide"], row["annotation"], row["tiles"]) for row in rows] == [
        ("a", "Core", "3"),
        ("a", "'=Margin", "4"),
    ]
    in_core = {corner: name for corner, name in truth.items() if corner[0] == 128}
    assert float(rows[0]["share_stroma"]) == pytest.approx(count(in_core, "stroma") / 3, abs=1e-5)
    assert (result.summary.tiles, len(read_csv(tmp_path / "cohort.csv"))) == (6, 1)


def test_a_patients_row_sums_their_slides_and_later_runs_keep_it_current(tmp_path, model, caplog):
    made = {"a": mosaic(), "b": mosaic(2, 2, seed=1), "c": mosaic(seed=2), "d": mosaic(seed=3)}
    paths = {name: write_svs(tmp_path / f"in/{name}.svs", pixels) for name, (pixels, _) in made.items()}
    table = tmp_path / "patients.csv"
    table.write_text("Patient ID;Group;Slide\nP1;treated;a.svs\nP1;treated;B\nP2;control;in/c.svs\n")
    study = {"patients": table, "ratios": ["tsr = stroma / (tumor + stroma)"], "min_ratio_area": 0}
    scan_slides([paths["a"], paths["d"]], tmp_path, model=model, **study)
    assert "lacks 1 of the slides: d" in caplog.text
    rows = read_csv(tmp_path / "cohort.patients.csv")
    assert [(row["status"], row["slides_missing"]) for row in rows] == [("incomplete", "1"), ("no_slides", "1")]

    scan_slides([paths["b"], paths["c"]], tmp_path, model=model)
    first, second = read_csv(tmp_path / "cohort.patients.csv")
    stroma, tumor = (count(made["a"][1], name) + count(made["b"][1], name) for name in ("stroma", "tumor"))
    assert (first["patient"], first["status"], first["slides"], second["slides"]) == ("P1", "ok", "2", "1")
    assert (first["Group"], second["Group"]) == ("treated", "control")
    assert float(first["area_mm2_stroma"]) == pytest.approx(stroma * TILE_MM2)
    assert float(first["ratio_tsr"]) == pytest.approx(stroma / (stroma + tumor), 0.01)
    assert [row["patient"] for row in read_csv(tmp_path / "cohort.csv")] == ["P1", "P1", "P2", ""]

    scan_slides(paths["b"], tmp_path, model=model, fusion="mean")
    first, _ = read_csv(tmp_path / "cohort.patients.csv")
    assert (first["status"], first["ratio_tsr"]) == ("different_models", "")


def sum_areas(answers, cells, mpp, classes=CLASSES):
    """Each tile is so many cells of one pixel."""
    doubts = np.where(answers.uncertain, np.arange(len(cells)) + 1, 0)
    rows = (np.repeat(each, cells)[None].astype(np.uint8) for each in (answers.labels + 1, doubts))
    fine = FineMap(*rows, np.pad(answers.plausible, ((1, 0), (0, 0))), np.ones(2), np.zeros(2, int))
    return measure(fine, (mpp, mpp), classes, answers.labels, 0)


@pytest.mark.parametrize(
    ("tiles", "min_area", "expected"),
    [
        ((1, 8, 50), None, {"_note": "only 0.09 mm2 of a + b, and the least is 10 tiles"}),
        ((0, 0, 50), 0, {"_note": "no a or b"}),
        ((10, 30, 0), 0.5, {"_note": "only 0.4 mm2 of a + b, and the least is 0.5 mm2"}),
        ((1, 3, 50), 0.04, {"": 0.25, "_low": 0.25, "_high": 0.25}),
        ((0, 10, 50), None, {"": 0, "_low": 0, "_high": 0}),
    ],
)
def test_a_ratio_of_few_tiles_is_empty_with_the_reason_and_a_true_zero_stays(tiles, min_area, expected):
    answers = TileAnswers.empty(sum(tiles), 3)
    answers.labels[:] = np.repeat(range(3), tiles)
    found = sum_areas(answers, np.ones(sum(tiles), int), 100)
    assert parse_ratio("a/(a+b)", CLASSES).cells([found], min_area) == expected


@pytest.mark.parametrize(("labels", "note"), [([0, 1] * 12, "no tumor bed"), ([0] * 12 + [1] * 12, None)])
def test_scattered_uncertain_tumour_gives_no_tumour_stroma_ratio(labels, note):
    classes, answers = ["tumor", "stroma", "c"], TileAnswers.empty(24, 3)
    answers.labels[:], answers.uncertain[:], answers.plausible[:] = labels, True, True
    cells = parse_ratio("stroma/(tumor+stroma)", classes).cells([sum_areas(answers, [1] * 24, 100, classes)], None)
    assert (cells.get("_note"), cells.get("")) == (note, None if note else 0.5)


subsets = st.lists(st.sampled_from(CLASSES), min_size=1, unique=True)


@given(st.lists(st.tuples(subsets, st.integers(1, 4)), min_size=1, max_size=5), subsets, subsets)
def test_a_ratios_range_is_that_of_every_choice_of_plausible_classes(tiles, top, bottom):
    sets, areas = zip(*tiles, strict=True)
    plausible = np.array([[name in each for name in CLASSES] for each in sets])
    labels = np.array([CLASSES.index(each[0]) for each in sets])
    answers = TileAnswers(
        plausible.astype(np.float32), labels, plausible.sum(1) > 1, plausible, labels < 0, labels.astype(str)
    )
    found = sum_areas(answers, areas, 1000)
    value, low, high = Ratio(name="r", numerator=top, denominator=bottom).of([found])

    choices = [
        [sum(area for name, area in zip(choice, areas, strict=True) if name in side) for side in (top, bottom)]
        for choice in itertools.product(*sets)
    ]
    values = [round(above / below, 6) for above, below in choices if below]
    assert value == (values[0] if choices[0][1] else None)
    assert low == min(values, default=None)
    assert high == (None if any(above and not below for above, below in choices) else max(values, default=None))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Stroma/tumor+stroma", ("stroma_to_tumor_stroma", ["stroma"], ["tumor", "stroma"])),
        ("til=(CD8+ + tumor)/CD8+", ("til", ["CD8+", "tumor"], ["CD8+"])),
    ],
)
def test_ratios_are_read_as_people_type_them(text, expected):
    assert tuple(dict(parse_ratio(text, ["tumor", "stroma", "CD8+"])).values()) == (*expected, None)


@pytest.mark.parametrize("text", ["stroma", "stroma/tumour", "a=stroma/", "stroma/tumor/stroma"])
def test_a_bad_ratio_lists_the_classes(text):
    with pytest.raises(UsageError, match="tumor, stroma"):
        parse_ratio(text, ["tumor", "stroma"])


@pytest.mark.parametrize(
    ("lines", "cause"),
    [("a,P1\na,P2", "earlier line"), ("a,NA", "patient is missing"), ("a,p1\nb,P1", "only in case"), ("", "no slides")],
)
def test_a_doubtful_table_of_patients_names_the_cause(tmp_path, lines, cause):
    (tmp_path / "t.csv").write_text("slide,patient\n" + lines)
    with pytest.raises(InputError, match=cause):
        read_patients(tmp_path / "t.csv")


def test_slides_of_one_name_are_told_apart_by_folder_and_never_by_guess():
    paths = {"a-1": "/x/a.svs", "a-2": "/y/a.svs", "b-scene1": "/x/b.ome.tif", "b-scene2": "/x/b.ome.tif"}
    paired = pair_slides({"D:\\x\\a.svs": "P1", "y/a": "P2", "b": "P3"}, paths)
    assert (list(paired.values.values()), paired.problems) == (["P1", "P2", "P3", "P3"], [])
    paired = pair_slides({"a.svs": "P1"}, paths)
    assert (paired.values, paired.unmatched) == ({}, ["a.svs"])
    assert paired.problems == ["a.svs could be /x/a.svs or /y/a.svs. Give its folder and suffix too."]


@pytest.mark.parametrize(("listed", "stored"), [(".h5", ".tif"), (".svs", ".h5"), (".pt", ".ome.tif"), ("", ".h5")])
def test_a_feature_file_and_its_slide_are_one_entry(listed, stored):
    names = ["007", "07", "7", "c.1.a", "c.1.b"]
    paths = {name: f"/x/{name}{stored}" for name in [*names, "c.1"]}
    paired = pair_slides({name + listed: name for name in [*names, "0007"]}, paths)
    assert (paired.values, paired.unmatched, paired.unlisted) == ({n: n for n in names}, ["0007" + listed], ["c.1"])
