"""Slides on the page: adding, viewing and measuring them."""

import re

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from playwright.sync_api import expect

from tests.service.page.samples import region
from tests.service.page.slide_view import COLUMNS, MARGIN, ROWS, slide_pixels
from tests.serving import wait_for
from tests.slides.makers import feature, ring, write_geojson, write_ome, write_svs, write_tiff
from tests.synthetic import TILE_SIZE, make_mosaic

PHONE = {"width": 390, "height": 700}


@pytest.fixture
def user(visitor, workspace_site):
    return visitor.open(workspace_site.url)


@pytest.fixture
def view(user, slide_file):
    return user.add_slide(slide_file)


def test_the_map_fills_in_as_the_answers_come(user, workspace_site, slide_file):
    job = workspace_site.client.post("/api/v1/slides", files={"file": ("a.svs", slide_file.read_bytes())}).json()
    path = f"/api/v1/slides/{job['id']}"
    wait_for(lambda: workspace_site.client.get(path).json()["state"] == "done")
    job, answers = (workspace_site.client.get(path + end).json() for end in ("", "/answers"))
    # The scan is over too soon to be watched, so it is replayed with its first row alone.
    running = {"state": "running", "summary": None, "files": [], "progress": job["progress"] | {"done": COLUMNS}}
    first = {name: answers[name][:COLUMNS] for name in ("x", "y", "label", "verdict", "probability")}
    user.page.route(re.compile(rf"{path}\?"), lambda route: route.fulfill(json=job | running))
    user.page.route(re.compile("/answers"), lambda route: route.fulfill(json=answers | first | {"stop": COLUMNS}))
    user.page.goto(f"{workspace_site.url}/#slide/{job['id']}")
    view = user.view
    expect(view.areas).to_contain_text("Share so fartumor100%")
    expect(user.page.locator("#slide-state")).to_have_text(re.compile("Scanning: 1.%"))
    view.wait_for_class("tumor", 3, 0)
    assert not view.colours("map", 3, 4)
    user.page.unroute_all()
    view.wait_for_class("lympho", 3, 4)
    expect(view.areas).to_contain_text("mm²")


def test_the_viewer_pans_zooms_and_answers(user, view):
    page = user.page
    view.point_at(3, 4)
    expect(view.pointed).to_contain_text("This tile: lympho")
    view.point_at(-1, 0)
    expect(view.pointed).to_contain_text("Point at a tile")
    user.choose("Map of", "lympho")
    wait_for(lambda: not view.colours("map", 0, 0) and view.colours("map", 0, 4))

    whole, place = view.microns_a_pixel(), view.place(3, 4)
    assert whole == pytest.approx(0.5 * 64 / (view.place(1, 0)[0] - view.place(0, 0)[0]), rel=0.01)
    page.mouse.move(*place)
    wait_for(lambda: page.mouse.wheel(0, -250) or view.microns_a_pixel() == pytest.approx(0.5 / 4, rel=0.01))
    expect(view.pointed).to_contain_text("This tile: lympho")
    # The pointer's place is rounded, so the tile's middle may be a pixel or two off.
    crops = sliding_window_view(slide_pixels()[398:434, 334:370, 1], (32, 32)).reshape(25, -1)

    def likeness():
        shown = view.pixels("tissue", place, 128)[..., 1].reshape(32, 4, 32, 4).mean((1, 3)).ravel()
        return shown.std() and np.corrcoef(shown, crops)[0, 1:].max()

    wait_for(lambda: likeness() > 0.9)

    view.keys.press("0")
    view.keys.press("ArrowUp")
    expect(view.pointed).to_contain_text("This tile: stroma")
    user.button("Fit").click()
    view.drag((3, 0), (3, 4))
    view.point_at(4, 4)
    expect(view.pointed).to_contain_text("This tile: tumor")

    user.button("Fit").click()
    user.button("Paint").click()
    touch = page.context.new_cdp_session(page)
    for kind, gap in (("touchStart", 40), ("touchMove", 60), ("touchMove", 80), ("touchEnd", None)):
        fingers = [{"x": place[0] + side * gap, "y": place[1], "id": side + 1} for side in (-1, 1)] if gap else []
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})
    wait_for(lambda: view.microns_a_pixel() == pytest.approx(whole / 2, rel=0.02))
    expect(page.get_by_text("No labels yet.")).to_be_visible()


