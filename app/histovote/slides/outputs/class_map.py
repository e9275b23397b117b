"""The class map: the slide beside its classes, with a legend."""

import textwrap
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import shapely
from imagecodecs import PNG, png_encode
from PIL import Image, ImageDraw, ImageFont, ImageOps

from histovote.arrays import Flags, Indices, Pixels
from histovote.colours import OPACITY, REJECTED, Colour, class_colours
from histovote.imaging.resample import resize
from histovote.slides.outputs.files import Outline
from histovote.slides.outputs.summary import Areas, Summary
from histovote.slides.polygons import rasterise
from histovote.slides.readers.slide import Box, Slide
from histovote.slides.tissue import Tissue

INK, FAINT, RULE, WARNING = (25, 25, 25), (105, 105, 105), (190, 190, 190), (176, 32, 32)

_LINES = ("zone", "hotspot")
_PANEL, _GAP, _HEAD, _LOCATOR = 1200, 24, 96, 240
_WIDTH, _LINE, _SWATCH = 460, 36, (26, 26)
"""The legend's width, the height of its lines, and the size of its colours."""


def close_up(slide: Slide, tissue: Tissue, boxes: Indices) -> Pixels | None:
    """The part of the slide that the map shows, where the overview is too coarse for it."""
    frame = _frame(boxes, slide.size)
    if max(shape := _crop(tissue, frame).shape[:2]) >= 0.75 * _PANEL and min(shape):
        return None
    cols, rows = _panel_size(frame)
    return slide.read(frame, (min(cols, frame[2]), min(rows, frame[3])))


