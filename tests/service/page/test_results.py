"""What the page shows of an image."""

import csv
import io
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from histovote.cli.result_lines import csv_lines
from histovote.colours import class_colours
from histovote.model.explain import RAMP
from histovote.model.ood import WRONG_SCALE
from tests.service.page.samples import NOISE, NOTES, ODD_CLASSES, ODD_FILES, TUMOR, part_unread, region
from tests.serving import encode, wait_for
from tests.synthetic import CLASSES, make_mosaic, make_tile


def assert_overlay_shows(user, values):
    """At the middle of every cell, the overlay has the ramp's colour for that cell's value."""
    points = [((x + 0.5) / values.shape[1], (y + 0.5) / len(values)) for y, x in np.ndindex(values.shape)]
    expected = RAMP[np.rint(values.ravel() * 255).astype(int)].astype(int)
    wait_for(lambda: abs(np.array(user.painted(*points))[:, :3] - expected).mean() < 3)


def test_a_tiff_shows_its_picture_verdict_votes_and_evidence(user, model):
    tile = make_tile("stroma")
    user.add({"a.tif": encode(tile, "TIFF")})
    expect(user.cells.locator("img")).to_have_js_property("naturalWidth", 64)
    expect(user.detail.get_by_role("heading")).to_have_text("stroma")
    expect(user.detail).to_contain_text("no other class is plausible. All 3 members agree.")
    expect(user.detail).to_contain_text("0.5 µm per pixel was assumed")
    expect(user.page.get_by_text("1 image gives no scale, so 0.5 µm per pixel was assumed.")).to_be_visible()
    expect(user.detail).to_contain_text("the product rule multiplies their probabilities")
    expect(user.detail.get_by_role("columnheader")).to_have_text(["Class", "Fused", "small", "medium", "large"])
    expect(user.detail.get_by_role("row").nth(1).locator("mark")).to_have_count(3)
    shown = user.detail.get_by_role("img", name="The image").evaluate(
        "canvas => [...canvas.getContext('2d').getImageData(0, 0, 64, 64).data]"
    )
    assert np.array_equal(np.reshape(shown, (64, 64, 4))[..., :3], tile)
    assert_overlay_shows(user, model.explain(tile).fused)


def test_a_larger_image_shows_its_class_map_composition_and_any_evidence(user, model):
    image = make_mosaic([["tumor", "tumor", "stroma"], ["lympho", "tumor", "stroma"]])
    user.add({"region.png": encode(image)})
    expect(user.detail).to_contain_text("By area: 50% tumor, 33% stroma, and 17% lympho.")
    expect(user.detail.get_by_role("table", name="Composition").get_by_role("row")).to_have_count(4)
    tumor, stroma, lympho, _ = ((*colour, 255) for colour in class_colours(4))
    corners = (0.1, 0.1), (0.9, 0.1), (0.1, 0.9)
    assert user.painted(*corners) == [tumor, stroma, lympho]
    user.choose("Class", "lympho")
    assert [colour[3] for colour in user.painted(*corners)] == [0, 0, 255]

    user.choose("Overlay", "evidence")
    assert_overlay_shows(user, model.explain(image, label="lympho").fused)
    user.choose("Class", "stroma")
    user.choose("Member", "large")
    assert_overlay_shows(user, model.explain(image, label="stroma").members["large"])
    boxes = [canvas.bounding_box() for canvas in user.page.locator(".overlay canvas").all()]
    assert boxes[0] == boxes[1]
    assert boxes[0]["width"] / boxes[0]["height"] == pytest.approx(1.5, abs=0.02)


def test_a_region_is_described_in_words_that_are_true_of_it(user):
    files = {
        "1.png": encode(part_unread()),
        "2.png": region(*["stroma " * 5] * 4, "stroma stroma stroma stroma tumor"),
        "3.png": region("empty empty tumor"),
    }
    user.add(files)
    expect(user.cells).to_contain_text(["25% of its tissue could not be read.", "Mixed", "Confident"])
    expected = [
        ("Most likely tumor", "25% of its tissue could not be read."),
        ("More than one kind of tissue", "By area: 96% stroma and 4% tumor."),
        ("tumor", "No window is confident of another tissue. By area: 67% empty and 33% tumor."),
    ]
    for cell, (heading, words) in zip(user.cells.all(), expected, strict=True):
        cell.click()
        expect(user.detail.get_by_role("heading")).to_have_text(re.compile(f"^{heading}"))
        expect(user.detail).to_contain_text(words)
        expect(user.detail).not_to_contain_text("no other class is plausible")


