"""A slide model's answer on the page."""

import pandas as pd
from playwright.sync_api import expect

import histovote
from tests.heads.conftest import add_encoder  # noqa: F401
from tests.service.page.samples import TUMOR
from tests.serving import wait_for
from tests.slide_models.made import make_bag, write_cohort, write_features, write_slide


def test_the_answer_its_map_and_the_tiles_that_counted_most(visitor, serve, registry, add_encoder, tmp_path):  # noqa: F811
    add_encoder("tiny", float32=0)
    names = [write_slide(tmp_path / f"slides/case{n}.svs", n % 2, n).name for n in range(10)]
    table = pd.DataFrame({"slide": names, "tumour": ["no", "yes"] * 5})
    histovote.train(
        table, "tumour", target="tumour", encoders="tiny", slides=tmp_path / "slides", registry=registry.root
    )
    table = write_cohort(tmp_path / "features")
    histovote.train(table, "risk", survival="months,died", slides=tmp_path / "features", registry=registry.root)
    server = serve(registry.root, "--workspace", tmp_path / "workspace", "--device", "cpu")
    user = visitor.open(server.url)
    page, view = user.page, user.view

    user.add({"a.png": TUMOR})
    user.choose("Model", "tumour")
    expect(page.get_by_role("alert")).to_contain_text("tumour answers for whole slides")
    expect(user.cells).to_contain_text(["Confident"])
    user.button("Model card").click()
    expect(user.dialog).to_contain_text("It takes slides")
    user.button("Close").click()

    page.set_input_files("#files", write_slide(tmp_path / "new.svs", True, 50))
    expect(page.locator(".verdict:visible").get_by_role("heading")).to_contain_text("yes")
    expect(page.get_by_role("table", name="Probabilities").get_by_role("rowheader")).to_have_text(["yes", "no"])
    expect(user.button("Paint")).to_be_hidden()
    expect(page.get_by_role("alert")).to_have_count(0)
    (job,) = server.client.get("/api/v1/slides").json()["slides"]
    (x, y, side, _), box = job["summary"]["top_tiles"][0]["box"], view.canvas.bounding_box()
    scale = box["height"] / job["size"][1]
    left = box["x"] + (box["width"] - box["height"]) / 2
    place = left + (x + side / 2) * scale, box["y"] + (y + side / 2) * scale
    wait_for(lambda: (colour := view.pixels("map", place).ravel())[0] > 4 * colour[2] and colour[3] > 100)
    page.mouse.move(*place)
    expect(view.pointed).to_contain_text("of the answer, towards yes")
    first = user.button("Tile 1,")
    wait_for(lambda: first.locator("canvas").evaluate("c => c.getContext('2d').getImageData(120, 120, 1, 1).data[3]"))
    whole = view.microns_a_pixel()
    first.click()
    wait_for(lambda: view.microns_a_pixel() != whole)

    user.choose("Model", "risk")
    expect(user.button("Scan with risk@1")).to_be_visible()
    page.set_input_files("#files", write_features(tmp_path / "bag.h5", make_bag(500, 2)))
    expect(page.locator(".verdict:visible").get_by_role("heading")).to_contain_text("Risk: ")
    user.button("Patients and ratios").click()
    expect(user.dialog.get_by_role("row", name="new")).to_contain_text("yes")
