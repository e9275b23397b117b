import csv
import io
from pathlib import Path

import pytest
from playwright.sync_api import expect

from histovote.registry import Registry
from tests.model.mapless import write_version_without_a_map
from tests.service.page.samples import ODD_CLASSES
from tests.service.page.slide_view import slide_pixels
from tests.serving import run_server
from tests.slides.makers import write_svs
from tests.synthetic import CLASSES, write_version

expect.set_options(timeout=30_000)

REPORT = """<style>h1 { color: rgb(1, 2, 3) }</style><h1>Findings</h1>
<script>document.querySelector("h1").textContent = "A script ran"</script>"""


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """One service for the tests that change nothing in it: `toy` twice, and three models that are out of the usual."""
    registry = Registry(tmp_path_factory.mktemp("registry"))

    def publish(write, report=None, **fields):
        draft = tmp_path_factory.mktemp("draft")
        card = write(draft)
        if report:
            (draft / "report").mkdir()
            (draft / "report" / "report.html").write_text(report)
        registry.publish(draft, card.model_copy(update=fields))

    metrics = {"accuracy": 0.9375, "tiles": 80, "caveats": ["<b>Few</b> slides."]}
    publish(write_version, REPORT, metrics=metrics, organ="colon", class_descriptions={"tumor": "<i>Cancer</i> cells."})
    publish(write_version, fusion="mean")
    publish(write_version, name="odd", classes=ODD_CLASSES)
    publish(write_version, name="bare", trust=None, mpp=None)
    publish(write_version_without_a_map, name="partial")
    with run_server(registry.root, "--max-body-mb", 2, "--max-files", 20, "--device", "cpu") as server:
        server.registry = registry
        yield server


@pytest.fixture(scope="session")
def slide_file(tmp_path_factory):
    return write_svs(tmp_path_factory.mktemp("slides") / "cohort" / "skin.svs", slide_pixels(), levels=(4,))


@pytest.fixture(scope="session")
def workspace_server(site, slide_file, tmp_path_factory):
    """The same models, in a service that takes slides and labels."""
    folders = ("--workspace", tmp_path_factory.mktemp("workspace"), "--slides", slide_file.parents[1])
    with run_server(site.registry.root, *folders, "--max-slide-mb", 5, "--device", "cpu") as server:
        yield server


@pytest.fixture
def workspace_site(workspace_server):
    """Its slides are deleted after each test."""
    yield workspace_server
    for job in workspace_server.client.get("/api/v1/slides").json()["slides"]:
        workspace_server.client.delete(f"/api/v1/slides/{job['id']}")


class Visitor:
    """What a person does on the page."""

    def __init__(self, page):
        self.page = page
        # Playwright starts to intercept choosers a moment after the first listener is added: a key press is quicker.
        page.on("filechooser", lambda _: None)
        self.cells = page.get_by_role("listbox").get_by_role("option")
        self.detail = page.get_by_role("region", name="The selected image")

    def open(self, url):
        self.page.goto(url)
        expect(self.page.get_by_label("Model", exact=True)).to_be_enabled()
        return self

    def button(self, name):
        return self.page.get_by_role("button", name=name)

    def pick(self, files):
        """Files are given as {name: bytes}."""
        picked = [{"name": name, "mimeType": "", "buffer": data} for name, data in files.items()]
        self.page.set_input_files("#files", picked)

    def add(self, files):
        """Pick files, and wait for their results."""
        self.pick(files)
        self.settle()

    def drop(self, path):
        browser = self.page.context.new_cdp_session(self.page)
        for step in ("dragEnter", "dragOver", "drop"):
            data = {"items": [], "files": [str(path)], "dragOperationsMask": 1}
            browser.send("Input.dispatchDragEvent", {"type": step, "x": 200, "y": 300, "data": data})

    def set_scale(self, text):
        self.page.get_by_label("µm per pixel").fill(text)
        self.page.keyboard.press("Enter")

    def filter_class(self, name):
        self.choose("Show a class", str(CLASSES.index(name)))

    def painted(self, *points):
        """The overlay's colours at these shares of its width and height."""
        read = """(canvas, points) => points.map(([x, y]) =>
            [...canvas.getContext("2d").getImageData(x * canvas.width, y * canvas.height, 1, 1).data])"""
        return [tuple(colour) for colour in self.page.locator("canvas.paint").evaluate(read, points)]

    def choose(self, label, value):
        self.page.get_by_label(label, exact=True).select_option(value)

    def settle(self):
        expect(self.button("Download CSV")).to_be_enabled()

    def names(self):
        return self.cells.locator(".name").all_text_contents()

    def save(self, button):
        """The file that a button downloads. Its name is kept as `saved_as`."""
        with self.page.expect_download() as download:
            self.button(button).click()
        self.saved_as = download.value.suggested_filename
        return Path(download.value.path())

    def download(self):
        """The CSV's rows."""
        text = self.save("Download CSV").read_bytes().decode("utf-8-sig")
        return list(csv.DictReader(io.StringIO(text, newline="")))


@pytest.fixture
def visitor(page):
    """The test fails if a script throws, or if the page breaks its own security policy."""
    faults = []
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    yield Visitor(page)
    assert not faults


@pytest.fixture
def user(visitor, site):
    return visitor.open(site.url)
