"""Synthetic tiles that are not tissue, for the outlier probes to learn from.

They are mostly painted in a real tile's own colours, so that a probe must go by texture.
"""

import string
from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from histovote.arrays import Floats, Pixels
from histovote.calibration.ood.altered_tissue import clip_to_uint8


def _shapes(tile: Pixels, rng: Generator) -> Pixels:
    """Overlapping things with clean edges, as in photographs and diagrams."""
    side, colour = len(tile), _palette(tile, rng)
    image = Image.new("RGB", (side, side), colour())
    draw = ImageDraw.Draw(image)
    for _ in range(rng.integers(3, 40)):
        centre, reach = rng.uniform(0, side, 2), side * rng.uniform(0.08, 0.5, 2)
        box = [*(centre - reach), *(centre + reach)]
        match rng.integers(4):
            case 0:
                draw.rectangle(box, colour())
            case 1:
                draw.ellipse(box, colour())
            case 2:
                draw.polygon(rng.uniform(-side / 2, side * 1.5, 6).tolist(), colour())
            case _:
                draw.line(rng.uniform(-side / 2, side * 1.5, 4).tolist(), colour(), int(rng.integers(1, 8)))
    shading = 1 + rng.uniform(0, 0.2) * _smooth_noise(side, rng.uniform(1.2, 2.2), rng)
    return clip_to_uint8(np.asarray(image) * shading[..., None])


def _text(tile: Pixels, rng: Generator) -> Pixels:
    side, colour = len(tile), _palette(tile, rng)
    paper, ink = sorted([colour() for _ in range(8)], key=sum)[::-7]
    paper = paper if rng.random() < 0.5 else (250, 250, 250)
    image = Image.new("RGB", (2 * side, 2 * side), paper)
    size = max(6, round(side * rng.uniform(0.06, 0.25)))
    letters = list(string.ascii_lowercase * 3 + string.ascii_uppercase + string.digits + " " * 24)
    lines = ["".join(rng.choice(letters, 4 * side // size)) for _ in range(2 * side // size)]
    font = ImageFont.load_default(size)
    ImageDraw.Draw(image).multiline_text((0, 0), "\n".join(lines), ink, font, spacing=size * rng.uniform(0.1, 0.8))
    image = image.rotate(rng.choice([0, 0, 90, rng.uniform(-20, 20)]), Image.Resampling.BILINEAR)
    return np.asarray(image.crop((side // 2, side // 2, side // 2 + side, side // 2 + side)))


def _smooth(tile: Pixels, rng: Generator) -> Pixels:
    """Tissue far out of focus, or soft shading with a few strands, as in skin, sky and the fundus."""
    side = len(tile)
    image = Image.fromarray(tile).filter(ImageFilter.GaussianBlur(side * rng.uniform(0.03, 0.12)))
    if rng.random() < 0.5:
        draw = ImageDraw.Draw(image)
        shade = tuple((tile.mean((0, 1)) * rng.uniform(0.6, 0.9)).astype(int).tolist())
        for _ in range(rng.integers(1, 5)):
            heading = rng.uniform(0, 2 * np.pi) + rng.normal(0, 0.2, 24).cumsum()
            path = rng.uniform(0, side, 2) + side / 16 * np.stack([np.cos(heading), np.sin(heading)], 1).cumsum(0)
            draw.line(path.ravel().tolist(), shade, int(rng.integers(2, 9)), "curve")
        image = image.filter(ImageFilter.GaussianBlur(rng.uniform(1, 3)))
    return np.asarray(image)


def _pattern(tile: Pixels, rng: Generator) -> Pixels:
    """Noise, stripes and weaves."""
    side = len(tile)
    if rng.random() < 0.5:
        field = _smooth_noise(side, rng.uniform(0, 0.8), rng)
    else:
        places = np.mgrid[:side, :side].T
        waves = [np.sin(places @ rng.normal(0, 0.3, 2) + rng.uniform(0, 7)) for _ in range(rng.integers(1, 3))]
        field = np.tanh(rng.uniform(1, 5) * np.prod(waves, axis=0))
    colour = _palette(tile, rng)
    dark, light = np.array(sorted([colour() for _ in range(6)], key=sum)[::5])
    return clip_to_uint8((dark + light) / 2 + field[..., None] * (light - dark) / 2)


OUTLIERS: tuple[Callable[[Pixels, Generator], Pixels], ...] = (_shapes, _text, _smooth, _pattern)
"""Each kind gets a probe of its own."""


def _palette(tile: Pixels, rng: Generator) -> Callable[[], tuple[int, ...]]:
    colours = tile.reshape(-1, 3) if rng.random() < 0.7 else rng.integers(0, 256, (32, 3))
    return lambda: tuple(rng.choice(colours).tolist())


def _smooth_noise(side: int, slope: float, rng: Generator) -> Floats:
    """Noise of unit spread, whose amplitude falls as this power of the frequency."""
    frequency = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side))
    frequency[0, 0] = np.inf
    field = np.fft.irfft2(np.fft.rfft2(rng.standard_normal((side, side))) * frequency**-slope, (side, side))
    noise: Floats = (field / field.std()).astype(np.float32)
    return noise
