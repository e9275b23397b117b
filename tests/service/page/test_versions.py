"""Training, checking, promoting and removing versions, alone and beside another user."""

import re

import pytest
from playwright.sync_api import expect

from tests.service.page.slide_view import slide_pixels, teach_epidermis
from tests.serving import encode

SMALL = {"width": 1366, "height": 650}


@pytest.fixture
def user(visitor, workspace_site):
    return visitor.open(workspace_site.url)


def teach(user, server, slide_file):
    view = user.add_slide(slide_file)
    teach_epidermis(server, user.page.url.split("/")[-1])
    user.sees("30 labels saved")
    return view


def expect_model(user, name, version):
    expect(user.page.get_by_label("Model", exact=True)).to_have_value(name)
    expect(user.page.get_by_label("Version", exact=True).locator(":checked")).to_have_text(version)


def trained_ref(user):
    """Numbers are never given twice, so they depend on the tests that have run."""
    heading = user.page.locator("#training").get_by_text(re.compile("^Trained "))
    expect(heading).to_be_visible(timeout=180_000)
    return re.search(r"toy-corrected@\d+", heading.inner_text())[0]


def test_a_correction_is_checked_before_it_is_promoted(user, workspace_site, slide_file):
    page, view = user.page, teach(user, workspace_site, slide_file)
    user.give("lympho")
    user.button("Paint").click()
    view.drag((0, 4), (0, 4))
    user.button("Train", exact=True).click()
    ref = trained_ref(user)
    view.wait_for_class("epidermis", 4, 6)
    effect = page.get_by_role("table", name="Effect on each class")
    expect(effect.get_by_role("row", name="epidermis").get_by_role("cell").first).to_have_text("0.0%")
    text = page.locator("#training").inner_text()
    assert text.index("Exemplars kept") < text.index(page.locator("#training .warning").last.inner_text())
    assert text.index(page.locator("#training .warning").last.inner_text()) < text.index("Promote it")

    user.button("Before").click()
    expect(view.areas).not_to_contain_text("epidermis")
    view.wait_for_class("tumor", 4, 0)
    assert view.colours("map", 4, 6) != view.colours("marks", 4, 6)
    user.button("Next tile that changed").click()
    expect(view.pointed).to_contain_text(re.compile("Before, by toy@1. This tile: (?!epidermis)"))
    expect(page.locator("#changed-place")).to_have_text(re.compile(r"1 of \d\d"))
    user.button("After").click()
    expect(view.pointed).to_contain_text("This tile: epidermis")

    user.choose("Result of", "toy@1")
    expect(view.areas).not_to_contain_text("epidermis")
    expect(user.button("Promote it")).to_be_hidden()
    user.choose("Result of", ref)
    expect(user.button("Promote it")).to_be_visible()

    page.set_viewport_size(SMALL)
    user.add({"new.png": encode(slide_pixels()[512:576, 384:448])})
    expect(user.detail.get_by_role("heading")).to_contain_text("epidermis")
    expect(page.get_by_label("Evidence for")).to_have_value("epidermis")
    expect(page.locator("canvas.paint")).to_have_js_property("width", 1024)
    user.button("Train", exact=True).click()
    user.sees(f"Trained toy-corrected@{int(ref.split('@')[1]) + 1}")
    expect(user.cells.first.locator(".picture")).to_be_in_viewport(ratio=1)
    expect(user.button("Check and promote it")).to_be_in_viewport()


def test_the_list_of_versions_promotes_takes_back_and_removes(user, workspace_site, slide_file, tmp_path):
    page = user.page
    teach(user, workspace_site, slide_file)
    user.button("Train", exact=True).click()
    first = trained_ref(user)
    number = int(first.split("@")[1])
    second = f"toy-corrected@{number + 1}"
    user.button("Promote it").click()
    expect_model(user, "toy-corrected", f"{number} (default)")
    user.train(second)

    user.choose("Model", "toy")
    expect_model(user, "toy", "1")
    user.choose("Model", "toy-corrected")
    expect_model(user, "toy-corrected", f"{number + 1}")

    (id,) = workspace_site.client.get("/api/v1/labels").json()["slides"]
    workspace_site.client.patch(f"/api/v1/slides/{id}/labels", json={row: f"class {row}" for row in range(40)})
    user.button("Train", exact=True).click()
    user.sees("The last training failed.")
    user.button("Dismiss").click()

    def scanned_by(name):
        (tmp_path / name).write_bytes(slide_file.read_bytes())
        user.add_slide(tmp_path / name)
        return page.get_by_label("Result of").input_value()

    def press(version, button):
        user.button("Versions", exact=True).click()
        user.dialog.get_by_role("region", name=version, exact=True).get_by_role("button", name=button).click()

    press(second, "Promote it")
    expect(user.dialog.get_by_role("heading", name="(default)")).to_have_text(f"{second} (default)")
    user.button("Close").click()
    expect_model(user, "toy-corrected", f"{number + 1} (default)")
    assert scanned_by("promoted.svs") == second
    press(second, "Undo promotion")
    expect(user.dialog.get_by_role("heading", name="(default)")).to_have_text("toy@1 (default)")
    user.button("Close").click()
    expect_model(user, "toy", "1 (default)")
    assert scanned_by("taken-back.svs") == "toy@1"

    press(first, "Show it on every slide")
    user.button("Close").click()
    expect(page.get_by_label("Result of")).to_have_value(first)
    press(first, "Use it on this page")
    expect_model(user, "toy-corrected", f"{number}")
    page.once("dialog", lambda dialog: dialog.accept())
    press(first, "Remove")
    expect(user.dialog.get_by_role("heading", level=3)).to_have_text([second, "toy@1 (default)"])
    user.button("Close").click()
    expect(page.get_by_label("Result of")).to_have_value("toy@1")
    expect_model(user, "toy", "1 (default)")


def test_two_users_follow_each_other(user, visit, workspace_site, slide_file):
    other = visit(workspace_site.url)
    user.add_slide(slide_file)
    other.button("skin.svs").click()
    other.view.wait_until_scanned()
    user.give("epidermis")
    for row in (5, 6):
        user.view.paint_row(row)
    other.sees("20 labels saved: 20 epidermis.")
    other.view.wait_for_class("epidermis", 4, 6, "marks")
    other.give("stroma")
    other.view.paint_row(2)
    other.view.drag((0, 6), (0, 6))
    user.sees("11 stroma")
    # The tile that the other has labelled since keeps their label.
    user.button("Undo").click()
    other.sees("21 labels saved")
    user.button("Redo").click()
    other.sees("30 labels saved")

    user.button("Train", exact=True).click()
    first = trained_ref(other)
    other.train(second := f"toy-corrected@{int(first.split('@')[1]) + 1}")
    expect(user.page.get_by_label("Result of")).to_have_value(second)
    user.view.wait_for_class("epidermis", 4, 6)
    newcomer = visit(workspace_site.url)
    user.button("Promote it").click()
    other.sees(f"{second} is the default for all")
    expect_model(newcomer, "toy-corrected", f"{second.split('@')[1]} (default)")

    user.button("Delete").click()
    user.button("Delete it and its labels").click()
    expect(other.page.get_by_role("alert")).to_contain_text("It may have been deleted")