def test_a_doubt_about_the_scale_and_an_abstention_are_shown_as_the_service_gives_them(user, site):
    answer = site.client.post("/api/v1/predict?grid=true", content=TUMOR).json()
    answer["results"][0] |= {"verdict": "uncertain", "reason": WRONG_SCALE}
    answer["results"][0]["members"]["large"]["abstained"] = True
    answer["results"][0]["members"]["small"]["probabilities"] = dict.fromkeys(CLASSES, 0.25)
    user.page.route("**/predict*", lambda route: route.fulfill(json=answer))
    user.add({"a.png": TUMOR})
    expect(user.cells).to_contain_text(["does not look like the scale that was assumed"])
    expect(user.detail).to_contain_text(WRONG_SCALE)
    expect(user.detail).not_to_contain_text("no other class is plausible")
    expect(user.detail).to_contain_text("large has no opinion")
    expect(user.detail).not_to_contain_text("small has no opinion")


def test_a_label_that_won_by_window_is_not_said_to_have_had_no_vote(user, site):
    answer = site.client.post("/api/v1/predict?grid=true&fusion=majority", content=encode(make_tile(size=96))).json()
    for vote in answer["results"][0]["members"].values():
        vote["label"] = "stroma"
    user.page.route("**/predict*", lambda route: route.fulfill(json=answer))
    user.add({"a.png": TUMOR})
    expect(user.detail).to_contain_text("It leads window by window")
    expect(user.detail).not_to_contain_text("0 of 3")


def test_a_window_is_outlined_and_answered_by_pointer_or_keyboard(user, site):
    image = encode(part_unread())
    answer = site.client.post("/api/v1/predict?grid=true", content=image).json()
    answer["results"][0]["grid"]["windows"][1] |= {"verdict": "uncertain", "plausible": ["tumor", "lympho"]}
    user.page.route("**/predict*", lambda route: route.fulfill(json=answer))
    user.add({"a.png": image})
    line, outlines = user.detail.locator(".pointed"), user.page.locator(".outline")
    expect(line).to_contain_text("Point at a window")
    for picture, outline in zip(user.detail.get_by_role("application").all(), outlines.all(), strict=True):
        picture.hover(position={"x": picture.bounding_box()["width"] - 5, "y": 5})
        expect(line).to_have_text(f"This window: rejected. {answer['results'][0]['grid']['windows'][3]['reason']}")
        box, whole = outline.bounding_box(), picture.bounding_box()
        assert [box["x"] - whole["x"], box["width"]] == pytest.approx(
            [0.75 * whole["width"], whole["width"] / 4], abs=1
        )
    user.page.mouse.move(0, 0)
    expect(line).to_contain_text("Point at a window")
    expect(outlines.first).to_be_hidden()
    user.choose("Overlay", "evidence")
    picture.focus()
    expect(line).to_have_text("This window: tumor, >99%, confident.")
    picture.press("ArrowRight")
    expect(line).to_contain_text("uncertain, but could be lympho")


def test_errors_and_rejections_stand_beside_their_files(user):
    user.add({"a.png": TUMOR, "b.txt": NOTES, "c.png": bytes(3 * 2**20), "d.png": b"", "e.png": NOISE})
    causes = ["Confident", "not an image", "over this service's limit of 2 MB", "empty", "Rejected"]
    expect(user.cells).to_contain_text(causes)
    user.cells.last.click()
    expect(user.detail).to_contain_text("No class is given.")
    expect(user.detail.get_by_role("img", name="The image")).to_be_visible()
    expect(user.detail.get_by_role("table")).to_have_count(0)
    expect(user.detail.get_by_role("img", name="The overlay")).to_have_count(0)
    user.page.get_by_role("button", name="Failed 3").click()
    assert user.names() == ["b.txt", "c.png", "d.png"]


