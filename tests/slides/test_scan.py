import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from histovote.errors import UsageError
from histovote.imaging.resample import resize
from histovote.model.model import Model
from histovote.slides import scan_slides
from histovote.slides.outputs.files import write_tiles_csv, write_tiles_geojson
from histovote.slides.outputs.summary import TileAnswers
from histovote.slides.readers.open import open_slide
from tests.slides.makers import (
    GLASS,
    TISSUES,
    enlarge,
    feature,
    labels_of,
    mosaic,
    read_csv,
    ring,
    write_geojson,
    write_scn,
    write_svs,
)
from tests.synthetic import CLASSES, write_version

PIXELS, TRUTH = mosaic()


def scan_one(path, model, **settings):
    (result,) = scan_slides(path, path.parent / "out", model=model, **settings)
    assert result.error is None
    return result.summary, path.parent / "out"


def shapes_of(out):
    return json.loads((out / "a.tiles.geojson").read_text())["features"]


def corners_of(out):
    return {tuple(shape["geometry"]["coordinates"][0][0]) for shape in shapes_of(out)}


@pytest.mark.parametrize(
    ("times", "levels", "settings"),
    [
        (1, (), {}),
        (1, (4,), {"fusion": "mean"}),
        (1, (4,), {"cascade": True}),
        (2, (), {"fusion": "majority"}),
        (2, (4, 16), {}),
        (2, (2, 4), {}),
    ],
)
def test_a_mosaic_gives_each_tile_its_own_answer_in_its_own_place(tmp_path, model, times, levels, settings):
    mpp, side, pixels = 0.5 / times, 64 * times, enlarge(PIXELS, times)
    _, out = scan_one(write_svs(tmp_path / "a.svs", pixels, mpp, levels), model, **settings)
    assert labels_of(out, "a") == {(x * times, y * times): name for (x, y), name in TRUTH.items()}
    for row in read_csv(out / "a.tiles.csv"):
        x, y = int(row["minx"]), int(row["miny"])
        assert (int(row["width"]), int(row["height"])) == (side, side)
        tile = pixels[y : y + side, x : x + side]
        # Where a level is at the model's scale, it holds the very tile that was enlarged.
        tile, scale = (tile[::2, ::2], 0.5) if 2 in levels else (tile, mpp)
        (own,) = model.predict([tile], mpp=scale, **settings)
        assert {name: float(row[f"prob_{name}"]) for name in CLASSES} == pytest.approx(own.probabilities, abs=2e-6)
        assert row["verdict"] == own.verdict


def test_the_files_have_wsinfers_and_qupaths_forms(tmp_path, model):
    summary, out = scan_one(write_svs(tmp_path / "a.svs", PIXELS), model)
    rows = read_csv(out / "a.tiles.csv")
    assert list(rows[0]) == [
        "minx",
        "miny",
        "width",
        "height",
        *(f"prob_{name}" for name in CLASSES),
        "label",
        "verdict",
    ]
    for row, shape in zip(rows, shapes_of(out), strict=True):
        assert shape["geometry"] == {
            "type": "Polygon",
            "coordinates": [ring(int(row["minx"]), int(row["miny"]), 64, 64)],
        }
        properties = shape["properties"]
        assert (properties["objectType"], properties["metadata"]) == (
            "tile",
            {"verdict": row["verdict"], "predicted": row["label"]},
        )
        assert properties["classification"]["name"] == row["label"]
        assert [type(part) for part in properties["classification"]["color"]] == [int] * 3
        assert properties["measurements"]["prob_tumor"] == float(row["prob_tumor"])
    for name in TISSUES:
        count = list(TRUTH.values()).count(name)
        assert (summary.classes[name].tiles, summary.classes[name].area_mm2) == (
            count,
            pytest.approx(count * 0.032**2, 0.01),
        )
    assert json.loads((out / "a.summary.json").read_text())["model"]["digest"] == model.digest


def test_the_map_shows_each_tile_in_its_qupath_colour(tmp_path, model):
    _, out = scan_one(write_svs(tmp_path / "a.svs", mosaic(4, 3, margin=1)[0]), model)
    page, scale = np.asarray(Image.open(out / "a.map.png")).astype(int), 1200 / 384
    left, top = 24 + 1000 + 24, 96
    for shape in shapes_of(out):
        x, y = np.multiply(shape["geometry"]["coordinates"][0][0], scale).astype(int)
        seen = page[top + y + 2 : top + y + 198, left + x + 2 : left + x + 198].mean((0, 1))
        assert np.corrcoef(seen, shape["properties"]["classification"]["color"])[0, 1] > 0.999
    assert np.ptp(page[top : top + 198, left : left + 1000], axis=2).max() == 0


def test_the_csv_is_in_level_0_and_the_geojson_in_qupaths_bounds(tmp_path, model):
    slide = write_scn(tmp_path / "a.scn", PIXELS, (300, 200))
    _, out = scan_one(slide, model)
    assert labels_of(out, "a") == {(x + 300, y + 200): name for (x, y), name in TRUTH.items()}
    assert corners_of(out) == set(TRUTH)
    scan_one(slide, model, region=write_geojson(tmp_path / "r.geojson", feature(ring(128, 128, 64, 64))))
    assert corners_of(out) == {(128, 128)}


