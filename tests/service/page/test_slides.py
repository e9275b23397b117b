"""Slides on the page: uploading, viewing, correcting and retraining."""

import re
import zipfile

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from playwright.sync_api import expect

from histovote.colours import class_colours
from tests.service.page.proxy import run_proxy
from tests.service.page.samples import TUMOR, region
from tests.service.page.slide_view import COLUMNS, ROWS, SlideView, slide_pixels
from tests.serving import encode, wait_for
from tests.slides.makers import write_svs
from tests.synthetic import CLASSES, make_tile

COLOURS = dict(zip([*CLASSES, "epidermis"], class_colours(5), strict=True))
LAST = COLUMNS - 1


@pytest.fixture
def user(visitor, workspace_site):
    return visitor.open(workspace_site.url)


@pytest.fixture
def view(user, slide_file):
    user.page.set_input_files("#files", slide_file)
    view = SlideView(user.page)
    view.wait_until_scanned()
    return view


def test_a_slide_is_scanned_corrected_retrained_and_kept(visitor, serve, registry, slide_file, tmp_path):
    options = (registry.root, "--workspace", tmp_path / "workspace", "--root-path", "/lab")
    server = serve(*options, env={"HISTOVOTE_API_KEY": "sesame"})
    user, page, view = visitor, visitor.page, SlideView(visitor.page)
    with run_proxy(server, "/lab") as (url, requests):
        page.goto(url)
        page.get_by_label("API key", exact=True).fill("sesame")
        page.keyboard.press("Enter")
        expect(page.get_by_label("Model", exact=True)).to_be_enabled()
        user.drop(slide_file)
        view.wait_until_scanned()
        wait_for(lambda: view.colours("map", 0, 0) == {COLOURS["tumor"]})
        assert "epidermis" not in view.areas.inner_text()

        user.choose("Class to give", "new")
        page.get_by_label("Name of the new class").fill("epidermis")
        user.button("Paint").click()
        view.drag((0, 5), (LAST, 5))
        view.drag((0, 0), (LAST, 0))
        expect(page.get_by_text("20 labels saved")).to_be_visible()
        user.button("Undo").click()
        view.drag((0, 6), (LAST, 6))
        page.get_by_label("Class to give").select_option(label="stroma")
        view.drag((0, 2), (LAST, 2))
        expect(page.locator("#label-counts")).to_have_text(re.compile("30 labels saved.*20 epidermis"))

        user.button("Train").click()
        expect(page.get_by_text("Trained toy-corrected@1")).to_be_visible(timeout=120_000)
        held_back = page.get_by_role("table", name="Held-back labels").get_by_role("row", name="epidermis")
        tiles, before, after = map(int, held_back.get_by_role("cell").all_text_contents())
        assert (tiles, before) == (20, 0)
        assert after >= 16
        wait_for(lambda: view.colours("map", 4, 7) == {COLOURS["epidermis"]})
        assert view.colours("map", 4, 0) == {COLOURS["tumor"]}
        expect(view.areas).to_contain_text("epidermis")
        expect(page.get_by_label("Model", exact=True)).to_have_value("toy-corrected")

        server.process.kill()
        server.process.wait()
        server = serve(*options, "--port", server.port, env={"HISTOVOTE_API_KEY": "sesame"})
        page.reload()
        view.wait_until_scanned()
        wait_for(lambda: view.colours("marks", 4, 6) == {COLOURS["epidermis"]})
        assert not view.colours("marks", 4, 0)
        assert view.colours("map", 4, 7) == {COLOURS["epidermis"]}
        expect(page.get_by_label("Model", exact=True)).to_have_value("toy")
        page.get_by_text("Trained toy-corrected@1").click()
        user.button("Promote it").click()
        expect(user.button("Undo promotion")).to_be_visible()
        with zipfile.ZipFile(user.save("Export labels")) as archive:
            assert archive.read("labels.csv").count(b"epidermis") >= 20
        listing = server.client.get("/api/v1/models", headers={"X-API-Key": "sesame"}).json()
        assert listing["default"] == "toy-corrected@1"
    assert all(request.path.startswith("/lab/") and "sesame" not in request.path for request in requests)


def test_the_map_fills_in_as_the_answers_come(user, workspace_site, slide_file):
    job = workspace_site.client.post("/api/v1/slides", files={"file": ("a.svs", slide_file.read_bytes())}).json()
    path = f"/api/v1/slides/{job['id']}"
    wait_for(lambda: workspace_site.client.get(path).json()["state"] == "done")
    job, answers = (workspace_site.client.get(path + end).json() for end in ("", "/answers"))
    # The scan is over too soon to be watched, so it is replayed with its first row alone.
    running = {"state": "running", "summary": None, "progress": {"done": COLUMNS, "total": job["progress"]["total"]}}
    first = {name: answers[name][:COLUMNS] for name in ("x", "y", "label", "verdict", "probability")}
    user.page.route(re.compile(rf"{path}\?"), lambda route: route.fulfill(json=job | running))
    user.page.route(re.compile("/answers"), lambda route: route.fulfill(json=answers | first | {"stop": COLUMNS}))
    user.page.goto(f"{workspace_site.url}/#slide/{job['id']}")
    view = SlideView(user.page)
    expect(view.areas).to_contain_text("Share so fartumor100%")
    expect(user.page.locator("#slide-state")).to_have_text(re.compile("Scanning: 1.%"))
    wait_for(lambda: view.colours("map", 3, 0) == {COLOURS["tumor"]})
    assert not view.colours("map", 3, 4)
    user.page.unroute_all()
    wait_for(lambda: view.colours("map", 3, 4) == {COLOURS["lympho"]})
    expect(view.areas).to_contain_text("mm²")


