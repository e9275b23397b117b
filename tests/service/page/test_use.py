"""Getting images in, choosing how they are classified, and what leaves the browser."""

import re

import pytest
from playwright.sync_api import expect

from tests.service.page.proxy import run_proxy
from tests.service.page.samples import STROMA, TUMOR, region
from tests.serving import encode
from tests.synthetic import make_tile, write_dataset


def test_a_folder_is_searched_whether_picked_or_dropped(user, tmp_path):
    folder = write_dataset(tmp_path / "tiles", 105, ["tumor"], suffix=".TIF")
    write_dataset(folder / "__MACOSX", 1)
    (folder / "._slide.png").write_text("junk")
    (folder / "labels.csv").write_text("path,label")
    with user.page.expect_file_chooser() as chooser:
        user.page.get_by_role("button", name="Add a folder").click()
    chooser.value.set_files(folder)
    expect(user.page.locator("#count")).to_have_text("105 images")
    expect(user.page.get_by_text("tiles/labels.csv: It is not an image.")).to_be_visible()

    user.drop(folder)
    expect(user.page.locator("#count")).to_have_text("210 images")
    rows = user.download()
    assert rows[0]["source"] == "tiles/01_TUMOR/slide0_0000.TIF"
    assert [row["source"] for row in rows[:105]] == [row["source"] for row in rows[105:]]
    assert {row["label"] for row in rows} == {"tumor"}
    user.page.locator("#more").scroll_into_view_if_needed()
    expect(user.cells).to_have_count(210)


def test_each_file_of_a_folder_is_used_or_named_with_its_reason(user, tmp_path):
    expect(user.page.get_by_text("histovote serve --workspace DIR")).to_be_visible()
    (folder := tmp_path / "case").mkdir()
    for name, kind in (("scan.svs", "TIFF"), ("clip.gif", "GIF"), ("bare", "TIFF"), ("tile.v2", "PNG")):
        (folder / name).write_bytes(encode(make_tile(), kind))
    user.page.set_input_files("#folder", folder)
    expect(user.cells).to_contain_text(["Confident", "Confident"])
    assert user.names() == ["bare", "tile.v2"]
    reasons = ["case/clip.gif: It is a GIF", "case/scan.svs: It is a whole slide. Start the service with “--workspace"]
    expect(user.page.locator("#skipped").get_by_role("listitem")).to_contain_text(reasons)


def test_a_magnification_is_taken_for_what_it_is(user):
    user.add({"a.png": TUMOR})
    for text, mpp in (("20", 0.5), ("40x", 0.25), ("0.6 µm", 0.6)):
        user.set_scale(text)
        expect(user.detail).to_contain_text(f"{mpp} µm per pixel, as you set it")
        expect(user.page.get_by_text("is a magnification")).to_have_count(int(mpp != 0.6))


def test_an_image_can_be_pasted(user):
    user.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    copy = "data => navigator.clipboard.write([new ClipboardItem({'image/png': new Blob([new Uint8Array(data)], {type: 'image/png'})})])"  # noqa: E501
    user.page.evaluate(copy, list(TUMOR))
    user.page.keyboard.press("ControlOrMeta+v")
    expect(user.detail.get_by_role("heading")).to_have_text("tumor")


def test_the_keyboard_is_enough(user, tmp_path):
    keys = user.page.keyboard

    def tab_to(target):
        expect(target).to_be_visible()
        stops = []
        for _ in range(20):
            keys.press("Tab")
            stops.append(user.page.evaluate("document.activeElement.id || document.activeElement.tagName"))
            if target.evaluate("node => node === document.activeElement"):
                return
        pytest.fail(f"Tab never reaches {target}, only {stops}")

    tab_to(user.page.get_by_role("button", name="Add images"))
    with user.page.expect_file_chooser() as chooser:
        keys.press("Enter")
    chooser.value.set_files(sorted(write_dataset(tmp_path, 2).rglob("*.png")))
    user.settle()
    tab_to(user.cells.first)
    names = user.names()
    for key, number in (("ArrowRight", 1), ("End", 7), ("ArrowLeft", 6), ("Home", 0)):
        keys.press(key)
        expect(user.cells.nth(number)).to_be_focused()
        expect(user.detail).to_contain_text(names[number])
    keys.press("ArrowDown")
    below, first = user.page.locator(":focus").bounding_box(), user.cells.first.bounding_box()
    assert below["x"] == first["x"]
    assert below["y"] > first["y"]
    tab_to(user.detail.get_by_label("Evidence for"))
    keys.press("Escape")
    expect(user.page.get_by_role("option", selected=True).and_(user.cells)).to_be_focused()


