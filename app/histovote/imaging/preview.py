"""Images for people to look at."""

import imagecodecs
import numpy as np
from PIL import Image

from histovote.arrays import Pixels
from histovote.imaging.resample import resize

MAX_SIDE = 2048


def shrink(pixels: Pixels, side: int = MAX_SIDE) -> Image.Image:
    """The image in its own proportions, reduced if its longer side is over `side`."""
    height, width = pixels.shape[:2]
    scale = min(1, side / max(height, width))
    return Image.fromarray(resize(pixels, max(1, round(height * scale)), max(1, round(width * scale))))


def png_bytes(image: Image.Image) -> bytes:
    """Tissue has few repeats to search for, so runs alone compress it about as well, and far faster."""
    png = imagecodecs.PNG
    return bytes(imagecodecs.png_encode(np.asarray(image), level=1, filter=png.FILTER.UP, strategy=png.STRATEGY.RLE))
