"""Files for the page, and names that would do harm if taken for markup, a formula or a property of every object."""

import numpy as np

from tests.serving import encode
from tests.synthetic import make_mosaic, make_tile

TUMOR = encode(make_tile("tumor"))
STROMA = encode(make_tile("stroma"))
NOISE_PIXELS = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
NOISE = encode(NOISE_PIXELS)
NOTES = b"some text that is no image"

ODD_CLASSES = ["<img src=x onerror=alert(1)>", "__proto__", '=1+1,"two"', "7"]
ODD_FILES = ["<script>alert(1)</script>.png", '=HYPERLINK("x").png', ' @sum,"a".png', "größe 腫瘍.png", "-1\n2.png"]


def region(*rows):
    """A PNG of whole tiles. Each row is a string of class names."""
    return encode(make_mosaic([row.split() for row in rows]))


def part_unread():
    """Three windows of tumor, and one of noise."""
    return np.hstack([make_mosaic([["tumor"] * 3]), NOISE_PIXELS])