def test_uncertain_tiles_are_stepped_through_and_a_label_outlasts_an_outage(user, view):
    user.page.route(re.compile("/uncertain"), lambda route: route.fulfill(json={"tiles": [0, 4 * COLUMNS]}))
    for answer in ("tumor", "lympho"):
        user.page.get_by_label("Next tile to review").click()
        expect(view.pointed).to_contain_text(f"This tile: {answer}")
    expect(user.page.get_by_text("2 of 2")).to_be_visible()
    user.page.route(re.compile(r"slides/.*/labels"), lambda route: route.abort(), times=1)
    user.button("Label this tile").click()
    expect(user.page.get_by_role("alert")).to_contain_text("not saved yet")
    user.button("Try again").click()
    expect(user.page.get_by_text("1 label saved: 1 tumor.")).to_be_visible()
    expect(view.pointed).to_contain_text("It is labelled tumor.")

    assert len(user.save("CSV").read_text().splitlines()) == 1 + COLUMNS * len(ROWS)
    user.page.set_viewport_size({"width": 340, "height": 640})
    assert user.page.evaluate("document.documentElement.scrollWidth - innerWidth") <= 0
    user.button("Delete").click()
    user.button("Delete it, and keep its 1 label").click()
    expect(user.page.get_by_role("heading", name="Drop H&E tiles")).to_be_visible()
    expect(user.page.get_by_role("navigation", name="Slides")).to_be_hidden()
    user.add({"a.png": region("tumor")})
    user.button("All images").click()
    user.sees("1 label saved: 1 tumor.")


def test_a_scale_belongs_to_its_slide(user, slide_file, tmp_path):
    user.page.set_viewport_size(PHONE)
    user.set_scale("1")
    user.page.set_input_files("#files", write_svs(tmp_path / "<b>bare.svs", slide_pixels(), mpp=None))
    alert, field = user.page.get_by_role("alert"), user.page.get_by_label("This slide's µm per pixel")
    expect(alert).to_contain_text("states no scale")
    assert not re.search("mpp|`|--", alert.inner_text())
    expect(field).to_be_in_viewport(ratio=1)
    field.fill("20")
    field.press("Enter")
    user.view.wait_until_scanned()
    user.sees("0.5 µm per pixel, as you set it")
    areas = user.view.areas.inner_text()

    user.add_slide(slide_file)
    user.sees("pixels at 0.5 µm per pixel.")
    expect(field).to_have_value("")
    assert user.view.areas.inner_text() == areas
    user.button("<b>bare.svs").click()
    expect(field).to_have_value("0.5")


def test_a_broken_an_empty_and_a_blank_slide_each_say_what_to_do(user, slide_file, tmp_path):
    user.page.set_viewport_size(PHONE)
    blank = write_svs(tmp_path / "blank.svs", np.full((256, 256, 3), 243, np.uint8)).read_bytes()
    for name, data, cause in (
        ("empty.svs", b"", "The file is empty"),
        ("large.svs", bytes(6 * 2**20), "the service's limit is 5 MB"),
        ("a.mrxs", b"index", None),
        ("broken.svs", slide_file.read_bytes()[:3000], "corrupt, incomplete"),
        ("blank.svs", blank, "No tissue was found"),
    ):
        user.pick({name: data})
        said = user.page.get_by_role("alert") if cause else user.page.locator("#skipped")
        expect(said).to_contain_text(re.compile(cause or "several files"))
        expect(said).to_be_in_viewport(ratio=1)
        assert not re.search("mpp|`|--", said.inner_text())
        if cause:
            expect(said.get_by_role("button", name="Choose another file")).to_be_visible()
        if (dismiss := user.page.locator("#uploads").get_by_role("button", name="Dismiss")).is_visible():
            dismiss.click()
    user.button("Scan all of it").click()
    expect(user.page.get_by_text("mm² was classified")).to_be_visible()


def test_a_cancelled_scan_is_continued_in_place(user, workspace_site, slide_file):
    def add_and_cancel():
        job = workspace_site.client.post("/api/v1/slides?path=cohort/skin.svs").json()
        return (ended := workspace_site.client.post(f"/api/v1/slides/{job['id']}/cancel").json())["error"] and ended

    user.page.set_viewport_size(PHONE)
    user.page.goto(f"{workspace_site.url}/#slide/{wait_for(add_and_cancel)['id']}")
    expect(user.button("Continue the scan")).to_be_in_viewport()
    user.button("Continue the scan").click()
    user.view.wait_until_scanned()


def test_a_model_with_no_scale_asks_for_one(user, slide_file):
    user.choose("Model", "bare")
    user.sees("bare tells apart")
    user.page.set_input_files("#files", slide_file)
    user.page.get_by_label("The training tiles' µm per pixel").fill("0.5")
    user.page.keyboard.press("Enter")
    user.view.wait_until_scanned()


