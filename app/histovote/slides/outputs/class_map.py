"""The class map: the slide beside its classes, with a legend."""

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from histovote.arrays import Indices
from histovote.colours import OPACITY, REJECTED, Colour, class_colours
from histovote.imaging.resample import resize
from histovote.slides.outputs.areas import Areas, TileAnswers
from histovote.slides.outputs.map_legend import draw_legend, draw_locator, draw_scale, stripes
from histovote.slides.outputs.map_text import FAINT, RULE, draw_text
from histovote.slides.readers.pyramid import Box
from histovote.slides.readers.slide import Slide
from histovote.slides.tiling import Tiling, without_overlap
from histovote.slides.tissue import Tissue

_PANEL = 1200
_GAP = 24
_HEAD = 96


def draw_map(tiling: Tiling, answers: TileAnswers, areas: Areas, title: str, model: str) -> Image.Image:
    slide, tissue, boxes = tiling.slide, tiling.tissue, without_overlap(tiling.boxes)
    frame = _frame(boxes, slide.size)
    plain = _panel(slide, tissue, frame)
    colours = class_colours(len(areas.classes))
    painted = _paint(plain, frame, boxes, answers, colours)
    legend = draw_legend(areas, colours)
    locator = draw_locator(tissue, frame) if frame[2:] != slide.size else Image.new("RGB", (0, 0))

    # The panels lie side by side, or one above the other for a wide slide.
    step = (plain.width + _GAP, 0) if plain.width < 1.3 * plain.height else (0, plain.height + _GAP)
    right, bottom = _GAP + step[0] + plain.width, _HEAD + step[1] + plain.height
    height = max(bottom + 2 * _GAP + 8, _HEAD + legend.height + locator.height + _GAP)
    page = Image.new("RGB", (right + legend.width + 2 * _GAP, height), "white")
    for number, panel in enumerate((plain, painted)):
        page.paste(ImageOps.expand(panel, 1, RULE), (_GAP + number * step[0] - 1, _HEAD + number * step[1] - 1))
    page.paste(legend, (right + _GAP, _HEAD))
    page.paste(locator, (right + _GAP, _HEAD + legend.height))
    draw = ImageDraw.Draw(page)
    draw_text(draw, (_GAP, 44), title, 30, width=page.width - 2 * _GAP)
    draw_text(draw, (_GAP, 76), f"{model}. For research, not diagnosis.", ink=FAINT)
    draw_scale(draw, (_GAP, bottom + 14), frame[2] * slide.mpp[0] / plain.width)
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
    cols, rows = (max(1, round(side / downsample)) for side in frame[2:])
    if max(width, height) >= 0.75 * _PANEL and min(width, height):
        pixels = tissue.overview[top : top + height, left : left + width]
    else:
        pixels = slide.read(frame, (min(cols, frame[2]), min(rows, frame[3])))
    return Image.fromarray(resize(pixels, rows, cols))


def _paint(plain: Image.Image, frame: Box, boxes: Indices, tiles: TileAnswers, colours: list[Colour]) -> Image.Image:
    """Colours over a grey copy, since over pink they would not be the legend's."""
    scale = np.tile(np.divide(plain.size, frame[2:]), 2)
    corners = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]) - np.tile(frame[:2], 2)
    # 0 is unscanned, then come the classes, then rejected.
    codes = np.where(tiles.labels < 0, len(colours), tiles.labels) + 1
    index, uncertain_pixels = np.zeros(plain.size[::-1], np.intp), np.zeros(plain.size[::-1], bool)
    places = np.rint(corners * scale).astype(int).tolist()
    for (left, top, right, bottom), code, is_uncertain in zip(
        places, codes.tolist(), tiles.uncertain.tolist(), strict=True
    ):
        index[top:bottom, left:right], uncertain_pixels[top:bottom, left:right] = code, is_uncertain
    grey = plain.convert("L").point(lambda level: 90 + level * 165 // 255).convert("RGB")
    paint = Image.fromarray(np.array([(0, 0, 0), *colours, REJECTED], np.uint8)[index])
    opacity = np.where(uncertain_pixels & stripes(*index.shape), 0.3, index > 0) * (255 * OPACITY)
    return Image.composite(paint, grey, Image.fromarray(opacity.astype(np.uint8)))
