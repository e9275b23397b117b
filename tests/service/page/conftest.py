import csv
import io
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect

from histovote.registry import Registry
from tests.model.mapless import write_version_without_a_map
from tests.service.page.samples import ODD_CLASSES
from tests.service.page.slide_view import SlideView, slide_pixels
from tests.serving import OTHER_NAME, open_page, run_server
from tests.slides.makers import write_svs
from tests.synthetic import CLASSES, write_version

expect.set_options(timeout=60_000)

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
    named = ("--allow-host", OTHER_NAME)
    with run_server(site.registry.root, *folders, "--max-slide-mb", 5, "--device", "cpu", *named) as server:
        yield server


@pytest.fixture
def workspace_site(workspace_server):
    """It is emptied after each test."""
    yield workspace_server

    def call(method, path, **request):
        return workspace_server.client.request(method, f"/api/v1/{path}", **request).raise_for_status()

    call("POST", "training/cancel")
    call("DELETE", "promotion")
    call("PATCH", "study", json={"ratios": [], "zones": [], "hotspot": None})
    for job in call("GET", "slides").json()["slides"]:
        call("DELETE", f"slides/{job['id']}?labels=delete")
    for image in call("GET", "labels").json()["images"]:
        call("DELETE", f"labels/images/{image}")
    for version in call("GET", "versions").json()["versions"]:
        if version["removable"]:
            call("DELETE", f"versions/{version['ref']}")


class Visitor:
    """What a person does on the page."""

    def __init__(self, page):
        self.page = page
        # Playwright starts to intercept choosers a moment after the first listener is added: a key press is quicker.
        page.on("filechooser", lambda _: None)
        self.cells = page.get_by_role("listbox").get_by_role("option")
        self.dialog = page.get_by_role("dialog")
        self.view = SlideView(page)
        self.detail = page.get_by_role("region", name="The selected image")

    def open(self, url):
        self.page.goto(url)
        expect(self.page.get_by_label("Model", exact=True)).to_be_enabled()
        return self

    def button(self, name, exact=False):
        return self.page.get_by_role("button", name=name, exact=exact)

    def sees(self, text):
        expect(self.page.get_by_text(text).filter(visible=True).first).to_be_visible()

    def add_slide(self, path):
        """Pick a slide, and wait for its map."""
        self.page.set_input_files("#files", path)
        expect(self.page.get_by_role("heading", name=path.name)).to_be_visible()
        self.view.wait_until_scanned()
        return self.view

    def give(self, name):
        """Choose the class that labels get."""
        menu = self.page.get_by_label("Class to give")
        if name in menu.locator("option").all_text_contents():
            menu.select_option(label=name)
        else:
            menu.select_option("new")
            self.page.get_by_label("Name of the new class").fill(name)

    def train(self, version):
        self.button("Train", exact=True).click()
        expect(self.page.get_by_text(f"Trained {version}")).to_be_visible(timeout=180_000)
        expect(self.page.get_by_label("Version", exact=True)).to_have_value(version.split("@")[1])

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
        self.page.get_by_label("Images' µm per pixel").fill(text)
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


@contextmanager
def watched(page):
    """The test fails if a script throws, or if the page breaks its own security policy."""
    faults = []
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    yield Visitor(page)
    assert not faults


@pytest.fixture
def visitor(page):
    with watched(page) as visitor:
        yield visitor


@pytest.fixture
def visit(chromium):
    """`visit(url, **options)` gives one more person, with a browser profile of their own."""
    with ExitStack() as stack:
        enter = stack.enter_context
        yield lambda url, **options: enter(watched(enter(open_page(chromium, **options)))).open(url)


@pytest.fixture
def user(visitor, site):
    return visitor.open(site.url)