def test_the_viewer_pans_zooms_and_answers(user, view):
    page = user.page
    view.point_at(3, 4)
    expect(view.pointed).to_contain_text("This tile: lympho")
    view.point_at(-1, 0)
    expect(view.pointed).to_contain_text("Point at a tile")
    user.choose("Map of", str(CLASSES.index("lympho")))
    wait_for(lambda: not view.colours("map", 0, 0) and view.colours("map", 0, 4))

    whole, place = view.microns_a_pixel(), view.place(3, 4)
    assert whole == pytest.approx(0.5 * 64 / (view.place(1, 0)[0] - view.place(0, 0)[0]), rel=0.01)
    page.mouse.move(*place)
    for _ in range(4):
        page.mouse.wheel(0, -250)
    wait_for(lambda: view.microns_a_pixel() == pytest.approx(0.5 / 4, rel=0.01))
    expect(view.pointed).to_contain_text("This tile: lympho")
    # The pointer's place is rounded, so the tile's middle may be a pixel or two off.
    crops = sliding_window_view(slide_pixels()[398:434, 334:370, 1], (32, 32)).reshape(25, -1)

    def likeness():
        shown = view.pixels("tissue", place, 128)[..., 1].reshape(32, 4, 32, 4).mean((1, 3)).ravel()
        return shown.std() and np.corrcoef(shown, crops)[0, 1:].max()

    wait_for(lambda: likeness() > 0.9)

    view.canvas.press("0")
    view.canvas.press("ArrowUp")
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
    expect(view.pointed).to_contain_text("You labelled it tumor.")

    assert len(user.save("CSV").read_text().splitlines()) == 1 + COLUMNS * len(ROWS)
    user.page.set_viewport_size({"width": 340, "height": 640})
    assert user.page.evaluate("document.documentElement.scrollWidth - innerWidth") <= 0
    user.page.once("dialog", lambda dialog: "1 label" in dialog.message and dialog.accept())
    user.button("Delete").click()
    expect(user.page.get_by_role("heading", name="Drop H&E tiles")).to_be_visible()
    expect(user.page.get_by_role("navigation", name="Slides")).to_be_hidden()


def test_a_slide_with_no_scale_says_so_and_is_scanned_again_with_one(user, tmp_path):
    user.page.set_input_files("#files", write_svs(tmp_path / "<b>bare.svs", slide_pixels(), mpp=None))
    expect(user.page.get_by_role("alert")).to_contain_text("mpp")
    user.set_scale("0.5")
    user.button("Scan again").click()
    SlideView(user.page).wait_until_scanned()
    expect(user.page.get_by_text("0.5 µm per pixel, as you set it")).to_be_visible()
    user.page.go_back()
    user.button("<b>bare.svs").click()
    expect(user.page.get_by_role("heading", name="<b>bare.svs")).to_be_visible()


def test_a_slide_comes_from_the_servers_folder_or_a_region_and_a_large_one_is_refused(user):
    user.button("Slides on the server").click()
    user.button("cohort/").click()
    user.button("skin.svs").click()
    SlideView(user.page).wait_until_scanned()
    user.pick({"large.svs": bytes(6 * 2**20)})
    expect(user.page.get_by_role("alert")).to_contain_text("the service's limit is 5 MB")
    user.button("Dismiss").click()
    user.set_scale("0.5")
    user.add({"region.png": region("tumor stroma", "lympho tumor")})
    user.button("Open as a slide").click()
    expect(user.page.get_by_role("heading", name="region.png")).to_be_visible()


def test_images_in_the_gallery_are_labelled_and_known_again(user):
    files = {f"{seed}.png": encode(make_tile("stroma", seed=seed)) for seed in range(4)} | {"z.png": TUMOR}
    user.add(files)
    given = user.cells.locator(".given")
    user.cells.first.click()
    user.cells.nth(3).click(modifiers=["Shift"])
    user.cells.nth(1).click(modifiers=["ControlOrMeta"])
    user.choose("Class to give", "new")
    user.page.get_by_label("Name of the new class").fill("muscle")
    user.button("Label 3 images").click()
    expect(given).to_have_text(["✎ muscle", "", "✎ muscle", "✎ muscle", ""])
    user.button("Select all shown").click()
    user.page.get_by_label("Class to give").select_option(label="tumor")
    user.button("Label 5 images").click()
    expect(user.page.get_by_text("5 labels saved: 5 tumor.")).to_be_visible()
    user.page.keyboard.press("ControlOrMeta+z")
    expect(user.page.get_by_text("3 labels saved: 3 muscle.")).to_be_visible()

    user.page.once("dialog", lambda dialog: dialog.accept())
    user.page.reload()
    expect(user.page.get_by_label("Model", exact=True)).to_be_enabled()
    user.add(files)
    expect(given).to_have_text(["✎ muscle", "", "✎ muscle", "✎ muscle", ""])
    user.button("Select all shown").click()
    user.choose("Class to give", "none")
    user.button("Label 5 images").click()
    expect(user.page.get_by_text("No labels yet.")).to_be_visible()
