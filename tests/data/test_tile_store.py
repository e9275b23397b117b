import gc
import tracemalloc

import numpy as np
import pytest

from histovote.data.labelled import read_labelled
from histovote.data.tile_store import DiskArray, fingerprint, in_batches, store_tiles
from histovote.errors import InputError
from tests.synthetic import write_dataset

ROWS = np.arange(120, dtype=np.float32).reshape(20, 2, 3)


@pytest.mark.parametrize("index", [3, -1, slice(2, 9), slice(None, None, -3), [], [5, 6, 7, 2, 2], np.arange(20) > 9])
def test_rows_are_read_as_numpy_would(tmp_path, index):
    rows = DiskArray.write(tmp_path, np.array_split(ROWS, 3))
    np.testing.assert_array_equal(rows[index], ROWS[index], strict=True)
    np.testing.assert_array_equal(rows.view(slice(None, None, -1))[index], ROWS[::-1][index], strict=True)


def test_no_file_can_be_left_behind(tmp_path):
    def batches():
        yield ROWS
        assert not list(tmp_path.iterdir())
        yield ROWS[:, :1]

    with pytest.raises(ValueError, match="follows"):
        DiskArray.write(tmp_path, batches())


def test_a_view_outlives_its_array(tmp_path):
    view = DiskArray.write(tmp_path, [ROWS]).view([3, 1])
    gc.collect()
    np.testing.assert_array_equal(view[:], ROWS[[3, 1]])


def test_memory_does_not_hold_the_rows(tmp_path):
    tracemalloc.start()
    rows = DiskArray.write(tmp_path, (np.ones((1, 2**20), np.uint8) for _ in range(120)))
    assert sum(map(len, in_batches(rows))) == 120
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50 * 2**20


def test_every_unreadable_tile_is_listed(tmp_path):
    data = read_labelled(write_dataset(tmp_path / "tiles", per_class=20))
    data.paths[0].write_bytes(b"")
    data.paths[79].unlink()
    with pytest.raises(InputError, match="2 of 80") as caught:
        store_tiles(data, tmp_path, 32, None)
    assert all(str(data.paths[index]) in caught.value.message for index in (0, 79))
    assert list(tmp_path.iterdir()) == [tmp_path / "tiles"]


def test_fingerprint_follows_pixels_and_classes_but_not_order(tmp_path):
    data = read_labelled(write_dataset(tmp_path / "tiles", per_class=2))
    tiles, back = store_tiles(data, tmp_path, 32, None), np.arange(8)[::-1]
    assert tiles.shape == (8, 32, 32, 3)
    assert fingerprint(data.subset(back), tiles.view(back)) == fingerprint(data, tiles)
    assert fingerprint(data, tiles.view(back)) != fingerprint(data, tiles)