def test_a_region_with_a_hole_limits_the_scan(tmp_path, model):
    region = write_geojson(tmp_path / "r.geojson", feature(ring(-50, -50, 380, 900), ring(190, 190, 70, 70)))
    _, out = scan_one(write_svs(tmp_path / "a.svs", PIXELS), model, region=region)
    assert set(labels_of(out, "a")) == {(x, y) for x, y in TRUTH if x < 320 and (x, y) != (192, 192)}


def test_a_region_from_another_slide_is_an_error(tmp_path, model):
    region = write_geojson(tmp_path / "r.geojson", feature(ring(5000, 0, 100, 100)))
    (result,) = scan_slides(write_svs(tmp_path / "a.svs", PIXELS), tmp_path / "out", model=model, region=region)
    assert result.error.code == "off_slide"


@pytest.mark.parametrize("pixels", [np.full((500, 700, 3), GLASS, np.uint8), PIXELS[130:150, 130:150], PIXELS[:1]])
def test_no_tissue_gives_a_valid_empty_result(tmp_path, model, pixels):
    summary, out = scan_one(write_svs(tmp_path / "a.svs", pixels), model)
    assert (summary.tiles, summary.area_mm2, summary.rejected_share) == (0, 0, 0)
    assert (read_csv(out / "a.tiles.csv"), shapes_of(out)) == ([], [])
    Image.open(out / "a.map.png").verify()
    assert read_csv(out / "cohort.csv")[0]["status"] == "ok"
    assert read_csv(out / "cohort.csv")[0]["share_tumor"] == ""


def test_min_tissue_0_scans_glass_too(tmp_path, model):
    summary, _ = scan_one(write_svs(tmp_path / "a.svs", PIXELS), model, min_tissue=0)
    assert summary.tiles == PIXELS.size // (3 * 64**2)


def test_a_rejected_tile_has_no_label_and_counts_for_no_class(tmp_path, model):
    pixels = PIXELS.copy()
    pixels[192:256, 192:256] = np.random.default_rng(0).integers(0, 256, (64, 64, 3))
    summary, out = scan_one(write_svs(tmp_path / "a.svs", pixels), model)
    assert labels_of(out, "a") == TRUTH | {(192, 192): ""}
    assert summary.rejected_share == pytest.approx(1 / 12, abs=1e-6)
    assert sum(found.tiles for found in summary.classes.values()) == 11
    assert sum(found.share for found in summary.classes.values()) == pytest.approx(1, abs=1e-5)
    assert [read_csv(out / "a.tiles.csv")[5][f"prob_{name}"] for name in CLASSES] == [""] * 4
    assert shapes_of(out)[5]["properties"]["measurements"] == {"confident": 0}
    assert shapes_of(out)[5]["properties"]["classification"]["name"] == "rejected"


def test_a_model_with_no_scale_needs_one(tmp_path):
    write_version(tmp_path / "model", mpp=None, trust=False)
    slide = write_svs(tmp_path / "a.svs", PIXELS)
    with Model.open(tmp_path / "model", "cpu") as model:
        with pytest.raises(UsageError, match="tile_mpp="):
            scan_one(slide, model)
        summary, out = scan_one(slide, model, tile_mpp=0.5)
    assert labels_of(out, "a") == TRUTH
    assert summary.uncertain_share == 1


def test_the_real_slides_tiles_lie_on_its_tissue(tmp_path, model, real_data):
    path = real_data / "slides/cmu-1-small-region.svs"
    scan_slides(path, tmp_path, model=model)
    with open_slide(path, None, 0.5) as slide:
        dark = slide.read((0, 0, *slide.size), slide.size)[..., 1] < 200
    scanned = np.zeros_like(dark)
    for x, y in labels_of(tmp_path, path.stem):
        scanned[y : y + 64, x : x + 64] = True
    assert scanned[dark].mean() > 0.97
    assert scanned.mean() < 0.5


def test_a_class_name_stays_text_in_every_file(tmp_path):
    name, boxes, answers = '=50%, "y"', np.array([[0, 0, 64, 64]]), TileAnswers.empty(1, 2)
    answers.labels[:] = 1
    write_tiles_csv(tmp_path / "a.tiles.csv", ["x", name], boxes, answers)
    write_tiles_geojson(tmp_path / "a.tiles.geojson", ["x", name], boxes, answers)
    assert labels_of(tmp_path, "a") == {(0, 0): "'" + name}
    assert shapes_of(tmp_path)[0]["properties"]["classification"]["name"] == name


@pytest.mark.parametrize("write", [write_svs, lambda path, pixels: write_scn(path, pixels, (30, 20))])
def test_threads_read_any_box_at_any_size_from_one_slide(tmp_path, write):
    rng = np.random.default_rng(0)
    wanted = [(tuple(rng.integers(1, 220, 4).tolist()), tuple(rng.integers(1, 300, 2).tolist())) for _ in range(60)]
    with open_slide(write(tmp_path / "a.tif", PIXELS), None, 0.5) as slide, ThreadPoolExecutor(6) as pool:
        for ((x, y, width, height), size), pixels in zip(
            wanted, pool.map(lambda each: slide.read(*each), wanted), strict=True
        ):
            assert np.array_equal(pixels, resize(PIXELS[y : y + height, x : x + width], *size[::-1]))
