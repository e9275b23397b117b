import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

from histovote.slides import scan_slides
from histovote.slides.readers.open import open_slide
from histovote.slides.tiling import restore_contrast, tile_slide
from tests.slides.makers import GLASS, labels_of, mosaic, read_csv, write_svs

PENS = {
    "blue": (58, 75, 170),
    "pale blue": (130, 170, 225),
    "green": (40, 140, 100),
    "black": (25, 25, 30),
    "grey": (95, 92, 98),
    "red": (205, 45, 55),
    "navy": (35, 25, 110),
    "purple": (90, 40, 140),
    "dark red": (130, 40, 45),
    "brown": (110, 70, 40),
    "orange": (235, 130, 40),
    "pure black": (0, 0, 0),
}


def scan_one(folder, pixels, model):
    (result,) = scan_slides(write_svs(folder / "a.svs", pixels), folder, model=model)
    return result.summary


MOTTLED = ["blue", "black", "purple", "dark red", "brown"]


@pytest.mark.parametrize(("pen", "mottled"), [*((pen, False) for pen in PENS), *((pen, True) for pen in MOTTLED)])
def test_pen_ink_is_reported_apart_from_the_tissue(tmp_path, model, pen, mottled):
    pixels, truth = mosaic(margin=8)
    stroke = Image.new("L", pixels.shape[1::-1])
    ImageDraw.Draw(stroke).ellipse((40, 40, 1240, 1176), outline=255, width=200)
    streaks = np.random.default_rng(0).uniform(0.93, 1, (len(pixels), 1))
    if mottled:
        blotches = np.random.default_rng(0).uniform(0.75, 1, (60, 64)).astype(np.float32)
        streaks = np.asarray(Image.fromarray(blotches).resize(stroke.size, Image.Resampling.BILINEAR))
    cover = (np.asarray(stroke.filter(ImageFilter.GaussianBlur(6))) / 255 * streaks)[..., None]
    summary = scan_one(tmp_path, (pixels * (1 - cover) + cover * PENS[pen]).astype(np.uint8), model)
    assert labels_of(tmp_path, "a") == truth
    assert summary.ink_mm2 == pytest.approx((cover > 0.5).sum() * 0.5**2 / 1e6, rel=0.25)
    assert float(read_csv(tmp_path / "cohort.csv")[0]["ink_mm2"]) == summary.ink_mm2


def test_textured_tissue_in_a_pens_colour_is_no_ink(tmp_path, model):
    pixels, _ = mosaic(8, 8)
    assert scan_one(tmp_path, pixels[..., [1, 0, 2]].copy(), model).ink_mm2 == 0


def test_black_that_fills_an_unscanned_margin_is_no_ink(tmp_path, model):
    pixels, truth = mosaic(margin=8)
    pixels[:256], pixels[:, :256] = 0, 0
    assert scan_one(tmp_path, pixels, model).ink_mm2 == 0
    assert labels_of(tmp_path, "a") == truth


def kather_slide(real_data, pattern, side=6):
    files = sorted((real_data / "kather2016").glob(f"{pattern}/*"))[::7][: side**2]
    tiles = np.stack([np.asarray(Image.open(file).convert("RGB")) for file in files]).reshape(side, side, 150, 150, 3)
    return np.pad(np.vstack([np.hstack(row) for row in tiles]), ((300, 300), (300, 300), (0, 0)), constant_values=GLASS)


@pytest.mark.parametrize("pattern", ["04*", "05*", "07*"])
def test_lymphocytes_blood_and_fat_are_neither_ink_nor_faded(tmp_path, real_data, pattern):
    summary = scan_one(tmp_path, kather_slide(real_data, pattern), "kather-crc@1")
    assert (summary.ink_mm2, summary.contrast_gain) == (0, 1)


def test_a_faded_slide_is_classified(tmp_path, real_data):
    faded = (255 - (255 - kather_slide(real_data, "06*")) * 0.3).astype(np.uint8)
    summary = scan_one(tmp_path, faded, "kather-crc@1")
    assert summary.rejected_share < 0.05
    assert summary.classes["mucosa"].share > 0.85


def restored(folder, pixels, rejects):
    with open_slide(write_svs(folder / "a.svs", pixels), None, 0.5) as slide:
        tiling = restore_contrast(tile_slide(slide, 64, 0.5), rejects)
        return tiling.contrast_gain, tiling.read(slice(None))


def too_pale(tiles):
    return tiles[..., 1].min((1, 2)) > 130


def fade(pixels):
    return (GLASS - (GLASS - pixels.astype(int)) * 0.3).astype(np.uint8)


def test_a_faded_slide_gets_its_contrast_back(tmp_path):
    pixels, truth = mosaic()
    gain, tiles = restored(tmp_path, fade(pixels), too_pale)
    assert gain == pytest.approx(1 / 0.3, rel=0.2)
    assert np.abs(tiles.astype(int) - [pixels[y : y + 64, x : x + 64] for x, y in truth]).mean() < 15


def test_the_fringe_of_a_faded_section_is_not_taken_for_its_glass(tmp_path):
    pixels = np.pad(mosaic(margin=0)[0], ((70, 70), (70, 70), (0, 0)), constant_values=255)
    with open_slide(write_svs(tmp_path / "a.svs", (255 - (255 - pixels) * 0.3).astype(np.uint8)), None, 0.5) as slide:
        assert tile_slide(slide, 64, 0.5).tissue.glass_colour.tolist() == [255] * 3


@pytest.mark.parametrize(
    ("channels", "rejects"),
    [
        ([1, 0, 2], too_pale),
        ([1, 1, 1], too_pale),
        ([0, 1, 2], lambda tiles: np.zeros(len(tiles), bool)),
        ([0, 1, 2], lambda tiles: np.ones(len(tiles), bool)),
    ],
    ids=["another stain", "grey", "the model accepts it", "the gain does not help"],
)
def test_other_pale_slides_are_left_as_they_are(tmp_path, channels, rejects):
    assert restored(tmp_path, fade(mosaic()[0][..., channels]), rejects)[0] == 1
