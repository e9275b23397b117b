"""The fine map and its measures, on shapes whose answers are known."""

import json
import math

import numpy as np
import pytest
import shapely
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import histovote
from histovote.errors import UsageError
from histovote.model.model import Model
from histovote.model.results import Identity
from histovote.slides import fine_map
from histovote.slides.annotations import AnnotatedAreas, read_annotations
from histovote.slides.cohort.tables import Study, make_tables
from histovote.slides.identity import SlideFile
from histovote.slides.outputs.results import Results
from histovote.slides.outputs.summary import Geometry, ScanSettings, TileAnswers
from histovote.slides.polygons import rasterise, smooth, trace
from histovote.slides.stored_scan import Finished, Layout, StoredScan, answers_key, detail_column
from histovote.slides.tiling import grid
from histovote.slides.tissue import Tissue
from histovote.slides.zones import parse_zone
from tests.slides.makers import GLASS, mosaic, read_csv, write_scn, write_svs
from tests.synthetic import make_tile, write_dataset, write_version

CLASSES = ["stroma", "tumor", "lympho", "adipose"]
MODEL = Identity(name="toy", version=1, digest="d")
TSR = "tsr=stroma/(tumor+stroma) in tumor bed"


def disc(x, y, radius):
    return shapely.Point(x, y).buffer(radius, 64)