def test_no_file_name_leaves_the_browser(visitor, site):
    with run_proxy(site) as (url, requests):
        user = visitor.open(url)
        user.add({"patient-1.png": TUMOR, "patient-2.png": STROMA})
        user.add({"patient-3.png": region("tumor stroma")})
        user.choose("Overlay", "evidence")
        expect(user.page.locator("canvas.paint")).to_have_js_property("width", 1024)
    uploads = [request for request in requests if b"\x89PNG" in request.body]
    assert {re.search(r"(\w+)\?", request.path)[1] for request in uploads} == {"predict", "preview", "explain"}
    assert any(TUMOR in request.body and STROMA in request.body for request in uploads)
    assert not [request.path for request in requests if "patient" in repr(request)]


def test_each_setting_classifies_again(user):
    user.add({"a.png": TUMOR, "b.png": TUMOR})
    expect(user.page.get_by_label("Version", exact=True).get_by_role("option")).to_have_text(["2", "1 (default)"])
    with user.page.expect_response(re.compile(r"toy%402/predict\?fusion=mean&grid")):
        user.choose("Version", "2")
    with user.page.expect_response(re.compile(r"predict\?fusion=majority&grid")):
        user.choose("Fusion rule", "majority")
    user.set_scale(" 0,6 ")
    expect(user.detail).to_contain_text("0.6 µm per pixel, as you set it")
    assert {(row["mpp"], row["mpp_source"]) for row in user.download()} == {("0.6", "request")}
    assert user.saved_as == "toy-2-majority.csv"


def test_a_file_that_has_gone_fails_alone(user, tmp_path):
    paths = sorted(write_dataset(tmp_path, 2, ["tumor"]).rglob("*.png"))
    user.page.set_input_files("#files", paths)
    user.settle()
    paths[0].unlink()
    user.choose("Fusion rule", "mean")
    expect(user.cells).to_contain_text(["may have been moved", "tumor"])


def test_the_card_and_the_report_open_and_a_report_runs_no_script(user):
    dialog = user.page.get_by_role("dialog")
    expect(user.page.get_by_text("toy is for colon")).to_be_visible()
    user.page.get_by_role("button", name="Model card").click()
    expect(dialog).to_contain_text("93.8% on 80 test tiles")
    for words in ("<b>Few</b> slides.", "Organcolon", "<i>Cancer</i> cells.", "A fusion rule combines their answers"):
        expect(dialog).to_contain_text(words)
    user.page.keyboard.press("Escape")
    user.page.get_by_role("button", name="Report").click()
    heading = dialog.frame_locator("iframe").frame_locator("iframe").get_by_role("heading")
    expect(heading).to_have_css("color", "rgb(1, 2, 3)")
    expect(heading).to_have_text("Findings")
    dialog.get_by_role("button", name="Close").click()
    user.choose("Model", "bare")
    expect(user.page.get_by_text("bare tells apart")).to_be_visible()
    user.page.get_by_role("button", name="Report").click()
    expect(dialog).to_contain_text("published without a report")


@pytest.mark.parametrize("path", ["/", "/static/page/index.html", "/static/page/client/api.js", "/favicon.ico"])
def test_files_come_with_a_strict_policy(site, path):
    response = site.client.get(path)
    assert response.status_code == 200
    assert response.headers["content-security-policy"].startswith("default-src 'none'; script-src 'self';")
    assert "unsafe" not in response.headers["content-security-policy"]


@pytest.mark.parametrize("name", ["nope.js", "..%2Fapp.py"])
def test_only_the_pages_own_files_are_served(site, name):
    assert site.client.get(f"/static/page/{name}").status_code == 404
