from dataclasses import astuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from histovote.model.image_stats import image_stats
from histovote.model.integrity import self_test_tiles
from histovote.model.model import Model
from histovote.model.ood import reject
from tests.synthetic import CLASSES, MEMBERS, make_tile, make_tiles, write_version

TISSUES = CLASSES[:3]


def grey(tile):
    return np.asarray(Image.fromarray(tile).convert("L").convert("RGB"))


def blurred(tile):
    return np.asarray(Image.fromarray(tile).filter(ImageFilter.GaussianBlur(5)))


def shuffled(tile):
    return np.random.default_rng(0).permutation(tile.reshape(-1, 3)).reshape(tile.shape)


def green(tile):
    return tile[..., [0, 2, 1]]


def part_dab(tile):
    tile = tile.copy()
    tile[20:40, 20:40] = (150, 110, 75)
    return tile


def lettered(tile):
    image = Image.new("RGB", tile.shape[:2], "white")
    ImageDraw.Draw(image).multiline_text((0, 0), "Pathology report\n" * 6, "black")
    return np.asarray(image)


def in_purple_ink(tile):
    return (255 - (255 - lettered(tile)) * np.array([0.5, 0.95, 0.55])).astype(np.uint8)


def reasons(model, tiles, cascade=False):
    return set(model.judge(model.score(np.stack(tiles), cascade)).reasons.tolist())


@pytest.mark.parametrize("cascade", [False, True])
@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (grey, "colourless"),
        (lettered, "colourless"),
        (blurred, "blur"),
        (shuffled, "noise"),
        (green, "stain"),
        (part_dab, "stain"),
        (in_purple_ink, "unfamiliar"),
    ],
)
def test_what_is_not_tissue_is_rejected_for_the_right_reason(model, spoil, reason, cascade):
    assert reasons(model, [spoil(tile) for tile in make_tiles(3, TISSUES)[0]], cascade) == {reason}


@pytest.mark.parametrize("strength", [(1, 1, 1), (0.5, 0.5, 0.5), (0.5, 0.8, 0.6), (1.05, 0.95, 0.85)])
@pytest.mark.parametrize("lamp", [(1, 1, 1), (1, 0.98, 0.92), (0.88, 0.88, 0.92)])
def test_another_labs_tint_passes(model, strength, lamp):
    tiles = 255 * (make_tiles(4)[0] / 255) ** strength * lamp
    assert reasons(model, tiles.astype(np.uint8)) == {""}


def test_tissue_washed_out_by_glare_passes_unless_the_card_is_from_before(model):
    # Strongly stained tissue lets almost no green through, so under glare its contrast is mostly in red and blue.
    dark = (make_tiles(4, TISSUES)[0] / 255) ** 2.5 * (0.8, 0.3, 0.7)
    stats = image_stats((165 + 80 * dark).astype(np.uint8))
    rejection = model.card.trust.rejection
    assert not reject(stats, None, rejection).any()
    assert reject(stats, None, rejection.model_copy(update={"passes_faded": False})).any()


@pytest.mark.parametrize("tint", [(1, 0.85, 0.75), (0.8, 0.9, 1), (0.85, 1, 0.85)], ids=["skin", "sky", "leaf"])
def test_pale_pictures_in_other_colours_are_not_taken_for_faded_tissue(model, tint):
    assert reasons(model, [((150 + 0.4 * grey(make_tile())) * tint).astype(np.uint8)]) == {"stain"}


@pytest.mark.parametrize("glass", [(255, 255, 255), (242, 240, 243), (240, 215, 230), (235, 230, 200), (190, 195, 205)])
def test_glass_of_any_tint_is_rejected_only_by_a_model_with_no_class_for_it(model, tmp_path, glass):
    tiles = [np.full((64, 64, 3), glass, np.uint8), make_tile("empty")]
    write_version(tmp_path, classes=TISSUES)
    assert reasons(model, tiles) == {""}
    assert reasons(Model.open(tmp_path, "cpu"), tiles) == {"blank"}


@pytest.mark.parametrize("colour", [(0, 0, 0), (128, 128, 128), (255, 0, 0), (120, 170, 235), (200, 110, 170)])
def test_a_flat_colour_is_not_glass(model, colour):
    assert "" not in reasons(model, [np.full((64, 64, 3), colour, np.uint8)])


@pytest.mark.parametrize("top", range(0, 30, 4))
def test_a_line_of_print_is_not_glass_wherever_it_falls(top):
    page = Image.new("RGB", (150, 150), "white")
    ImageDraw.Draw(page).text((5, top), "Page 12 of the report", "black", ImageFont.load_default(14))
    assert not image_stats(np.asarray(page)[None]).blank[0]


@pytest.mark.parametrize(("colour", "side"), [((40, 40, 40), 6), ((75, 40, 120), 12)], ids=["dust", "nucleus"])
def test_glass_with_a_speck_is_still_glass(colour, side):
    tile = np.full((150, 150, 3), 240, np.uint8)
    tile[40 : 40 + side, 40 : 40 + side] = colour
    assert image_stats(tile[None]).blank[0]


def test_members_without_features_still_reject_by_statistics(tmp_path):
    card = write_version(tmp_path, outputs=["probabilities"])
    model = Model.open(tmp_path, "cpu")
    assert card.trust.rejection.probes is None
    assert reasons(model, make_tiles(2)[0]) == {""}
    assert reasons(model, [green(make_tile())], cascade=True) == {"stain"}


def test_the_cascade_spares_the_other_members_only_on_sure_and_familiar_tiles(model):
    blend = np.hstack([make_tile("tumor")[:, :32], make_tile("stroma")[:, :32]])
    images = [make_tile("lympho"), blend, green(make_tile("lympho")), in_purple_ink(make_tile("lympho"))]
    results, full = model.predict(images, cascade=True), model.predict(images)
    assert [tuple(result.members) for result in results] == [MEMBERS[:1], MEMBERS, MEMBERS, MEMBERS]
    assert (results[0].verdict, results[0].label) == ("confident", "lympho")
    assert results[0].fused["product"].probabilities == pytest.approx(
        results[0].members["small"].probabilities, abs=1e-5
    )
    assert results[1].probabilities == pytest.approx(full[1].probabilities, abs=1e-5)
    assert [tuple(result.members) for result in full] == [MEMBERS] * 4


def test_the_statistics_of_format_1_never_change():
    expected = [[0.958, 0.0, 56.671, 0.582, 0.0, 0.175, 0.164], [0.595, 0.0, 47.096, 0.603, 0.0, 0.117, 0.129]]
    np.testing.assert_allclose(
        np.array(astuple(image_stats(self_test_tiles(150)[:2])), float)[:7].T, expected, atol=2e-3
    )


@given(side=st.integers(8, 200), low=st.integers(0, 255), span=st.integers(0, 255), count=st.integers(0, 2))
def test_any_tile_has_finite_statistics(side, low, span, count):
    tiles = np.random.default_rng(0).integers(low, min(255, low + span) + 1, (count, side, side, 3)).astype(np.uint8)
    with np.errstate(all="raise"):
        assert np.isfinite(np.array(astuple(image_stats(tiles)), float)).all()


def test_blank_tiles_are_found_without_the_other_statistics():
    tiles = make_tiles(10)[0]
    blank = image_stats(tiles, blank_only=True).blank
    assert blank.any() and not blank.all()
    assert np.array_equal(blank, image_stats(tiles).blank)
