"""NumPy arrays."""

import numpy as np

from histovote.errors import InputError
from histovote.imaging import errors
from histovote.imaging.picture import MIN_SIDE, Header, check_size
from histovote.imaging.to_rgb import Samples, to_rgb


def read_header(array: Samples, max_pixels: int) -> Header:
    """Take `[H,W,C]` or `[C,H,W]`, alone or as a batch of one. No side is as short as C, so the two never clash."""
    samples = np.asarray(array[0] if array.ndim == 4 and len(array) == 1 else array)
    if samples.ndim == 2:
        raise errors.greyscale()
    if samples.ndim != 3:
        raise InputError(
            "bad_pixels",
            f"An array of shape {array.shape} is not one image of height, width and RGB. Pass several as a list.",
        )
    if samples.shape[0] < MIN_SIDE <= samples.shape[2]:
        samples = samples.transpose(1, 2, 0)
    height, width, channels = samples.shape
    check_size(height, width, max_pixels)
    errors.check_channels(channels)
    return Header(height, width, lambda: to_rgb(samples))
