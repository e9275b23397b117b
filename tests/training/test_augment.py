import keras
import numpy as np
import pytest

from histovote_train.augment import RandomValues, augment, crop
from histovote_train.config import Augment
from tests.synthetic import make_tiles

CHANGES = [name for name in Augment.model_fields if name != "flips"]
TILES, LABELS = make_tiles(4, size=37)
FLAT = np.stack([np.full((37, 37, 3), colour) for colour in (0, 255, 128, (255, 0, 0))] * 4)


def changed(tiles, seed=0, **settings):
    inputs = [keras.ops.array(each, "float32") for each in (tiles, np.eye(4)[LABELS])]
    return map(keras.ops.convert_to_numpy, augment(*inputs, Augment(**settings), keras.random.SeedGenerator(seed)))


def test_nothing_changes_by_default():
    pixels, targets = changed(TILES)
    np.testing.assert_allclose(pixels, TILES, atol=1e-3)
    assert (targets.argmax(1) == LABELS).all()


@pytest.mark.parametrize("tiles", [TILES, FLAT], ids=["tissue", "flat"])
@pytest.mark.parametrize("change", CHANGES)
def test_pixels_stay_pixels(change, tiles):
    pixels, targets = changed(tiles, **{change: 1})
    assert pixels.shape == tiles.shape
    assert -1e-3 <= pixels.min() <= pixels.max() <= 255.001
    np.testing.assert_allclose(targets.sum(1), 1, atol=1e-5)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_follows_from_its_seed(change):
    first, again, other = (next(changed(TILES, seed, **{change: 1})) for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert np.abs(first - other).mean() > 0.5


@pytest.mark.parametrize("change", ["stain", "restain", "thin", "focus", "jpeg"])
def test_the_tissue_stays_where_it_is(change):
    pixels, _ = changed(TILES, **{change: 1})
    for before, after in zip(TILES[LABELS == 0], pixels[LABELS == 0], strict=True):
        assert np.corrcoef(before.mean(-1).ravel(), after.mean(-1).ravel())[0, 1] > 0.7


def test_flips_are_the_eight_symmetries():
    tile = TILES[0]
    symmetries = [np.rot90(side, turns) for side in (tile, tile[::-1]) for turns in range(4)]
    flipped = [each for seed in range(4) for each in next(changed(np.stack([tile] * 16), seed, flips=True))]
    found = {next(n for n, each in enumerate(symmetries) if np.array_equal(each, one.round())) for one in flipped}
    assert found == set(range(8))


@pytest.mark.parametrize("change", ["mixup", "cutmix"])
def test_targets_mix_as_the_pixels_do(change):
    levels = np.array([0, 60, 130, 250])
    pixels, targets = changed(np.broadcast_to(levels[LABELS, None, None, None], TILES.shape), **{change: 1})
    np.testing.assert_allclose(pixels.mean((1, 2, 3)), targets @ levels, atol=0.05)


@pytest.mark.parametrize("share", [0.02, 0.3, 0.85])
def test_a_change_reaches_its_share_of_tiles_at_any_place_in_the_batch(share):
    hit = np.array([np.abs(next(changed(TILES, seed, stain=share)) - TILES).max((1, 2, 3)) > 1 for seed in range(80)])
    assert hit.mean() == pytest.approx(share, abs=0.015)
    assert hit.mean(0) == pytest.approx(np.full(len(TILES), share), abs=0.2)


@pytest.mark.parametrize(("whole", "side"), [(96, 96), (100, 96), (256, 160)])
def test_crops_lie_anywhere_and_always_hold_the_middle(whole, side):
    places = keras.ops.array(np.stack(np.indices((whole, whole, 1))).T, "float32")
    random = RandomValues(1, keras.random.SeedGenerator(0))
    crops = np.concatenate([keras.ops.convert_to_numpy(crop(places, 96, random)) for _ in range(200)])
    assert crops.shape[1:] == (side, side, 3)
    assert (crops[..., :2].min(), crops[..., :2].max()) == (0, whole - 1)
    assert (crops[..., :2] == whole // 2).all(-1).any((1, 2)).all()


def test_rescaling_spans_twice_to_a_quarter_of_the_magnification():
    stripes = 128 + 100 * np.cos((np.arange(96) + 0.5) * np.pi / 12)
    tiles = np.broadcast_to(stripes[:, None], (16, 96, 96, 3))
    rows = np.concatenate([next(changed(tiles, seed, scale=1))[:, 0, :, 0] for seed in range(5)])
    crossings = np.count_nonzero(np.diff(rows > 128), axis=1) / 8
    assert 0.35 < crossings.min() < 0.65
    assert 3.5 < crossings.max() < 4.6


def test_glass_covers_a_part_of_a_tile_and_never_all():
    dark = np.full_like(TILES, 60)
    shares = np.concatenate([(next(changed(dark, seed, glass=1)) > 150).mean((1, 2, 3)) for seed in range(5)])
    assert 0.05 < shares.min() < 0.25
    assert 0.6 < shares.max() < 0.92
