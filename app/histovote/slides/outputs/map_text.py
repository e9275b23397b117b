"""Text on the class map."""

import unicodedata
from contextlib import suppress
from functools import cache

from PIL import ImageDraw, ImageFont

from histovote.colours import Colour

INK, FAINT, RULE = (25, 25, 25), (105, 105, 105), (190, 190, 190)


def draw_text(
    draw: ImageDraw.ImageDraw,
    place: tuple[float, float],
    text: str,
    size: int = 21,
    ink: Colour = INK,
    anchor: str = "ls",
    width: int = 1000,
) -> None:
    """One line, shortened to `width`. `place` is on its baseline."""
    text = " ".join(text.split())[:200]
    # Pillow's own font is the same everywhere, but has only ASCII.
    font = None if text.isascii() else _system_font(size)
    if font is None:
        letters = "".join(char for char in unicodedata.normalize("NFKD", text) if not unicodedata.combining(char))
        text = letters.encode("ascii", "replace").decode()
    face = font or ImageFont.load_default(size)
    while len(text) > 3 and face.getlength(text) > width:
        text = text[:-4] + "..."
    draw.text(place, text, ink, face, anchor)


@cache
def _system_font(size: int) -> ImageFont.FreeTypeFont | None:
    for name in ("Arial Unicode.ttf", "DejaVuSans.ttf", "LiberationSans-Regular.ttf", "arial.ttf"):
        with suppress(OSError):
            return ImageFont.truetype(name, size)
    return None
