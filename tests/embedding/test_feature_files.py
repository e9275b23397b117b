import gzip
from pathlib import Path

import h5py
import numpy as np
import pytest

from histovote.embedding.feature_files import read_features
from histovote.errors import InputError

FEATURES = np.arange(18, dtype=np.float16).reshape(6, 3)
GRID = np.array([[x, y] for y in (1, 2) for x in (0, 1, 5)])
TRIDENT = {"patch_size": 256, "level0_magnification": 40, "target_magnification": 20}


def write(path, root=(), about_coords=(), **datasets):
    with h5py.File(path, "w") as file:
        file.update(datasets)
        file.attrs.update(root)
        if about_coords:
            file["coords"].attrs.update(about_coords)
    return path


@pytest.mark.parametrize(
    ("name", "step", "root", "about_coords", "expected"),
    [
        ("features", 512, {}, TRIDENT | {"patch_size_level0": 512}, (128, 512, False, None)),
        ("features", 512, {}, TRIDENT, (128, 512, False, None)),
        ("feats", 256.0, {"unit": "um", "tile_size_um": 256.0, "extractor": "uni"}, {}, (256, 256, True, "uni")),
        ("feats", 128.0, {"unit": "um", "tile_size": 128.0, "extractor": np.bytes_("a")}, {}, (128, 128, True, "a")),
        ("feats", 224, {}, {}, (256, 256, True, None)),
        ("features", 224, {}, {}, (None, 224, False, None)),
        ("features", 1024, {}, {"patch_level": 1, "patch_size": 256}, (None, 1024, False, None)),
    ],
    ids=["trident", "early trident", "stamp", "stamp 2.0", "stamp 1", "clam", "clam at level 1"],
)
def test_other_tools_files_are_read_with_their_units(tmp_path, name, step, root, about_coords, expected):
    file = read_features(write(tmp_path / "a.h5", root, about_coords, coords=GRID * step, **{name: FEATURES}))
    assert (file.tile_um, file.tile_side, file.in_um, file.encoder) == expected
    np.testing.assert_allclose(file.coords(), GRID * file.tile_side)
    assert file.features().dtype == np.float32 and (file.features(slice(2, 4)) == FEATURES[2:4]).all()


def test_a_file_may_have_nothing_but_features(tmp_path):
    file = read_features(write(tmp_path / "a.h5", features=FEATURES))
    assert (file.shape, file.coords(), file.tile_um, file.tile_side, file.encoder) == ((6, 3), None, None, None, None)


def test_the_first_releases_file_is_read(tmp_path):
    (tmp_path / "a.h5").write_bytes(gzip.decompress((Path(__file__).parent / "frozen/0.1.h5.gz").read_bytes()))
    file = read_features(tmp_path / "a.h5")
    assert (file.encoder, file.tile_um, file.tile_side, file.size) == ("tiny", 16, 64, (512, 384))
    assert (
        file.features().shape == (8, 32)
        and file.digest.startswith("sha256:")
        and file.provenance.slide.path.endswith("a.svs")
    )
    assert file.coords().tolist() == [[x, y] for y in (128, 192) for x in (128, 192, 256, 320)]


@pytest.mark.parametrize(
    ("datasets", "cause"),
    [
        ({"coords": GRID}, "no dataset called"),
        ({"features": FEATURES[0]}, "a row of numbers"),
        ({"features": FEATURES, "coords": GRID[:2]}, "6 rows"),
        ({"features": FEATURES * np.nan}, "NaN"),
    ],
)
def test_a_file_that_cannot_be_used_names_the_cause(tmp_path, datasets, cause):
    with pytest.raises(InputError, match=cause):
        read_features(write(tmp_path / "a.h5", **datasets)).features()


def test_so_does_one_that_is_missing_or_cut_short(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        read_features(tmp_path / "a.h5")
    (tmp_path / "b.h5").write_bytes(write(tmp_path / "a.h5", features=FEATURES).read_bytes()[:500])
    with pytest.raises(InputError, match="truncated"):
        read_features(tmp_path / "b.h5")
