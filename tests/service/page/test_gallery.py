"""The list of images: filters, the CSV, and keeping the user's work and choices."""

import re

import pytest
from playwright.sync_api import expect

from tests.service.page.samples import NOISE, STROMA, TUMOR, region
from tests.serving import wait_for
from tests.synthetic import CLASSES

PREDICT = re.compile("/predict")


def test_the_csv_is_the_list_on_screen(user):
    user.add({"c.png": TUMOR, "d.png": STROMA})
    user.add({"a.png": TUMOR, "b.png": NOISE})
    expect(user.button("Download CSV")).to_have_text("Download CSV (4 images)")
    user.filter_class("tumor")
    user.choose("Sort", "name")
    expect(user.button("Download CSV")).to_have_text("Download CSV (2 images)")
    assert [row["source"] for row in user.download()] == user.names() == ["a.png", "c.png"]
    user.button("Rejected").click()
    expect(user.button("Download CSV")).to_be_disabled()
    user.choose("Show a class", "")
    (row,) = user.download()
    assert {row[column] for column in ["plausible", *(f"prob_{name}" for name in CLASSES)]} == {""}


def test_a_mixed_region_is_found_by_each_of_its_classes_and_headed_by_none(user):
    user.add({"most.png": region("tumor tumor tumor stroma"), "tie.png": region("stroma lympho"), "z.png": TUMOR})
    expect(user.cells.first).to_contain_text("By area: 75% tumor and 25% stroma.")
    expect(user.cells.nth(1)).to_contain_text("By area: 50% stroma and 50% lympho.")
    expect(user.cells.locator(".label")).to_have_count(1)
    for name, found in (("tumor", ["most.png", "z.png"]), ("stroma", ["most.png", "tie.png"]), ("lympho", ["tie.png"])):
        user.filter_class(name)
        assert user.names() == found
    expect(user.page.get_by_label("Show a class")).to_contain_text("stroma: 2 images")


def test_results_stay_unless_a_setting_really_changes(user):
    user.add({"a.png": TUMOR})
    asked = []
    user.page.on("request", lambda request: PREDICT.search(request.url) and asked.append(request.url))
    for text in ("abc", "0", "400"):
        user.set_scale(text)
        expect(user.page.get_by_role("alert")).to_contain_text("must be a number from 0.01 to 20")
    user.set_scale("")
    expect(user.page.get_by_role("alert")).to_have_count(0)

    user.page.route(re.compile("toy%402"), lambda route: route.abort(), times=1)
    user.choose("Version", "2")
    expect(user.page.get_by_role("alert")).to_contain_text("can't be reached")
    expect(user.page.get_by_label("Version", exact=True)).to_have_value("1")
    expect(user.cells).to_contain_text(["tumor"])
    user.settle()
    assert not asked
    user.button("Try again").click()
    expect(user.page.get_by_label("Version", exact=True)).to_have_value("2")


def test_choices_stay(user):
    user.add({"a.png": TUMOR, "b.png": STROMA, "c.png": TUMOR})
    user.choose("Fusion rule", "majority")
    user.settle()
    user.filter_class("tumor")
    user.choose("Sort", "name")
    user.button("Confident").click()
    user.cells.last.click()
    user.choose("Member", "large")
    for change in (lambda: user.choose("Version", "2"), lambda: user.set_scale("0.49")):
        with user.page.expect_response(re.compile(r"toy%402/predict\?fusion=majority")):
            change()
        user.settle()
        assert user.names() == ["a.png", "c.png"]
        expect(user.detail).to_contain_text("c.png")
        expect(user.page.get_by_label("Member")).to_have_value("large")

    user.add({"d.png": STROMA})
    expect(user.button("Confident")).to_have_attribute("aria-pressed", "true")
    expect(user.page.get_by_text("Showing 2 of 4 images, without d.png.")).to_be_visible()
    expect(user.detail.get_by_role("heading")).to_have_text("stroma")
    user.button("Show all").click()
    expect(user.cells).to_have_count(4)


def test_clear_can_be_undone_and_a_reload_asks_first(user):
    user.add({"a.png": TUMOR, "b.png": STROMA})
    user.button("Clear").dblclick()
    expect(user.page.get_by_role("heading", name="Drop H&E tiles")).to_be_visible()
    user.button("Undo: bring back 2 cleared images").click()
    expect(user.cells).to_contain_text(["tumor", "stroma"])
    with user.page.expect_event("dialog") as asked:
        user.page.evaluate("setTimeout(() => location.reload())")
    assert asked.value.type == "beforeunload"
    asked.value.dismiss()
    assert user.names() == ["a.png", "b.png"]


