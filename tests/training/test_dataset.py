import numpy as np
import pytest
import tifffile
from PIL import Image

from histovote.data.labelled import read_labelled
from histovote.data.tile_store import MAX_TILE_SIZE
from histovote.errors import InputError
from histovote.recipes.dataset import make_splits, store_dataset
from histovote_train.config import load_recipe
from histovote_train.run import start_run
from tests.synthetic import make_tile, write_dataset


def stored(folder, work, *changes):
    recipe = load_recipe("deep", changes)
    return store_dataset(read_labelled(folder, r"slide(\d+)"), recipe, work), recipe


@pytest.mark.parametrize(
    ("side", "changes", "tile_size", "mpp"),
    [
        (48, [], 48, None),
        (48, ["mpp=0.5"], 48, 0.5),
        (48, ["mpp=0.5", "tile_size=24"], 24, 1.0),
        (2 * MAX_TILE_SIZE, ["mpp=0.25"], MAX_TILE_SIZE, 0.5),
    ],
)
def test_a_tile_shows_the_typical_image_whole(tmp_path, side, changes, tile_size, mpp):
    dataset, _ = stored(write_dataset(tmp_path / "tiles", per_class=1, size=side), tmp_path, *changes)
    assert (dataset.tile_size, dataset.mpp) == (tile_size, mpp)
    assert dataset.image_mpp == (None if side == tile_size else mpp * tile_size / side)
    whole = Image.open(dataset.data.paths[0]).resize((tile_size, tile_size), Image.Resampling.BOX)
    assert np.abs(dataset.tiles[0].astype(int) - np.asarray(whole)).mean() < 8


def test_images_at_another_scale_are_brought_to_the_usual_one(tmp_path):
    tile = make_tile("tumor", 48)
    for number, (name, zoom) in enumerate([("a", 1), ("a", 2), ("b", 1)]):
        (tmp_path / "tiles" / name).mkdir(parents=True, exist_ok=True)
        large = tile.repeat(zoom, 0).repeat(zoom, 1)
        scale = {"resolution": (20_000 * zoom,) * 2, "resolutionunit": "centimeter"}
        tifffile.imwrite(tmp_path / "tiles" / name / f"slide{number}.tif", large, **scale)
    dataset, _ = stored(tmp_path / "tiles", tmp_path)
    assert (dataset.tile_size, dataset.mpp) == (48, 0.5)
    assert np.abs(dataset.tiles[1].astype(int) - tile).mean() < 8


def test_every_unreadable_tile_is_listed(tmp_path):
    paths = sorted(write_dataset(tmp_path / "tiles", per_class=3).rglob("*.png"))
    paths[0].write_bytes(b"")
    paths[-1].write_bytes(paths[-1].read_bytes()[:200])
    with pytest.raises(InputError, match="2 of 12") as refusal:
        stored(tmp_path / "tiles", tmp_path)
    assert paths[0].name in refusal.value.message
    assert paths[-1].name in refusal.value.message


@pytest.mark.parametrize(
    ("by_group", "apart"), [("true", [True, True]), ("test", [False, True]), ("false", [False] * 2)]
)
def test_groups_are_held_out_as_asked(tmp_path, by_group, apart):
    folder = write_dataset(tmp_path / "tiles", per_class=24, size=32, groups=6)
    dataset, recipe = stored(folder, tmp_path, f"split.by_group={by_group}")
    [split] = make_splits(dataset, recipe)
    groups = np.array(dataset.data.groups)
    assert sorted([*split.train, *split.validation, *split.test]) == list(range(96))
    assert [set(groups[part]).isdisjoint(groups[split.train]) for part in (split.validation, split.test)] == apart


def test_other_tiles_or_settings_never_resume_a_run(tmp_path):
    def folder_of(data_seed, *changes):
        dataset, recipe = stored(write_dataset(tmp_path / "tiles", size=32, seed=data_seed), tmp_path, *changes)
        run = start_run(dataset, recipe, make_splits(dataset, recipe)[0], tmp_path)
        return run.folder_for("resnet18", recipe.members["resnet18"])

    assert folder_of(0) == folder_of(0, "fusion=mean", "only=resnet18")
    assert len({folder_of(0), folder_of(1), folder_of(0, "seed=1"), folder_of(0, "rate=0.1")}) == 4