def test_the_least_certain_come_first_and_classes_filter(user, model):
    tumor, stroma = make_tile("tumor"), make_tile("stroma")
    tiles = {f"{cut}.png": encode(np.hstack([tumor[:, :cut], stroma[:, cut:]])) for cut in range(0, 65, 8)}
    results = dict(zip(tiles, model.predict(list(tiles.values())), strict=True))
    user.add(tiles)
    assert user.names() == list(tiles)
    user.choose("Sort", "doubt")
    sureness = [max(results[name].probabilities.values()) for name in user.names() if results[name].label]
    assert sureness == sorted(sureness)
    assert sureness[0] < sureness[-1]
    user.filter_class("stroma")
    assert set(user.names()) == {name for name, result in results.items() if result.label == "stroma"}


def test_odd_names_stay_text_and_the_csv_is_the_commands(user, site):
    contents = [TUMOR, encode(make_mosaic([["stroma", "lympho"]])), NOTES, NOISE, encode(make_tile("stroma"))]
    files = dict(zip(ODD_FILES, contents, strict=True))
    user.choose("Model", "odd")
    expect(user.page.locator("#model-brief .chip")).to_have_text(ODD_CLASSES)
    user.add(files)
    assert sorted(user.names()) == sorted(files)
    for name, label in ((ODD_FILES[0], ODD_CLASSES[0]), (ODD_FILES[4], ODD_CLASSES[1])):
        user.cells.nth(user.names().index(name)).click()
        expect(user.detail.get_by_role("heading")).to_have_text(label)
        expect(user.detail.get_by_label("Evidence for")).to_have_value(label)
        wait_for(lambda: user.painted((0.5, 0.5))[0][3])
    assert user.page.locator("img[src=x], body script").count() == 0

    names = user.names()
    with site.registry.load("odd", "cpu") as model:
        results = model.predict([files[name] for name in names])
    header, line = csv_lines(ODD_CLASSES, grid=False)
    lines = [line(result.model_copy(update={"source": name})) for name, result in zip(names, results, strict=True)]
    expected = list(csv.DictReader(io.StringIO("\r\n".join([header, *lines]), newline="")))

    def numbers(row):
        figures = ("prob_", "share_", "rejected_share")
        return {key: float(text) if text and key.startswith(figures) else text for key, text in row.items()}

    rows = user.download()
    assert list(rows[0]) == list(expected[0])
    assert [numbers(row) for row in rows] == [pytest.approx(numbers(row), abs=1e-4) for row in expected]
    assert {'\'=HYPERLINK("x").png', "größe 腫瘍.png"} < {row["source"] for row in rows}


def test_what_a_model_lacks_is_said(user):
    user.add({"a.png": TUMOR})
    user.choose("Model", "partial")
    user.choose("Member", "medium")
    expect(user.detail).to_contain_text("This member can't give a map.")
    user.choose("Model", "bare")
    expect(user.detail.get_by_role("heading")).to_have_text("Most likely tumor")
    expect(user.detail).to_contain_text("too few calibration tiles")
    expect(user.detail).to_contain_text("no fixed scale")
    expect(user.page.get_by_label("µm per pixel")).to_be_disabled()
    user.page.get_by_role("button", name="Model card").click()
    expect(user.page.get_by_role("dialog")).to_contain_text("histovote calibrate")


def test_a_narrow_screen_shows_the_gallery_or_one_image(user):
    user.page.set_viewport_size({"width": 340, "height": 640})

    def overflow():
        return user.page.evaluate("document.documentElement.scrollWidth - innerWidth")

    assert overflow() <= 0
    user.add({f"{'long' * 40}{number}.png": TUMOR for number in range(3)})
    expect(user.detail).to_be_hidden()
    assert overflow() <= 0
    user.cells.nth(1).click()
    expect(user.detail.get_by_role("img", name="The overlay")).to_be_visible()
    expect(user.cells).to_have_count(0)
    assert overflow() <= 0
    user.page.get_by_role("button", name="All images").click()
    expect(user.cells.nth(1)).to_be_focused()
