"""Painting an evidence map over its image."""

import numpy as np
from PIL import Image

from histovote.arrays import Floats, Pixels
from histovote.imaging.preview import shrink

# From dark blue to yellow, ever lighter, so that the order holds for colour-blind readers and in grey print.
_STOPS = np.array([(35, 25, 95), (45, 90, 150), (25, 155, 145), (115, 205, 75), (255, 235, 30)])

RAMP: Pixels = np.stack(
    [np.interp(np.linspace(0, 1, 256), np.linspace(0, 1, len(_STOPS)), channel) for channel in _STOPS.T], axis=1
).astype(np.uint8)
"""`[256,3]`: the colours from no evidence to the strongest."""

STRENGTH = 0.55

_PALER = [min(255, round(50 + 0.91 * level)) for level in range(256)]


def draw_overlay(pixels: Pixels, values: Floats) -> Image.Image:
    """Colours over a pale grey copy, since pink and purple would distort them."""
    grey = shrink(pixels).convert("L").point(_PALER)
    heat = Image.fromarray(np.rint(values * 255).astype(np.uint8)).resize(grey.size, Image.Resampling.BILINEAR)
    heat.putpalette(RAMP.tobytes())
    return Image.blend(grey.convert("RGB"), heat.convert("RGB"), STRENGTH)
