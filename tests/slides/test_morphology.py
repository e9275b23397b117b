import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import ndimage

from histovote.slides.tissue import dilate, erode


@given(arrays(np.uint8, array_shapes(min_dims=2, max_dims=2, max_side=20)), st.sampled_from([1, 3, 7, 13]))
def test_they_equal_scipys(image, side):
    assert np.array_equal(dilate(image, side), ndimage.maximum_filter(image, side, mode="nearest"))
    assert np.array_equal(erode(image, side), ndimage.minimum_filter(image, side, mode="nearest"))
