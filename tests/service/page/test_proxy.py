"""The page and /docs behind nginx, with a prefix and an API key."""

import re
import zipfile

from playwright.sync_api import expect

from tests.service.page.proxy import run_nginx
from tests.service.page.samples import TUMOR

KEY = "s3cret&="


def test_all_of_it_works_behind_a_prefix_and_outlasts_a_restart(visitor, serve, site, slide_file, tmp_path):
    options = (site.registry.root, "--workspace", tmp_path / "workspace", "--root-path", "/lab", "--device", "cpu")
    server = serve(*options, env={"HISTOVOTE_API_KEY": KEY})
    user, page, view = visitor, visitor.page, visitor.view
    with run_nginx(server, tmp_path) as url:
        page.goto(url)
        key = page.get_by_label("API key", exact=True)
        key.fill("wrong")
        key.press("Enter")
        user.sees("did not accept that key")
        key.press("Escape")
        key.fill(f"{KEY} ")
        key.press("Enter")
        page.get_by_role("button", name="Report").click()
        expect(page.frame_locator("iframe").frame_locator("iframe").get_by_role("heading")).to_have_text("Findings")
        user.button("Close").click()

        user.drop(slide_file)
        view.wait_until_scanned()
        view.wait_for_class("tumor", 0, 0)
        assert "epidermis" not in view.areas.inner_text()
        for name, row in (("epidermis", 5), ("epidermis", 6), ("stroma", 2)):
            user.give(name)
            view.paint_row(row)
        user.train("toy-corrected@1")
        held_back = page.get_by_role("table", name="Held-back labels").get_by_role("row", name="epidermis")
        tiles, before, after = map(int, held_back.get_by_role("cell").all_text_contents())
        assert (tiles, before) == (20, 0)
        assert after >= 16
        view.wait_for_class("epidermis", 4, 6)
        assert len(view.colours("tissue", 4, 0)) > 1

        server.process.kill()
        server.process.wait()
        user.sees("The service does not answer")
        serve(*options, "--port", server.port, env={"HISTOVOTE_API_KEY": KEY})
        expect(page.get_by_text("The service does not answer")).to_be_hidden()
        page.reload()
        view.wait_until_scanned()
        view.wait_for_class("epidermis", 4, 6, "marks")
        view.wait_for_class("epidermis", 4, 6)
        user.button("Promote it").click()
        expect(user.button("Undo promotion")).to_be_visible()
        with zipfile.ZipFile(user.save("Export labels")) as archive:
            assert archive.read("labels.csv").count(b"epidermis") >= 20
        user.add({"a.png": TUMOR})
        expect(page.locator("canvas.paint")).to_have_js_property("width", 1024)
        assert page.evaluate("[localStorage.length, document.cookie]") == [0, ""]

        with page.context.expect_page() as opened:
            page.get_by_role("link", name="API").click()
        docs = opened.value
        docs.locator("button.authorize").click(timeout=60_000)
        docs.locator("#api_key_value").fill(KEY)
        docs.get_by_label("Apply credentials").first.click()
        docs.locator("button.close-modal").click()
        operation = docs.locator(".opblock[id$='-predict']")
        operation.locator(".opblock-summary-control").click()
        operation.locator("input[type=file]").set_input_files({"name": "a.png", "mimeType": "", "buffer": TUMOR})
        operation.get_by_role("button", name="Execute").click()
        expect(operation.locator(".live-responses-table")).to_contain_text("toy-corrected")
    paths = re.findall(r'"[A-Z]+ (\S+)', (tmp_path / "access.log").read_text())
    assert any("slide_files" in path for path in paths)
    assert [path for path in paths if not path.startswith("/lab/") or "s3cret" in path] == []
