"""A slide for the page's tests, and what a person does with it there."""

import numpy as np
from playwright.sync_api import expect

from histovote.colours import class_colours
from tests.serving import wait_for
from tests.synthetic import CLASSES, TILE_SIZE, make_mosaic

COLOURS = dict(zip([*CLASSES, "epidermis"], class_colours(5), strict=True))
COLUMNS, MARGIN = 10, 2
ROWS = ["tumor", "tumor", "stroma", "stroma", "lympho", "epidermis", "epidermis", "epidermis"]


def slide_pixels():
    """A band of tiles for each of `ROWS`, amid glass. The model has no epidermis: it is stroma, turned upright."""
    bands = [
        make_mosaic([["stroma"]] * COLUMNS, seed=100_000 * row).transpose(1, 0, 2)
        if name == "epidermis"
        else make_mosaic([[name] * COLUMNS], seed=100_000 * row)
        for row, name in enumerate(ROWS)
    ]
    edge = MARGIN * TILE_SIZE
    return np.pad(np.vstack(bands), ((edge, edge), (edge, edge), (0, 0)), constant_values=243)


def teach_epidermis(server, id):
    """Label two rows of epidermis and one of stroma, as another user would."""
    rows = {5: "epidermis", 6: "epidermis", 2: "stroma"}
    labels = {row * COLUMNS + column: name for row, name in rows.items() for column in range(COLUMNS)}
    server.client.patch(f"/api/v1/slides/{id}/labels", json=labels).raise_for_status()


class SlideView:
    """Tiles are given by their column and row, and are found only while the whole slide is in view."""

    def __init__(self, page):
        self.page = page
        self.canvas = page.locator("#slide-canvas")
        self.keys = self.canvas.get_by_role("application")
        self.pointed = page.locator("#slide-pointed")
        self.areas = page.get_by_role("table", name="Areas")

    def wait_until_scanned(self):
        expect(self.page.locator("#slide-state")).to_have_text("Scanned")
        expect(self.page.get_by_label("Next tile to review")).to_be_enabled()
        expect(self.page.locator("#slide-scale")).to_be_visible()

    def paint_row(self, row):
        if self.page.get_by_role("button", name="Paint").get_attribute("aria-pressed") != "true":
            self.page.get_by_role("button", name="Paint").click()
        self.drag((0, row), (COLUMNS - 1, row))

    def wait_for_class(self, name, column, row, layer="map"):
        wait_for(lambda: self.colours(layer, column, row) == {COLOURS[name]}, 60)

    def place(self, column, row):
        """A tile's middle, on the page."""
        box = self.canvas.bounding_box()
        cells = np.array([COLUMNS, len(ROWS)]) + 2 * MARGIN
        screen = np.array([box["width"], box["height"]])
        offset = (np.array([column, row]) + MARGIN + 0.5 - cells / 2) * (screen / cells).min()
        return ([box["x"], box["y"]] + screen / 2 + offset).tolist()

    def point_at(self, column, row):
        self.page.mouse.move(*self.place(column, row))

    def drag(self, start, end):
        self.point_at(*start)
        self.page.mouse.down()
        self.point_at(*end)
        self.page.mouse.up()

    def pixels(self, layer, place, side=1):
        """`[side,side,4]` of the `tissue`, the `map` or the `marks`, round a place on the page."""
        read = """(canvas, [x, y, side]) => {
            const box = canvas.getBoundingClientRect();
            const [left, top] = [x - box.x - side / 2, y - box.y - side / 2];
            return [...canvas.getContext("2d").getImageData(left, top, side, side).data];
        }"""
        return np.reshape(self.canvas.locator(f".{layer}").evaluate(read, [*place, side]), (side, side, 4))

    def colours(self, layer, column, row):
        """The opaque colours in the middle of a tile. There are none where nothing is drawn."""
        pixels = self.pixels(layer, self.place(column, row), 6).reshape(-1, 4)
        return {tuple(pixel[:3]) for pixel in pixels.tolist() if pixel[3] == 255}

    def microns_a_pixel(self):
        """By the scale bar."""
        read = "bar => [bar.textContent, bar.getBoundingClientRect().width]"
        text, width = self.page.locator("#slide-scale").evaluate(read)
        return float(text.removesuffix(" µm")) / width
