"""The class map: the slide beside its classes, with a legend."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from histovote.arrays import Flags, Indices
from histovote.imaging.resample import resize
from histovote.slides.colours import REJECTED, Colour, class_colours
from histovote.slides.slide import Slide
from histovote.slides.sources import Box
from histovote.slides.summary import Findings
from histovote.slides.tissue import Tissue

_PANEL = 1200
_GAP = 24
_HEAD = 96
_LEGEND = 460
_LINE = 36
_LOCATOR = 240
_OPACITY = 0.62
_INK, _FAINT, _RULE = (25, 25, 25), (105, 105, 105), (190, 190, 190)


@dataclass(frozen=True, eq=False)
class Labels:
    boxes: Indices
    labels: Indices
    """-1 for a rejected tile."""
    uncertain: Flags


def draw_map(slide: Slide, tissue: Tissue, tiles: Labels, findings: Findings, title: str, model: str) -> Image.Image:
    frame = _frame(tiles.boxes, slide.size)
    plain = _panel(slide, tissue, frame)
    colours = class_colours(len(findings.classes))
    painted = _paint(plain, frame, tiles, colours)
    legend = _legend(findings, colours, _locator(tissue, frame) if frame[2:] != slide.size else None)

    # The panels lie side by side, or one above the other for a wide slide.
    step = (plain.width + _GAP, 0) if plain.width < 1.3 * plain.height else (0, plain.height + _GAP)
    right, bottom = _GAP + step[0] + plain.width, _HEAD + max(step[1] + plain.height, legend.height)
    page = Image.new("RGB", (right + _LEGEND + 2 * _GAP, bottom + _GAP), "white")
    draw = ImageDraw.Draw(page)
    draw.text((_GAP, 16), _fit(title, 30, page.width - 2 * _GAP), _INK, _font(30))
    draw.text((_GAP, 56), f"{model}. For research, not diagnosis.", _FAINT, _font(20))
    _draw_scale(plain, frame[2] * slide.mpp[0] / plain.width)
    for number, panel in enumerate((plain, painted)):
        page.paste(ImageOps.expand(panel, 1, _RULE), (_GAP + number * step[0] - 1, _HEAD + number * step[1] - 1))
    page.paste(legend, (right + _GAP, _HEAD))
    return page


def _frame(boxes: Indices, size: tuple[int, int]) -> Box:
    """The part of the slide to show: all of it, unless that would leave the scanned tiles a small patch."""
    if len(boxes):
        start, end = boxes[:, :2].min(0), (boxes[:, :2] + boxes[:, 2:]).max(0)
        margin = max((end - start).max() // 20, 2 * boxes[0, 2])
        start, end = np.maximum(start - margin, 0), np.minimum(end + margin, size)
        if (end - start).max() < 0.7 * max(size):
            return int(start[0]), int(start[1]), int(end[0] - start[0]), int(end[1] - start[1])
    return 0, 0, *size


def _panel(slide: Slide, tissue: Tissue, frame: Box) -> Image.Image:
    downsample = max(frame[2:]) / _PANEL
    scale = np.divide(tissue.overview.shape[1::-1], slide.size)
    left, top, width, height = np.rint(np.multiply(frame, np.tile(scale, 2))).astype(int)
    if max(width, height) >= 0.75 * _PANEL and min(width, height):
        pixels = tissue.overview[top : top + height, left : left + width]
    else:
        pixels = slide.view(frame, max(1.0, downsample))
    return Image.fromarray(resize(pixels, max(1, round(frame[3] / downsample)), max(1, round(frame[2] / downsample))))


def _paint(plain: Image.Image, frame: Box, tiles: Labels, colours: list[Colour]) -> Image.Image:
    """Colours over a grey copy, since over pink they would not be the legend's."""
    scale = np.tile(np.divide(plain.size, frame[2:]), 2)
    corners = np.hstack([tiles.boxes[:, :2], tiles.boxes[:, :2] + tiles.boxes[:, 2:]]) - np.tile(frame[:2], 2)
    # 0 is unscanned, then come the classes, then rejected.
    codes = np.where(tiles.labels < 0, len(colours), tiles.labels) + 1
    index, unsure = np.zeros(plain.size[::-1], np.intp), np.zeros(plain.size[::-1], bool)
    places = np.rint(corners * scale).astype(int).tolist()
    for (left, top, right, bottom), code, doubt in zip(places, codes.tolist(), tiles.uncertain.tolist(), strict=True):
        index[top:bottom, left:right], unsure[top:bottom, left:right] = code, doubt
    grey = plain.convert("L").point(lambda level: 90 + level * 165 // 255).convert("RGB")
    paint = Image.fromarray(np.array([(0, 0, 0), *colours, REJECTED], np.uint8)[index])
    opacity = np.where(unsure & _stripes(index.shape), 0, index > 0) * round(255 * _OPACITY)
    return Image.composite(paint, grey, Image.fromarray(opacity.astype(np.uint8)))


def _stripes(shape: tuple[int, ...]) -> Flags:
    stripes: Flags = np.add.outer(np.arange(shape[0], dtype=np.int16), np.arange(shape[1], dtype=np.int16)) % 8 < 3
    return stripes


def _legend(findings: Findings, colours: list[Colour], locator: Image.Image | None) -> Image.Image:
    height = (len(colours) + 5) * _LINE + (locator.height + _GAP if locator else 0)
    legend = Image.new("RGB", (_LEGEND, height), "white")
    draw = ImageDraw.Draw(legend)

    def row(line: float, name: str, area: str, share: str, swatch: Colour | None = None, ink: Colour = _INK) -> None:
        y = round(line * _LINE)
        if swatch:
            legend.paste(
                Image.blend(Image.new("RGB", (26, 26), (205,) * 3), Image.new("RGB", (26, 26), swatch), _OPACITY),
                (0, y),
            )
        draw.text((38 if swatch else 0, y + 20), _fit(name, 21, 225), ink, _font(21), "ls")
        draw.text((_LEGEND - 90, y + 20), area, ink, _font(21), "rs")
        draw.text((_LEGEND - 2, y + 20), share, ink, _font(21), "rs")

    def share_row(line: float, name: str, share: float, swatch: Colour | None) -> None:
        row(line, name, f"{share * findings.area_mm2:,.{digits}f}", f"{share:.1%}", swatch, _INK if share else _FAINT)

    digits = 3 if findings.area_mm2 < 10 else 1
    row(0, "Class", "Area, sq mm", "Share", ink=_FAINT)
    for line, (colour, (name, found)) in enumerate(zip(colours, findings.classes.items(), strict=True), 1):
        share_row(line, name, found.share, colour)
    line = len(colours) + 1
    share_row(line, "rejected", findings.rejected_share, REJECTED)
    draw.line((0, (line + 1) * _LINE + 2, _LEGEND, (line + 1) * _LINE + 2), _RULE)
    row(
        line + 1.3,
        f"{findings.tiles:,} tiles" if findings.tiles else "No tissue",
        f"{findings.area_mm2:,.{digits}f}",
        "",
    )
    share_row(line + 2.3, "of which uncertain", findings.uncertain_share, _FAINT)
    legend.paste("white", (0, round((line + 2.3) * _LINE)), Image.fromarray(_stripes((26, 26))))
    if locator:
        legend.paste(locator, (0, height - locator.height))
    return legend


def _locator(tissue: Tissue, frame: Box) -> Image.Image:
    """The whole slide, with the part that is shown marked on it."""
    scale = _LOCATOR / max(tissue.size)
    width, height = (max(1, round(side * scale)) for side in tissue.size)
    locator = Image.fromarray(resize(tissue.overview, height, width)).copy()
    x, y, wide, tall = (side * scale for side in frame)
    ImageDraw.Draw(locator).rectangle((x, y, x + wide, y + tall), outline=_INK, width=2)
    return ImageOps.expand(locator, 1, _RULE)


def _draw_scale(panel: Image.Image, mpp: float) -> None:
    """A bar of a round length, up to a quarter of the panel's width."""
    lengths = [first * 10.0**power for power in range(-3, 6) for first in (1, 2, 5)]
    length = max((each for each in lengths if each / mpp <= panel.width / 4), default=lengths[0])
    draw, bottom, text = ImageDraw.Draw(panel), panel.height - 18, f"{length / 1000:g} mm"
    draw.rectangle((10, bottom - 40, 26 + max(length / mpp, _font(20).getlength(text)), bottom + 8), "white")
    draw.rectangle((18, bottom - 5, 18 + length / mpp, bottom), _INK)
    draw.text((18, bottom - 14), text, _INK, _font(20), "ls")


def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)


def _fit(text: str, size: int, width: int) -> str:
    text, font = " ".join(text.split()), _font(size)
    while font.getlength(text) > width:
        text = text[:-4] + "..."
    return text
