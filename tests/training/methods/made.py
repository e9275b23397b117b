"""Small runs and nucleus masks for the methods' tests."""

import numpy as np
from PIL import Image

from histovote.data.tile_store import DiskArray
from histovote_train.config import load_recipe
from histovote_train.fitting import Examples
from histovote_train.run import Run
from tests.synthetic import make_tiles

CLASSES = ("tumor", "stroma", "lympho")
SIZE = 32

TINY = ["weights=random", "stages=1", f"input_size={SIZE}", "epochs=2", "batch_size=8"]
"""Changes that make any recipe quick, with no download."""


def make_run(folder, name, *changes):
    def examples(part, per_class, seed):
        tiles, labels = make_tiles(per_class, CLASSES, SIZE, seed)
        return Examples(DiskArray.write(folder, [tiles]), labels)

    recipe = load_recipe(name, [*TINY, *changes])
    return Run(recipe, CLASSES, SIZE, examples("train", 8, 0), examples("validation", 4, 1), folder / "run")


def write_masks(folder, patients=4, size=96):
    """Dark blue discs on pink, two images a patient."""
    random = np.random.default_rng(0)
    down, across = np.mgrid[:size, :size]
    for part in ("images", "masks"):
        (folder / part).mkdir(parents=True)
    for number in range(2 * patients):
        mask = np.any([np.hypot(down - y, across - x) < 9 for y, x in random.integers(size, size=(10, 2))], axis=0)
        pixels = np.where(mask[..., None], [80, 50, 140], [230, 160, 200]) + random.integers(-9, 9, (size, size, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(folder / "images" / f"{number // 2:02}_{number}.jpg")
        Image.fromarray(mask).save(folder / "masks" / f"{number // 2:02}_{number}.png")
    return folder


def same_weights(first, second):
    return all(np.array_equal(a, b) for a, b in zip(first.get_weights(), second.get_weights(), strict=True))