def test_a_tiff_with_a_pyramid_is_a_slide_and_one_without_is_an_image(user, tmp_path):
    pixels = np.pad(make_mosaic([["tumor"] * 2]), ((0, 192), (0, 5000 - 128), (0, 0)), constant_values=243)
    layout = {"tile": (256, 256), "compression": "zlib"}
    user.add_slide(write_tiff(tmp_path / "levels.tif", pixels, levels=(4,), **layout))
    user.add_slide(write_ome(tmp_path / "subs.ome.tif", pixels[:128]))
    user.page.set_input_files("#files", write_tiff(tmp_path / "flat.tif", pixels[:64], **layout))
    expect(user.cells).to_contain_text(["flat.tif"])


def test_a_slide_comes_from_the_servers_folder_or_a_region_and_the_list_has_pages(user, workspace_site):
    user.button("Slides on the server").click()
    user.button("cohort/").click()
    user.button("skin.svs").click()
    user.view.wait_until_scanned()
    user.button("Images", exact=True).click()
    user.set_scale("0.5")
    user.add({"region.png": region("tumor stroma", "lympho tumor")})
    user.button("Open as a slide").click()
    expect(user.page.get_by_role("heading", name="region.png")).to_be_visible()
    user.view.wait_until_scanned()

    for number in range(19):
        workspace_site.client.post("/api/v1/slides", files={"file": (f"{number}.svs", b"no slide")}).raise_for_status()
    user.sees("1 to 20 of 21")
    user.button("Next page").click()
    expect(user.page.locator("#slide-tabs").get_by_role("button")).to_have_text(["cohort/skin.svs"])


def test_a_slide_that_is_unlike_the_models_tissue_has_a_warning(user, workspace_site, view):
    """The synthetic model has no test of that, so the service's answer is given one."""

    def warn(route):
        route.fulfill(json=route.fetch().json() | {"warnings": ["most tiles are unlike this model's <b>tissue</b>"]})

    user.page.route(re.compile(r"slides/\w+\?"), warn)
    user.page.reload()
    expect(user.page.get_by_role("alert")).to_have_text("Most tiles are unlike this model's <b>tissue</b>.")
    expect(user.page.get_by_role("alert")).to_be_in_viewport()
    user.page.unroute_all(behavior="ignoreErrors")


def test_annotations_patients_ratios_zones_and_hotspots_are_set_and_measured(user, view, tmp_path):
    page, edge = user.page, MARGIN * TILE_SIZE
    page.get_by_label("Patient", exact=True).fill("P<1>")
    page.keyboard.press("Enter")
    user.button("Set ratios and zones").click()
    ratios = page.get_by_label("Ratios, one a line")
    ratios.fill("tsr=stroma/nothing")
    user.button("Measure").click()
    expect(user.dialog.get_by_role("alert")).to_contain_text("nothing")
    ratios.fill("tsr=stroma/(tumor+stroma)")
    page.get_by_label("Zones, one a line").fill("margin=tumor:-20..20")
    page.get_by_label("Hotspot's diameter").fill("100")
    user.button("Measure").click()
    expect(user.dialog.get_by_role("row", name="skin P<1>")).to_contain_text(re.compile(r"0\.[67]\d\d"))
    expect(user.dialog.get_by_role("alert")).to_have_count(0)
    (table := tmp_path / "patients.csv").write_text("slide,patient\nskin,007\n")
    user.dialog.locator("input[type=file]").set_input_files(table)
    user.button("Patients", exact=True).click()
    expect(user.dialog.get_by_role("rowheader")).to_have_text(["007"])
    assert "ratio_tsr" in user.save("Download cohort.patients.csv").read_text()
    user.button("Close").click()
    expect(page.get_by_label("Patient", exact=True)).to_have_value("007")
    parts = page.get_by_role("table", name="Annotations and zones")
    expect(parts).to_contain_text("margin")
    wait_for(lambda: any(view.pixels("marks", view.place(4, 2), 60)[..., 3].flat))
    whole = view.microns_a_pixel()
    page.get_by_role("table", name="Ratios").get_by_role("button").click()
    wait_for(lambda: view.microns_a_pixel() != pytest.approx(whole))
    user.button("Fit").click()

    top = feature(ring(edge, edge, COLUMNS * TILE_SIZE, 2 * TILE_SIZE), name="top")
    page.set_input_files("#annotations-file", write_geojson(tmp_path / "top.geojson", top))
    expect(parts).to_contain_text("top")
    expect(view.areas).not_to_contain_text("lympho")
    # Outside the annotations there are still tiles, but no fine map.
    wait_for(lambda: not view.colours("map", 4, 4))
    page.get_by_label("Fine map").uncheck()
    view.wait_for_class("lympho", 4, 4)
    user.button("Remove the annotations").click()
    expect(view.areas).to_contain_text("lympho")
