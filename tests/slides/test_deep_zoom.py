import io

import numpy as np
import pytest
from PIL import Image

from histovote.slides.deep_zoom import DeepZoom
from histovote.slides.readers.slide import Level, Slide

SIZE = 66_001, 35_003


def gradient(downsample, reads):
    """Red grows across the slide, and green down it."""
    width, height = (round(side / downsample) for side in SIZE)

    def read(box):
        reads.append(downsample)
        x, y = np.meshgrid(np.arange(box[2]) + box[0] + 0.5, np.arange(box[3]) + box[1] + 0.5)
        return np.dstack([x / width * 255, y / height * 255, 0 * x]).astype(np.uint8)

    return Level(width, height, downsample, read)


@pytest.mark.parametrize(("stored", "read_from"), [((1,), set()), ((1, 16), {16})])
def test_low_powers_show_the_right_place_and_never_read_the_whole_slide(stored, read_from):
    reads, small = [], gradient(32, [])
    slide = Slide([gradient(each, reads) for each in stored], (0, 0, *SIZE), (0.25, 0.25), 0)
    zoom = DeepZoom(slide, small.read((0, 0, small.width, small.height)))
    for level, column, row in [(7, 0, 0), (9, 1, 0), (10, 2, 1), (11, 3, 1)]:
        tile = np.asarray(Image.open(io.BytesIO(zoom.jpeg(level, column, row))))
        centre = np.maximum(np.multiply((column, row), 254) - 1, 0) + np.divide(tile.shape[1::-1], 2)
        assert tile.mean((0, 1))[:2] == pytest.approx(centre * 2 ** (17 - level) / SIZE * 255, abs=4)
    assert set(reads) == read_from
