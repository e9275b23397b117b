import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from histovote.errors import InputError, UsageError
from histovote.imaging.decode import Picture
from histovote.imaging.resample import resize
from histovote.imaging.windows import cut_windows, to_tile
from tests.imaging.writers import gap
from tests.synthetic import make_tile

REGION = make_tile("tumor", (300, 450))


def blank(height, width, mpp=None):
    return Picture(np.broadcast_to(np.uint8(200), (height, width, 3)), mpp)


@pytest.mark.parametrize(
    ("side", "mpp", "count"),
    [
        *[(150, None, 1), (150, 0.5, 1), (75, None, 1), (165, None, 1), (166, None, 2), (224, 0.5, 2)],
        *[(300, None, 2), (310, None, 2), (5000, None, 34), (300, 0.25, 1), (150, 0.99, 2), (5000, 1.0, 68)],
    ],
)
def test_windows_a_side(side, mpp, count):
    windows = cut_windows(blank(side, side), 150, 0.495, mpp)
    assert (windows.rows, windows.cols, len(windows)) == (count, count, count**2)


@pytest.mark.parametrize("mpp", [None, 0.5, 0.485])
def test_an_exact_multiple_gives_exactly_its_tiles(mpp):
    windows = cut_windows(Picture(REGION), 150, 0.495, mpp)
    expected = REGION.reshape(2, 150, 3, 150, 3).swapaxes(1, 2).reshape(6, 150, 150, 3)
    np.testing.assert_array_equal(windows.tiles(), expected)
    np.testing.assert_array_equal(windows.tiles(4, 99), expected[4:])
    assert windows.boxes[5].tolist() == [300, 150, 150, 150]


@pytest.mark.parametrize(
    ("in_file", "asked", "expected"),
    [(None, None, (0.5, "assumed")), (0.25, None, (0.25, "file")), (0.25, 1.0, (1.0, "request"))],
)
def test_the_request_outranks_the_file(in_file, asked, expected):
    windows = cut_windows(Picture(REGION, in_file), 150, 0.5, asked)
    assert (windows.mpp, windows.mpp_source) == expected


def test_a_finer_image_comes_back_to_the_models_scale():
    fine = cut_windows(Picture(resize(REGION, 600, 900), 0.25), 150, 0.5)
    assert gap(fine.tiles(), cut_windows(Picture(REGION), 150, 0.5).tiles()) < 2


def test_a_small_image_is_mirrored_and_never_stretched():
    windows = cut_windows(Picture(REGION[:100, :120]), 150, 0.5)
    (tile,) = windows.tiles()
    np.testing.assert_array_equal(tile[:100, :120], REGION[:100, :120])
    np.testing.assert_array_equal(tile[100:], tile[99:49:-1])
    assert windows.boxes.tolist() == [[0, 0, 120, 100]]


def test_a_card_without_a_scale_takes_the_whole_image():
    windows = cut_windows(Picture(REGION, 0.25), 64, None, 1.0)
    np.testing.assert_array_equal(windows.tiles(), resize(REGION, 64, 64)[None])
    np.testing.assert_array_equal(to_tile(Picture(REGION), 64, None), windows.tiles()[0])
    assert (windows.boxes.tolist(), windows.mpp, windows.mpp_source) == ([[0, 0, 450, 300]], None, "none")


def test_a_training_tile_is_the_middle():
    np.testing.assert_array_equal(to_tile(Picture(REGION), 150, 0.5), REGION[75:225, 150:300])


def test_resizing_does_not_alias():
    stripes = np.tile(np.array([0, 255], np.uint8)[None, :, None], (300, 150, 3))
    assert np.abs(resize(stripes, 100, 100)[:, 2:-2] - 127.5).max() < 8


@pytest.mark.parametrize(
    ("picture", "code"),
    [
        (blank(74, 500), "too_small"),
        (blank(150, 150, 0.01), "too_small"),
        (blank(150, 150, 8.0), "too_coarse"),
        (blank(150, 150, 1e300), "too_coarse"),
        (blank(7000, 7000, 2.0), "too_large"),
    ],
)
def test_a_hopeless_scale_is_refused(picture, code):
    with pytest.raises(InputError, match="mpp") as caught:
        cut_windows(picture, 150, 0.495)
    assert caught.value.code == code


@pytest.mark.parametrize("mpp", [0, -1, 1e-9, 72, float("nan"), float("inf")])
def test_an_absurd_request_is_wrong_usage(mpp):
    with pytest.raises(UsageError, match="micrometres per pixel"):
        cut_windows(Picture(REGION), 150, 0.5, mpp)


def test_enlarging_allocates_only_the_tiles_asked_for():
    tracemalloc.start()
    try:
        assert len(cut_windows(blank(2500, 2500, 2.0), 150, 0.5).tiles(0, 4)) == 4
        assert tracemalloc.get_traced_memory()[1] < 2 * 10**6
    finally:
        tracemalloc.stop()


@given(st.integers(200, 3000), st.integers(200, 3000), st.floats(0.2, 1.5))
def test_windows_stay_inside_and_leave_no_gaps(height, width, mpp):
    windows = cut_windows(blank(height, width), 150, 0.5, mpp)
    side = windows.field[0]
    assert side * mpp == pytest.approx(75, rel=0.031)
    assert (windows.boxes[:, :2] >= 0).all()
    assert (windows.boxes[:, :2] + windows.boxes[:, 2:] <= (width, height)).all()
    for starts, length in ((windows.tops, height), (windows.lefts, width)):
        assert all(0 < step <= side for step in np.diff(starts))
        assert starts[-1] + side - starts[0] >= length - 0.1 * side
    assert (windows.tiles(len(windows) - 1) == 200).all()
