import io
import math

import numpy as np
import pytest
from PIL import Image

from histovote.data import duplicates as copies
from histovote.data.duplicates import link_copies
from histovote.data.grouping import group_numbers, merge_groups
from histovote.data.labelled import read_labelled
from histovote.data.tile_store import in_batches, store_tiles
from histovote.errors import HistovoteError
from tests.synthetic import make_tiles

SIZE = 128


@pytest.fixture(scope="module")
def tiles():
    return make_tiles(8, ("tumor", "stroma"), SIZE)[0]


def find_copies(tiles):
    return link_copies(in_batches(tiles))[1]


def jpeg(tile, quality=70):
    buffer = io.BytesIO()
    Image.fromarray(np.ascontiguousarray(tile)).save(buffer, "JPEG", quality=quality)
    return np.asarray(Image.open(buffer))


def turned(tile, degrees, stretch=1.0):
    """Turned, cropped to lose the empty corners, and resized back."""
    width = SIZE / (math.cos(math.radians(degrees)) + math.sin(math.radians(degrees)))
    left, top = (SIZE - width) / 2, (SIZE - width / stretch) / 2
    image = Image.fromarray(tile).rotate(degrees, Image.Resampling.BICUBIC)
    return np.asarray(image.resize((SIZE, SIZE), Image.Resampling.BICUBIC, (left, top, SIZE - left, SIZE - top)))


CHANGES = {
    "exact": lambda tile: tile,
    "quarter turn": np.rot90,
    "flip": np.fliplr,
    "jpeg": jpeg,
    "flip, turn and jpeg": lambda tile: jpeg(np.rot90(np.flipud(tile), 3)),
    "paler": lambda tile: (tile * 0.8 + 50).astype(np.uint8),
    "any angle": lambda tile: jpeg(turned(tile, 37)),
    "stretched": lambda tile: jpeg(np.fliplr(turned(tile, 20, 1.22))),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_copies_are_found_and_nothing_else(tiles, change):
    found = find_copies(np.concatenate([tiles, [change(tile) for tile in tiles]]))
    assert found[: len(tiles)].tolist() == found[len(tiles) :].tolist()
    assert len(set(found)) == len(tiles)


def test_many_copies_make_one_set(tiles):
    found = find_copies(np.stack([jpeg(tile, quality) for tile in tiles[:2] for quality in range(40, 100, 2)]))
    assert found.tolist() == [found[0]] * 30 + [1 - found[0]] * 30


def test_the_forest_compares_few_pairs_and_still_finds_them(tiles, monkeypatch):
    monkeypatch.setattr(copies, "_LEAF", 32)
    found = find_copies(np.concatenate([tiles, [jpeg(np.rot90(tile)) for tile in tiles]]))
    assert found[: len(tiles)].tolist() == found[len(tiles) :].tolist()


@pytest.mark.parametrize(
    "pattern",
    [
        lambda x, y, phase: 235 + 0 * x,
        lambda x, y, phase: 235 + 2 * (x // 8 % 2),
        lambda x, y, phase: 150 + 60 * np.sin(x / 3 + phase),
        lambda x, y, phase: 120 + 100 * (x + y / 3 > 40 + phase),
        lambda x, y, phase: 220 - 120 * ((x - 20) ** 2 + (y - 30) ** 2 < 100),
    ],
    ids=["blank", "scanner stripes", "stripes", "edge", "disc"],
)
def test_featureless_tiles_are_not_chained(pattern):
    random = np.random.default_rng(0)
    y, x = np.mgrid[:64, :64]
    made = [pattern(x, y, random.uniform(0, 6))[..., None] + random.normal(0, 1, (64, 64, 3)) for _ in range(30)]
    assert len(set(find_copies(np.array(made).astype(np.uint8)))) == 30


def test_identical_blank_tiles_are_copies():
    assert find_copies(np.full((3, 16, 16, 3), 255, np.uint8)).tolist() == [0, 0, 0]


def test_join_is_transitive():
    assert merge_groups(np.array([0, 0, 1, 1, 2]), np.array([0, 1, 1, 2, 3])).tolist() == [0, 0, 0, 0, 1]


def test_lc25000_originals_are_recovered(real_data, tmp_path):
    data = read_labelled(real_data / "lc25000_colon")
    found, truth = find_copies(store_tiles(data, tmp_path, 150, None)), group_numbers(data.groups)
    same, joined = (np.triu(sets[:, None] == sets, 1) for sets in (truth, found))
    assert joined[same].mean() > 0.9
    assert same[joined].mean() > 0.95


def test_a_disk_with_no_room_for_a_temporary_folder_is_named(tiles, monkeypatch):
    def refuse():
        raise FileNotFoundError(2, "No usable temporary directory found")

    monkeypatch.setattr("tempfile.gettempdir", refuse)
    with pytest.raises(HistovoteError, match="Can't write to the temporary folder"):
        find_copies(tiles)


def test_edges_of_tissue_on_glass_are_not_copies_of_each_other():
    tiles = make_tiles(20, ("tumor", "stroma"), SIZE)[0].copy()
    rng, (y, x) = np.random.default_rng(0), np.indices((SIZE, SIZE)) - SIZE // 2
    for tile, angle, distance in zip(tiles, rng.uniform(0, 6.3, 40), rng.uniform(10, 45, 40), strict=True):
        tile[x * np.cos(angle) + y * np.sin(angle) < distance] = 242
    found = find_copies(np.concatenate([tiles, tiles[:1, ::-1]]))
    assert (len(set(found)), found[0]) == (len(tiles), found[-1])


@pytest.mark.parametrize("size", [150, 256])
def test_real_edges_are_not_copies(real_data, size):
    images = [Image.open(path).resize((size, size)) for path in (real_data.parent / "faults/tiles").iterdir()]
    assert len(set(find_copies(np.stack(images)))) == 2
