import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from histovote.slides.tiling import grid
from histovote.slides.tissue import Tissue, tissue_mask
from tests.slides.makers import reduce

GLASSES = [(243, 243, 243), (255, 255, 255), (240, 230, 238), (200, 200, 210), (245, 244, 228)]


def glass(colour):
    """2.4 mm of dusty, unevenly lit glass at 2 mpp."""
    rng = np.random.default_rng(0)
    light = np.linspace(1, 0.95, 1200)[:, None, None] * colour + rng.normal(0, 1.5, (1200, 1200, 3))
    for y, x in rng.integers(0, 1200, (150, 2)):
        light[y : y + 3, x : x + 3] = 120
    return light


def mask_of(light):
    overview = reduce(light.clip(0, 255).astype(np.uint8), 4)
    return tissue_mask(overview, 8.0, np.zeros(overview.shape[:2], bool))


@pytest.mark.parametrize("colour", GLASSES)
def test_dusty_glass_is_no_tissue(colour):
    assert mask_of(glass(colour)).mean() < 0.002


@pytest.mark.parametrize("colour", GLASSES)
@pytest.mark.parametrize("cell_um", [60, 160])
def test_fat_is_kept_whole(colour, cell_um):
    membranes, side = Image.new("1", (1200, 1200)), cell_um // 2
    for y, x in np.ndindex(480 // side, 480 // side):
        left, top = 300 + x * side + y % 2 * side // 2, 300 + y * side
        ImageDraw.Draw(membranes).rectangle((left, top, left + side, top + side), outline=1)
    light = glass(colour)
    light[np.asarray(membranes)] *= (0.88, 0.78, 0.87)
    mask = mask_of(light)
    assert mask[77:193, 87:193].all()
    assert mask[:60].mean() < 0.01


@pytest.mark.parametrize("colour", GLASSES)
def test_pale_even_tissue_is_kept(colour):
    light = glass(colour)
    light[400:800, 400:800] *= (0.99, 0.945, 0.985)
    assert mask_of(light)[102:198, 102:198].all()


@pytest.mark.parametrize("fill", [0, 255])
def test_what_a_scanner_skipped_does_not_make_glass_look_like_tissue(fill):
    light = glass((240, 230, 238))
    light[:800] = fill
    assert mask_of(light).mean() < 0.01


@pytest.mark.parametrize(
    ("green", "columns", "kept"), [(120, 4, False), (120, 5, True), (220, 2, False), (220, 3, True)]
)
def test_a_tile_needs_half_as_much_pale_tissue_as_dense(green, columns, kept):
    mask = np.tile(np.arange(10) < columns, (10, 1))
    tissue = Tissue(np.full((10, 10, 3), green, np.uint8), mask, ~mask, (160, 160))
    assert tissue.fills(grid(tissue.size, (160, 160)), 0.5).tolist() == [kept]


@given(st.tuples(st.integers(16, 900), st.integers(16, 900)), st.tuples(st.integers(20, 200), st.integers(20, 200)))
def test_tiles_lie_inside_the_slide_and_overlap_only_at_its_edges(size, field):
    boxes = grid(size, field)
    assert (boxes[:, 2:] == field).all()
    assert (boxes[:, :2] >= 0).all()
    assert (boxes[:, :2] + field <= size).all()
    covered = np.zeros(size, int)
    for x, y, width, height in boxes:
        covered[x : x + width, y : y + height] += 1
    assert covered[: max(size[0] - field[0], 0), : max(size[1] - field[1], 0)].max(initial=0) <= 1
    if size[0] >= field[0] and size[1] >= field[1]:
        assert covered[: size[0] - field[0] // 2, : size[1] - field[1] // 2].all()


@pytest.mark.parametrize("colour", GLASSES)
@pytest.mark.parametrize(("width", "through"), [(8, 0.25), (20, 0.55), (14, 0.9)])
def test_bubbles_and_coverslip_edges_are_no_tissue(colour, width, through):
    marks = Image.new("1", (1200, 1200))
    draw = ImageDraw.Draw(marks)
    draw.ellipse((600, 600, 1000, 950), outline=1, width=width)
    draw.ellipse((200, 700, 300, 800), outline=1, width=width)
    draw.line((0, 1100, 1200, 1080), 1, width)
    draw.line((280, 0, 300, 500), 1, width)
    light = glass(colour)
    light[np.asarray(marks)] *= through
    light[100:400, 100:400] *= (0.8, 0.5, 0.75)
    light[200:215, 600:1000] *= (0.9, 0.7, 0.85)
    mask = mask_of(light)
    assert mask[26:99, 26:99].all() and mask[50:53, 151:249].all()
    assert mask[110:].mean() < 0.003
