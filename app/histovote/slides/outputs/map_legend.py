"""The class map's key: colours and areas, the scale bar, and where on the slide the map lies."""

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from histovote.arrays import Flags
from histovote.colours import OPACITY, REJECTED, Colour
from histovote.imaging.resample import resize
from histovote.slides.outputs.areas import Areas
from histovote.slides.outputs.map_text import FAINT, INK, RULE, draw_text
from histovote.slides.readers.pyramid import Box
from histovote.slides.tissue import Tissue

_WIDTH = 460
_LINE = 36
_SWATCH = (26, 26)
_LOCATOR = 240


def stripes(height: int, width: int) -> Flags:
    """The gaps in an uncertain tile's colour."""
    gaps: Flags = np.add.outer(np.arange(height, dtype=np.int16), np.arange(width, dtype=np.int16)) % 12 < 4
    return gaps


def draw_legend(areas: Areas, colours: list[Colour]) -> Image.Image:
    legend = Image.new("RGB", (_WIDTH, (len(colours) + 6) * _LINE), "white")
    draw = ImageDraw.Draw(legend)
    digits = 3 if areas.area_mm2 < 10 else 1

    def row(line: int, left: int, name: str, area: str, share: str, ink: Colour) -> None:
        baseline = line * _LINE + 20
        draw_text(draw, (left, baseline), name, ink=ink, width=_WIDTH - 200)
        draw_text(draw, (_WIDTH - 90, baseline), area, ink=ink, anchor="rs")
        draw_text(draw, (_WIDTH - 2, baseline), share, ink=ink, anchor="rs")

    def entry(line: int, name: str, area: float, share: float | None, colour: Colour | None) -> None:
        if colour:
            grey = Image.new("RGB", _SWATCH, (205, 205, 205))
            legend.paste(Image.blend(grey, Image.new("RGB", _SWATCH, colour), OPACITY), (0, line * _LINE))
        row(line, 38, name, f"{area:,.{digits}f}", "" if share is None else f"{share:.1%}", INK if area else FAINT)

    row(0, 0, "Class", "Area, sq mm", "Share", FAINT)
    for line, ((name, found), colour) in enumerate(zip(areas.classes.items(), colours, strict=True), 1):
        entry(line, name, found.area_mm2, found.share, colour)
    line = len(colours) + 1
    draw.line((0, line * _LINE - 5, _WIDTH, line * _LINE - 5), RULE)
    entry(line, "classified" if areas.tiles else "no tissue", areas.classified_mm2, None, None)
    entry(line + 1, "of which uncertain", areas.uncertain_share * areas.classified_mm2, areas.uncertain_share, FAINT)
    legend.paste("white", (0, (line + 1) * _LINE), Image.fromarray(stripes(*_SWATCH)))
    entry(line + 2, "rejected", areas.rejected_mm2, None, REJECTED)
    entry(line + 3, "pen ink, not scanned", areas.ink_mm2, None, None)
    return legend


def draw_locator(tissue: Tissue, frame: Box) -> Image.Image:
    """The whole slide, with the part that is shown marked on it."""
    scale = _LOCATOR / max(tissue.size)
    width, height = (max(1, round(side * scale)) for side in tissue.size)
    locator = Image.fromarray(resize(tissue.overview, height, width)).copy()
    x, y, wide, tall = (side * scale for side in frame)
    ImageDraw.Draw(locator).rectangle((x, y, x + wide, y + tall), outline=INK, width=2)
    return ImageOps.expand(locator, 1, RULE)


def draw_scale(draw: ImageDraw.ImageDraw, corner: tuple[int, int], mpp: float) -> None:
    """A bar of a round length, up to 250 pixels, with that length beside it."""
    lengths = [first * 10.0**power for power in range(-3, 7) for first in (1, 2, 5)]
    length = max((each for each in lengths if each / mpp <= 250), default=lengths[0])
    left, top = corner
    draw.rectangle((left, top + 8, left + length / mpp, top + 13), INK)
    draw_text(draw, (left + length / mpp + 10, top + 18), f"{length / 1000:g} mm")
