"""The main flows in Firefox."""

import shutil

import pytest

from tests.service.page.firefox import run_firefox
from tests.service.page.samples import NOISE, STROMA, TUMOR, region
from tests.service.page.slide_view import teach_epidermis
from tests.serving import wait_for

RIGHT, DOWN, END = "\ue014", "\ue015", "\ue010"


@pytest.fixture
def firefox(tmp_path):
    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("Firefox is not installed")
    with run_firefox(program, tmp_path) as firefox:
        yield firefox
        assert not firefox.errors


def opacity(firefox, canvas):
    """Of a canvas's middle pixel."""
    firefox.find(canvas)
    read = 'c => c.getContext("2d").getImageData(c.width / 2, c.height / 2, 1, 1).data[3]'
    return firefox.value(f"({read})(document.querySelector({canvas!r}))")


def test_images_are_classified_and_saved_and_a_slide_is_corrected(firefox, workspace_site, slide_file, tmp_path):
    files = {"a.png": TUMOR, "b.png": STROMA, "c.png": NOISE, "d.png": region("tumor lympho")}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    firefox.open(workspace_site.url)
    firefox.find("#settings:enabled")
    firefox.pick("#files", [tmp_path / name for name in files])
    for number, answer in enumerate(["tumor", "stroma", "Rejected", "Mixed"], 1):
        firefox.wait_for_text(f"#gallery li:nth-child({number})", answer)
    wait_for(lambda: firefox.value("document.querySelector('#gallery img').naturalWidth") == 64)
    wait_for(lambda: opacity(firefox, "canvas.paint"))

    firefox.click("#gallery li")
    firefox.press(END)
    firefox.click(".frame[role=application]")
    firefox.press(RIGHT)
    firefox.wait_for_text(".pointed", "This window: lympho")
    firefox.click(".pill:has(.mixed)")
    firefox.click("#download")
    saved = tmp_path / "downloads" / "toy-1-product.csv"
    lines = wait_for(lambda: saved.exists() and saved.read_text().splitlines())
    assert [line.split(",")[:3] for line in lines[1:]] == [["d.png", "ok", "mixed"]]

    firefox.pick("#files", [slide_file])
    firefox.wait_for_text("#slide-areas", "mm²")
    firefox.click("#zoom-in")
    firefox.click("#slide-canvas")
    firefox.press(DOWN)
    wait_for(lambda: opacity(firefox, "canvas.tissue") and opacity(firefox, "canvas.map"))
    firefox.wait_for_text("#slide-pointed", "This tile: lympho")
    firefox.click("#paint")
    firefox.click("#slide-canvas")
    firefox.wait_for_text("#label-counts", "1 label saved")
    firefox.click("#undo")
    firefox.wait_for_text("#label-counts", "No labels yet")
    firefox.click("#redo")
    firefox.wait_for_text("#label-counts", "1 label saved")

    (job,) = workspace_site.client.get("/api/v1/slides").json()["slides"]
    teach_epidermis(workspace_site, job["id"])
    firefox.wait_for_text("#label-counts", "epidermis")
    firefox.click("#train")
    firefox.wait_for_text("#slide-areas", "epidermis")
    firefox.click("#show-before")
    firefox.click("#changed-next:enabled")
    firefox.wait_for_text("#slide-pointed", "Before, by toy@1. This tile:")
    firefox.click("#open-versions")
    firefox.wait_for_text(".versions section", "Promote it")
    firefox.click(".versions section p > button")
    firefox.wait_for_text(".versions section", "Undo promotion")
