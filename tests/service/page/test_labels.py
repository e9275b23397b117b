"""Labelling images and tiles: only what was chosen, and only in sight."""

import pytest
from playwright.sync_api import expect

from tests.service.page.samples import NOISE, TUMOR
from tests.serving import OTHER_NAME, encode, wait_for
from tests.synthetic import make_tile

FILES = {f"{seed}.png": encode(make_tile("stroma", seed=seed)) for seed in range(6)}


@pytest.fixture
def user(visitor, workspace_site):
    return visitor.open(workspace_site.url)


def expect_labels(user, *names):
    expect(user.cells.locator(".given")).to_have_text([name and f"✎ {name}" for name in names])
    expect(user.page.locator("#label-counts")).not_to_have_text("Saving…")


def test_only_the_images_that_were_chosen_are_labelled(user, workspace_site):
    user.add(FILES)
    for name, numbers in (("tumor", (1, 2, 3)), ("lympho", (4, 5))):
        for number in numbers:
            user.cells.nth(number).click(modifiers=["ControlOrMeta"])
        user.give(name)
        user.button(f"Label {len(numbers)} images").click()
    expect_labels(user, "", "tumor", "tumor", "tumor", "lympho", "lympho")

    user.cells.first.click()
    user.cells.nth(2).click(modifiers=["Shift"])
    user.cells.nth(1).click(modifiers=["ControlOrMeta"])
    user.give("muscle")
    user.button("Label 2 images").click()
    expect_labels(user, "muscle", "tumor", "muscle", "tumor", "lympho", "lympho")
    user.page.keyboard.press("ControlOrMeta+z")
    expect_labels(user, "", "tumor", "tumor", "tumor", "lympho", "lympho")
    user.button("Redo").click()
    user.sees("6 labels saved")

    user.set_scale("0.4")
    listed = lambda: workspace_site.client.get("/api/v1/labels/images").json()["images"]  # noqa: E731
    wait_for(lambda: user.page.title() and {each["mpp"] for each in listed()} == {0.4})


def test_fingers_and_keys_choose_several(visit, workspace_site):
    user = visit(workspace_site.url, has_touch=True, viewport={"width": 390, "height": 700})
    user.add(FILES)
    for number in (1, 4):
        user.cells.nth(number).locator(".tick").tap()
    user.button("Label 2 images").tap()
    expect_labels(user, "", "tumor", "", "", "tumor", "")
    user.cells.nth(4).focus()
    for key in ("Home", "Space", "End", "Space"):
        user.page.keyboard.press(key)
    user.give("lympho")
    user.button("Label 2 images").press("Enter")
    expect_labels(user, "lympho", "tumor", "", "", "tumor", "lympho")


def test_labels_are_reviewed_after_a_reload_and_rejected_images_are_left_out(user):
    user.add({"a.png": TUMOR, "b.png": NOISE, "c.png": FILES["0.png"]})
    user.button("Select all shown").click()
    user.button("Label 2 images").click()
    expect_labels(user, "tumor", "", "tumor")
    user.button("Select all shown").click()
    user.page.get_by_label("with 1 rejected image").check()
    user.button("Label 3 images").click()
    user.sees("3 labels saved")

    user.page.once("dialog", lambda dialog: dialog.accept())
    user.page.reload()
    user.button("Labelled images").click()
    entries = user.dialog.get_by_role("listitem")
    expect(entries).to_have_count(3)
    expect(entries.first.locator("img")).to_have_js_property("naturalWidth", 64)
    entries.first.get_by_role("button", name="Remove").click()
    expect(entries).to_have_count(2)
    entries.first.get_by_label("Its label").select_option("stroma")
    user.button("Close").click()
    user.add({"a.png": TUMOR})
    user.sees("2 labels saved")
    user.sees("1 stroma")


def test_labels_are_given_known_again_and_removed_over_plain_http_by_another_name(visitor, workspace_site, slide_file):
    user = visitor.open(f"http://{OTHER_NAME}:{workspace_site.port}")
    assert not user.page.evaluate("isSecureContext")
    files = {"a.png": TUMOR, "b.png": FILES["0.png"]}
    user.add(files)
    user.button("Label this image").click()
    user.sees("1 label saved")
    user.page.once("dialog", lambda dialog: dialog.accept())
    user.page.reload()
    expect(user.page.get_by_label("Model", exact=True)).to_be_enabled()
    user.add(files)
    expect_labels(user, "tumor", "")
    user.button("Select all shown").click()
    user.choose("Class to give", "none")
    user.button("Label 2 images").click()
    user.sees("No labels yet.")
    user.give("stroma")
    user.add_slide(slide_file).paint_row(2)
    user.sees("10 labels saved: 10 stroma.")


def test_enter_labels_only_with_paint_on_and_undo_only_the_open_slide(user, slide_file, tmp_path):
    view = user.add_slide(slide_file)
    view.keys.press("ArrowUp")
    expect(view.pointed).to_contain_text("This tile")
    view.keys.press("Enter")
    expect(user.button("Undo")).to_be_disabled()
    user.button("Paint").click()
    view.keys.press("ArrowUp")
    view.keys.press("Enter")
    user.sees("1 label saved")
    user.button("Fit").click()
    view.paint_row(7)
    user.sees("11 labels saved")

    (other := tmp_path / "other.svs").write_bytes(slide_file.read_bytes())
    user.add_slide(other)
    expect(user.button("Undo")).to_be_disabled()
    view.keys.press("ControlOrMeta+z")
    view.paint_row(0)
    user.sees("21 labels saved")
    user.button("skin.svs").click()
    view.wait_for_class("tumor", 4, 7, "marks")
    user.button("Undo").click()
    user.sees("11 labels saved")
    view.keys.press("ControlOrMeta+Shift+z")
    user.sees("21 labels saved")

    user.button("Delete").click()
    user.button("Close").click()
    user.button("Delete").click()
    user.button("Delete it and its labels").click()
    user.button("other.svs").click()
    user.sees("10 labels saved")