@pytest.mark.parametrize("images", [1, 3])
def test_back_on_a_phone_returns_to_the_gallery(user, images):
    user.page.set_viewport_size({"width": 390, "height": 800})
    user.add({f"{number}.png": TUMOR for number in range(images)})
    if images > 1:
        user.cells.last.click()
    expect(user.detail).to_be_visible()
    user.page.go_back()
    expect(user.detail).to_be_hidden()
    expect(user.cells).to_have_count(images)
    expect(user.cells.last).to_be_focused()


def test_a_file_added_to_a_long_list_comes_into_sight(user):
    user.add({f"{number}.png": TUMOR for number in range(610)})
    for order, name in (("added", "last.png"), ("name", "300a.png")):
        user.choose("Sort", order)
        user.add({name: STROMA})
        expect(user.cells.filter(has_text=name)).to_be_in_viewport()
        expect(user.detail).to_contain_text(name)
    user.cells.filter(has_text="300a.png").press("End")
    expect(user.cells.last).to_contain_text("last.png")
    user.page.keyboard.press("Home")
    assert user.names()[0] == "0.png"


def test_a_long_batch_shows_progress_stops_and_continues(user):
    held = []
    user.page.route(PREDICT, lambda route: held.append(route))
    user.pick({f"{number}.png": TUMOR for number in range(70)})
    wait_for(lambda: user.page.wait_for_timeout(20) or len(held) == 2)
    held[0].continue_()
    expect(user.page.get_by_text("20 of 70 images")).to_be_visible()
    expect(user.page.get_by_role("progressbar")).to_have_js_property("value", 20)
    user.button("Stop").dblclick()
    expect(user.button("Continue")).to_be_focused()
    user.page.keyboard.press("Enter")
    expect(user.button("Stop")).to_be_focused()
    user.page.keyboard.press("Enter")
    assert [row["status"] for row in user.download()].count("waiting") == 50
    user.page.unroute_all(behavior="ignoreErrors")
    user.button("Continue").press("Enter")
    expect(user.button("Confident 70")).to_be_visible()
    expect(user.button("Download CSV")).to_be_focused()


def test_results_outlast_a_change_that_fails_and_its_banner_goes(user):
    user.add({"a.png": TUMOR, "b.png": STROMA})
    user.page.route(re.compile("/api/"), lambda route: route.abort())
    user.choose("Fusion rule", "mean")
    expect(user.page.get_by_role("alert")).to_contain_text("can't be reached")
    expect(user.cells).to_contain_text(["tumor", "stroma"])
    user.sees("still those of the earlier settings: toy@1, with the product rule")
    user.page.unroute_all()
    user.button("Continue").click()
    expect(user.detail).to_contain_text("the mean rule")
    expect(user.page.get_by_role("alert")).to_have_count(0)

    user.page.route(re.compile("/csv"), lambda route: route.abort(), times=1)
    user.button("Download CSV").click()
    expect(user.page.get_by_role("alert")).to_contain_text("can't be reached")
    assert len(user.download()) == 2
    expect(user.page.get_by_role("alert")).to_have_count(0)


def test_clear_takes_the_filters_with_it(user):
    user.add({"a.png": TUMOR, "b.png": NOISE})
    user.button("Rejected").click()
    user.filter_class("tumor")
    user.button("Clear").click()
    user.add({"c.png": STROMA})
    assert user.names() == ["c.png"]


def test_the_class_map_has_every_class_after_the_evidence_which_opens_on_tissue(user):
    user.add({"a.png": region("empty empty empty", "empty tumor stroma")})
    user.choose("Overlay", "evidence")
    expect(user.page.get_by_label("Class", exact=True)).to_have_value(re.compile("tumor|stroma"))
    user.choose("Overlay", "classes")
    assert len({colour for colour in user.painted((0.1, 0.1), (0.5, 0.9), (0.9, 0.9)) if colour[3]}) == 3


def test_a_windows_answer_is_in_view_on_a_small_screen(user):
    user.page.set_viewport_size({"width": 1366, "height": 650})
    user.add({"a.png": region("tumor stroma", "lympho tumor", "stroma stroma")})
    for _ in ("side by side", "enlarged"):
        user.detail.get_by_role("application").first.hover(position={"x": 10, "y": 10})
        expect(user.detail.get_by_text("This window: tumor")).to_be_in_viewport(ratio=1)
        user.detail.locator(".enlarge").click()