def results(shapes, study=None, mpp=(0.5, 0.5), side=3000, *, white=None, change=None, annotated=None, maps=True):
    """A perfect model's scan of stroma, `side` µm square, with other classes' shapes in µm. Its tiles are of 80 µm."""
    size, tile = (tuple(round(um / each) for each in mpp) for um in (side, 80))
    boxes = grid(size, tile)
    x, y = ((boxes[:, n, None] + (np.arange(8) + 0.5) * tile[n] / 8) * mpp[n] for n in (0, 1))
    cells = np.zeros((len(boxes), 8, 8), int)
    for name, shape in shapes.items():
        shapely.prepare(shape)
        cells[shapely.contains_xy(shape, x[:, None], y[:, :, None])] = CLASSES.index(name)
    logits = 10.0 * np.eye(4)[cells]
    chances = np.exp(logits.mean((1, 2))) / np.exp(logits.mean((1, 2))).sum(1, keepdims=True)
    answers = TileAnswers.empty(len(boxes), 4)
    answers.probabilities[:], answers.labels[:] = chances, chances.argmax(1)
    answers.uncertain[:], answers.plausible[:] = chances.max(1) < 0.9, chances > 0.05
    if change:
        change(answers)
    overview = np.full((side // 8, side // 8, 3), (200, 120, 190), np.uint8)
    if white:
        overview[rasterise(shapely.transform(white, lambda xy: xy / 8), overview.shape)] = GLASS
    wanted = ScanSettings(
        mpp=None, tile_mpp=0.5, min_tissue=0.5, fusion="product", measures=(study or Study()).measures()
    )
    geometry = Geometry(size=size, origin=(0, 0), mpp=mpp, tile=tile, downsample=1)
    facts = {"tile_size": 160, "tiles": len(boxes), "contrast_gain": 1, "glass_colour": (GLASS,) * 3, "device": "cpu"}
    stored, key, everywhere = StoredScan(None), answers_key(MODEL, wanted), np.ones(overview.shape[:2], bool)
    layout = Layout(slide=SlideFile(path="a.svs"), settings=wanted, geometry=geometry, **facts)
    stored.begin(layout, boxes, Tissue(overview, everywhere, ~everywhere, size))
    if maps:
        stored.append(0, {detail_column(key): (logits - logits.mean((1, 2), keepdims=True)).astype(np.float16)})
    stored.finish(key, answers, Finished(classes=CLASSES))
    return Results(stored, MODEL, wanted, annotated)


def study_of(*ratios, **more):
    return Study.of(ratios=ratios, classes=CLASSES, **more)


@pytest.mark.parametrize("mpp", [(0.25, 0.25), (0.46, 0.46), (1.0, 2.0)])
@pytest.mark.parametrize("centre", [(1500, 1500), (2313, 2287)])  # The second lies across the blocks' borders.
def test_foci_have_their_count_area_and_diameter(mpp, centre):
    tumor = shapely.MultiPolygon([disc(*centre, 500), disc(400, 400, 150), shapely.box(100, 2000, 300, 2900)])
    found = results({"tumor": tumor}, mpp=mpp).summary.classes["tumor"]
    assert (found.foci, found.area_mm2) == (3, pytest.approx(tumor.area / 1e6, 0.03))
    assert found.largest_focus_mm2 == pytest.approx(math.pi / 4, 0.02)
    assert found.largest_focus_diameter_mm == pytest.approx(1, 0.04)


def test_the_map_is_the_same_in_blocks_of_any_size_and_near_it_in_coarser_cells(monkeypatch):
    shapes = {"tumor": disc(700, 600, 420), "lympho": disc(1100, 1000, 200)}
    whole = results(shapes, side=1480).fine
    monkeypatch.setattr(fine_map, "_BLOCK", 5)
    np.testing.assert_array_equal(results(shapes, side=1480).fine.labels, whole.labels)
    monkeypatch.setattr(fine_map, "MAX_CELLS", 6000)
    coarse = results(shapes, side=1480).fine.labels
    assert coarse.size <= 6000 and (coarse == 2).mean() == pytest.approx((whole.labels == 2).mean(), 0.03)


@pytest.mark.parametrize("maps", [True, False])
def test_single_tiles_that_are_confident_uncertain_or_rejected_stay_on_the_map(maps):
    def change(answers):
        answers.labels[[30, 50]], answers.uncertain[70] = (1, -1), True
        answers.probabilities[30] = 0.49, 0.51, 0, 0  # So weak that its neighbours would outweigh it.

    found = results({}, side=960, change=change, maps=maps)
    summary, tile = found.summary, 0.08**2
    assert summary.classes["tumor"].foci == 1 and tile / 8 <= summary.classes["tumor"].area_mm2 <= tile
    assert (summary.rejected_mm2, summary.uncertain_share * summary.classified_mm2) == pytest.approx((tile, tile), 1e-3)
    assert [each.kind for each in found.outlines] == ["class", "class", "rejected", "uncertain"]


def test_fat_keeps_its_area_and_a_lumen_is_not_fat():
    fat, lumen = shapely.box(0, 0, 800, 800), disc(1200, 1200, 60)
    summary = results({"adipose": fat | lumen.buffer(30)}, side=1600, white=fat | lumen).summary
    assert summary.classes["adipose"].largest_focus_mm2 == pytest.approx(0.64, 0.02)
    assert summary.classes["adipose"].area_mm2 - summary.classes["adipose"].largest_focus_mm2 < 0.3 * math.pi * 0.09**2
    assert summary.area_mm2 < 1.6**2 - lumen.area / 2e6


@pytest.mark.parametrize("mpp", [(0.25, 0.25), (1.0, 2.0)])
def test_a_bed_takes_in_its_stroma_and_a_band_follows_its_edge(mpp):
    tumor = disc(1500, 1500, 800) - disc(1500, 1500, 400) | disc(200, 200, 60)
    lympho = shapely.box(0, 0, 3000, 1500) - disc(1500, 1500, 800) - disc(200, 200, 200)
    study = study_of(TSR, "til=lympho/(lympho+stroma) in rim", zones=["rim=tumor:0..300", "tumor:-200..0"])
    tables = make_tables({"a": results({"tumor": tumor, "lympho": lympho}, study, mpp).summary}, {}, study)
    (row,), zones = tables.slides.rows, {row["annotation"]: row for row in tables.annotations.rows}
    assert (row["ratio_tsr"], row["ratio_til"]) == pytest.approx((0.25, 0.5), abs=0.02)
    assert row["ratio_tsr_low"] < row["ratio_tsr"] < row["ratio_tsr_high"]
    areas = {"rim": 1.1**2 - 0.8**2, "tumor -200 to 0 um": 0.8**2 - 0.6**2, "tumor bed": 0.8**2}
    assert {name: zone["area_mm2"] / math.pi for name, zone in zones.items()} == pytest.approx(areas, 0.03)
    assert row["area_mm2_lympho_in_rim"] == zones["rim"]["area_mm2_lympho"]


@pytest.mark.parametrize("tumor", [shapely.Polygon(), shapely.box(800, 800, 880, 880)])
def test_next_to_no_tumour_has_no_bed_and_no_tumour_stroma_ratio_but_a_true_zero_stays(tumor):
    study = study_of(TSR, "whole=stroma/(tumor+stroma)", "zero=lympho/(lympho+stroma)", hotspot=500)
    (row,) = make_tables({"a": results({"tumor": tumor}, study, side=1600).summary}, {}, study).slides.rows
    assert row["ratio_tsr_note"] == "no tumor bed" and "tumor" in row["ratio_whole_note"]
    assert not {"ratio_tsr", "ratio_whole", "ratio_whole_hotspot"} & row.keys() and row["ratio_zero"] == 0


@pytest.mark.parametrize("mpp", [(0.25, 0.25), (1.0, 2.0)])
def test_hotspots_and_foci_of_slides_annotations_and_patients(mpp):
    study = study_of("r=lympho/(lympho+stroma)", hotspot=800).model_copy(update={"patients": {"a": "P", "b": "P"}})
    left = shapely.box(0, 0, 1400 / mpp[0], 3000 / mpp[1])
    annotated = AnnotatedAreas(shapely.box(0, 0, 1e6, 1e6), {"left": left})
    spots = disc(2100, 900, 300) | disc(700, 2000, 200)
    summaries = {"a": results({"lympho": spots}, study, mpp, annotated=annotated).summary}
    summaries["b"] = results({"lympho": disc(1000, 1000, 250)}, study, mpp).summary
    summaries["b"] = summaries["b"].model_copy(update={"slide": SlideFile(path="b.svs")})
    tables = make_tables(summaries, {}, study)
    (patient,), (annotation,) = tables.patients.rows, tables.annotations.rows
    for row, value, centre in ((patient, 9 / 16, (2100, 900)), (annotation, 1 / 4, (700, 2000))):
        assert row["ratio_r_hotspot"] == pytest.approx(value, abs=0.02)
        assert (row["ratio_r_hotspot_x"] * mpp[0], row["ratio_r_hotspot_y"] * mpp[1]) == pytest.approx(centre, abs=30)
    assert (patient["ratio_r_hotspot_slide"], patient["foci_lympho"], annotation["foci_lympho"]) == ("a", 3, 1)
    assert patient["largest_focus_diameter_mm_lympho"] == pytest.approx(0.6, 0.05)


@pytest.mark.parametrize("text", ["", "tumour", "tumor:500", "tumor:500..-500", "tumor:0..9999999", "a=b=tumor"])
def test_a_bad_zone_shows_how_to_write_one(text):
    with pytest.raises(UsageError, match="NAME=CLASS"):
        parse_zone(text, CLASSES)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    arrays(np.uint8, st.tuples(st.integers(1, 12), st.integers(1, 12)), elements=st.integers(0, 3), fill=st.nothing())
)
def test_any_grid_is_traced_exactly_and_smoothed_without_overlaps(labels):
    pieces, codes = trace(labels)
    for code in (1, 2, 3):
        np.testing.assert_array_equal(rasterise(pieces[codes == code], labels.shape), labels == code)
    rounded = smooth(pieces, labels)
    assert shapely.is_valid(rounded).all()
    assert shapely.union_all(rounded).area == pytest.approx(shapely.area(rounded).sum())


@pytest.mark.parametrize("outputs", [("probabilities", "features", "class_maps"), ("probabilities",)])
def test_the_mask_spans_the_image_and_agrees_with_the_outlines_and_the_table(tmp_path, outputs):
    write_version(tmp_path / "toy", trust=len(outputs) > 1, outputs=outputs)
    (pixels, truth), origin = mosaic(), (150, 70)
    with Model.open(tmp_path / "toy") as model:
        summary = histovote.scan(write_scn(tmp_path / "a.scn", pixels, origin), model, out=tmp_path, mpp=0.5).summary
    mask, (row,) = tifffile.imread(tmp_path / "a.mask.tif"), read_csv(tmp_path / "cohort.csv")
    scale = np.divide(mask.shape[::-1], np.add(pixels.shape[1::-1], np.multiply(origin, 2)))
    for corner, name in truth.items():
        x, y = ((np.add(corner, origin) + 32) * scale).astype(int)
        assert mask[y, x] == model.classes.index(name) + 1
    drawn = [each for each in read_annotations(tmp_path / "a.outlines.geojson") if each.tissue_class]
    features = json.loads((tmp_path / "a.outlines.geojson").read_text())["features"]
    for code, name in enumerate(model.classes[:3], 1):
        area = float(row[f"area_mm2_{name}"])
        assert (mask == code).sum() / scale.prod() / 4e6 == pytest.approx(area, 0.03)
        assert sum(each.area.area for each in drawn if each.label == name) / 4e6 == pytest.approx(area, 0.1)
        own = [each["properties"] for each in features if each["properties"]["classification"]["name"] == name]
        assert len(own) == int(row[f"foci_{name}"])
        assert sum(each["measurements"]["area_mm2"] for each in own) == pytest.approx(area, abs=1e-5)
    assert mask[0, 0] == 0 and summary.map == ("fine" if len(outputs) > 1 else "tiles")


@pytest.mark.parametrize("margin", [128, 131, 138])
def test_the_map_has_no_rim_of_glass_wherever_the_tissue_ends(tmp_path, registry, margin):
    pixels = np.pad(make_tile("tumor", 384), ((margin, 133), (margin, 133), (0, 0)), constant_values=GLASS)
    summary = histovote.scan(write_svs(tmp_path / "a.svs", pixels), "toy", registry=registry.root).summary
    # Edges are found on the overview, so each may be out by half of one of its pixels of 8 um.
    assert summary.area_mm2**0.5 == pytest.approx(0.192, abs=0.008)


def test_a_corrected_models_new_class_is_on_its_fine_map(tmp_path, registry):
    folder = write_dataset(tmp_path / "tiles", 12, ["stroma"])
    next(folder.iterdir()).rename(folder / "muscle")
    corrected = histovote.train(folder, "new", parent="toy", registry=registry.root, mpp=0.5)
    slide = write_svs(tmp_path / "a.svs", np.hstack([make_tile("stroma", 256), make_tile("tumor", 256)]))
    summary = histovote.scan(slide, corrected, keep_features=False).summary
    assert summary.map == "fine" and summary.classes["muscle"].share == pytest.approx(0.5, abs=0.05)