def draw_map(
    summary: Summary, tissue: Tissue, picture: Pixels | None, scanned: Indices, outlines: Sequence[Outline], title: str
) -> Image.Image:
    """`picture` is the `close_up` of the tiles that were `scanned`."""
    frame = _frame(scanned, tissue.size)
    plain = Image.fromarray(resize(_crop(tissue, frame) if picture is None else picture, *_panel_size(frame)[::-1]))
    colours = class_colours(len(summary.classes))
    painted = _paint(plain, frame, outlines)
    legend = draw_legend(summary, colours, [each for each in outlines if each.kind in _LINES])
    locator = draw_locator(tissue, frame) if frame[2:] != tissue.size else Image.new("RGB", (0, 0))

    # The panels lie side by side, or one above the other for a wide slide.
    step = (plain.width + _GAP, 0) if plain.width < 1.3 * plain.height else (0, plain.height + _GAP)
    right = _GAP + step[0] + plain.width
    warnings = [line for text in summary.warnings for line in textwrap.wrap(text, (right + _WIDTH) // 12)]
    head = _HEAD + 28 * len(warnings)
    bottom = head + step[1] + plain.height
    height = max(bottom + 2 * _GAP + 8, head + legend.height + locator.height + _GAP)
    page = Image.new("RGB", (right + legend.width + 2 * _GAP, height), "white")
    for number, panel in enumerate((plain, painted)):
        page.paste(ImageOps.expand(panel, 1, RULE), (_GAP + number * step[0] - 1, head + number * step[1] - 1))
    page.paste(legend, (right + _GAP, head))
    page.paste(locator, (right + _GAP, head + legend.height))
    draw = ImageDraw.Draw(page)
    draw_text(draw, (_GAP, 44), title, 30, width=page.width - 2 * _GAP)
    model = f"{summary.model.name}@{summary.model.version}, {summary.settings.fusion} rule"
    for number, line in enumerate(warnings, 1):
        draw_text(draw, (_GAP, 76 + 28 * number), line, ink=WARNING, width=page.width - 2 * _GAP)
    draw_text(draw, (_GAP, 76), f"{model}. For research, not diagnosis.", ink=FAINT)
    draw_scale(draw, (_GAP, bottom + 14), frame[2] * summary.geometry.mpp[0] / plain.width)
    return page


def save_map(picture: Image.Image, path: Path) -> None:
    """On tissue, one filter with run-length coding is the quickest, and nearly as small as any other choice."""
    path.write_bytes(png_encode(np.asarray(picture), 1, strategy=PNG.STRATEGY.RLE, filter=PNG.FILTER.UP))


def _frame(boxes: Indices, size: tuple[int, int]) -> Box:
    """The part of the slide to show: all of it, unless that would leave the scanned tiles a small patch."""
    if len(boxes):
        start, end = boxes[:, :2].min(0), (boxes[:, :2] + boxes[:, 2:]).max(0)
        margin = max((end - start).max() // 20, 2 * boxes[0, 2])
        start, end = np.maximum(start - margin, 0), np.minimum(end + margin, size)
        if (end - start).max() < 0.7 * max(size):
            return int(start[0]), int(start[1]), int(end[0] - start[0]), int(end[1] - start[1])
    return 0, 0, *size


def _panel_size(frame: Box) -> list[int]:
    return [max(1, round(side / (max(frame[2:]) / _PANEL))) for side in frame[2:]]


def _crop(tissue: Tissue, frame: Box) -> Pixels:
    scale = np.divide(tissue.overview.shape[1::-1], tissue.size)
    left, top, width, height = np.rint(np.multiply(frame, np.tile(scale, 2))).astype(int)
    return tissue.overview[top : top + height, left : left + width]


def _paint(plain: Image.Image, frame: Box, outlines: Sequence[Outline]) -> Image.Image:
    """Colours over a grey copy, since over pink they would not be the legend's."""
    scale, shape = np.divide(plain.size, frame[2:]), plain.size[::-1]
    areas = shapely.transform([each.area for each in outlines], lambda points: (points - frame[:2]) * scale)
    paint = np.zeros((*shape, 4), np.uint8)
    for colour, kind in dict.fromkeys((each.colour, each.kind) for each in outlines if each.kind not in _LINES):
        covered = rasterise(areas[[(each.colour, each.kind) == (colour, kind) for each in outlines]], shape)
        if kind == "uncertain":
            paint[covered & stripes(*shape), 3] //= 3
        else:
            np.copyto(
                paint.view("u4")[..., 0], np.array([*colour, round(255 * OPACITY)], "u1").view("u4"), where=covered
            )
    painted = plain.convert("L").point(lambda level: 90 + level * 165 // 255).convert("RGB")
    painted.paste(layer := Image.fromarray(paint), mask=layer)
    draw = ImageDraw.Draw(painted)
    for each, area in zip(outlines, areas, strict=True):
        for ring in shapely.get_rings(shapely.get_parts(area)) if each.kind in _LINES else ():
            draw.line(list(ring.coords), each.colour, 4, "curve")
    return painted


def stripes(height: int, width: int) -> Flags:
    """The gaps in an uncertain area's colour."""
    gaps: Flags = np.add.outer(np.arange(height, dtype=np.int16), np.arange(width, dtype=np.int16)) % 12 < 4
    return gaps


def draw_legend(areas: Areas, colours: list[Colour], lines: Sequence[Outline]) -> Image.Image:
    legend = Image.new("RGB", (_WIDTH, (len(colours) + len(lines) + 6) * _LINE), "white")
    draw = ImageDraw.Draw(legend)
    in_mm2 = ("{:,.3f}" if areas.area_mm2 < 10 else "{:,.1f}").format

    def row(line: int, left: int, name: str, area: str, share: str, ink: Colour) -> None:
        baseline = line * _LINE + 20
        draw_text(draw, (left, baseline), name, ink=ink, width=_WIDTH - 200)
        draw_text(draw, (_WIDTH - 90, baseline), area, ink=ink, anchor="rs")
        draw_text(draw, (_WIDTH - 2, baseline), share, ink=ink, anchor="rs")

    def entry(line: int, name: str, area: float, share: float | None, colour: Colour | None) -> None:
        if colour:
            grey = Image.new("RGB", _SWATCH, (205, 205, 205))
            legend.paste(Image.blend(grey, Image.new("RGB", _SWATCH, colour), OPACITY), (0, line * _LINE))
        row(line, 38, name, in_mm2(area), "" if share is None else f"{share:.1%}", INK if area else FAINT)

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
    for number, each in enumerate(lines, line + 4):
        draw.rectangle((1, number * _LINE, _SWATCH[0], number * _LINE + _SWATCH[1]), None, each.colour, 4)
        area, ratio = each.measurements.get("area_mm2"), each.measurements.get("ratio")
        row(number, 38, each.name, "" if area is None else in_mm2(area), "" if ratio is None else f"{ratio:.3g}", INK)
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
    text = " ".join(text.split())[:300]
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
