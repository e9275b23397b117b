import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from histovote.errors import InputError
from histovote_train.methods.ecnet.segmenting import Pair, cut_patches, find_pairs, read_mask, read_pair, split_patients
from tests.training.methods.made import write_masks

MASK = np.arange(48).reshape(6, 8) % 5 == 0
ONES = MASK.astype(np.uint8)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("bits.png", MASK),
        ("ones.png", ONES),
        ("white.bmp", ONES * 255),
        ("numbered.tif", MASK * np.arange(1, 49, dtype=np.uint16).reshape(6, 8) * 256),
        ("green.png", np.dstack([ONES * 0, ONES * 255, ONES * 0])),
        ("opaque.png", np.dstack([ONES * 255] * 3 + [ONES * 0 + 255])),
        ("black-on-clear.png", np.dstack([ONES * 0] * 3 + [ONES * 255])),
        ("white-on-clear.png", np.dstack([ONES * 0 + 255] * 3 + [ONES * 255])),
    ],
)
def test_masks_are_read_as_tools_save_them(tmp_path, name, values):
    Image.fromarray(values).save(tmp_path / name)
    assert np.array_equal(read_mask(tmp_path / name, MASK.shape), MASK)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("lossy.jpg", ONES * 255, "save it as PNG"),
        ("turned.png", MASK.T, "is 6x8 px, and its image is 8x6"),
        ("from-one.png", ONES + 1, "background must be zero"),
        ("inverted.png", 255 - ONES * 255, "background must be zero"),
    ],
)
def test_a_mask_that_would_mislead_is_refused(tmp_path, name, values, message):
    Image.fromarray(values).save(tmp_path / name)
    with pytest.raises(InputError, match=message):
        read_mask(tmp_path / name, MASK.shape)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: shutil.rmtree(folder / "masks"), "lacks images/ or masks/"),
        (lambda folder: (folder / "masks/00_1.png").unlink(), r"00_1\.jpg has no partner"),
        (lambda folder: shutil.copy(folder / "masks/00_1.png", folder / "masks/00_1.tif"), "several files named 00_1"),
        (lambda folder: [path.unlink() for path in folder.glob("*/0[01]_*")], "3 patients or more, not 2"),
    ],
)
def test_a_wrong_folder_is_explained(tmp_path, spoil, message):
    spoil(write_masks(tmp_path))
    with pytest.raises(InputError, match=message):
        split_patients(find_pairs(tmp_path), 0)


@pytest.mark.parametrize(("patients", "expected"), [(3, [1, 1, 1]), (11, [7, 1, 3])])
def test_no_patient_is_in_two_parts(patients, expected):
    pairs = [Pair(Path(f"p{number // 2}_{number}.png"), Path()) for number in range(2 * patients)]
    parts = [{pair.patient for pair in part} for part in split_patients(pairs, 0)]
    assert [len(part) for part in parts] == expected
    assert len(set.union(*parts)) == patients


@pytest.mark.parametrize("side", [16, 64])
def test_masks_follow_their_images_through_scaling_and_turning(tmp_path, side):
    image = read_pair(find_pairs(write_masks(tmp_path))[0], 0.5, None)
    patches = cut_patches([image], [20], side, 0)
    assert image[1].shape == (48, 48)
    assert patches.shape == (20, side, side, 4)
    assert ((patches[..., 0] < 155) == patches[..., 3]).mean() > 0.97
