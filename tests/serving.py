"""A real `histovote serve` process on a free loopback port, and a real browser that can reach nothing else."""

import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

WORKERS = 2 if sys.platform == "linux" else 1
OTHER_NAME = "histovote.test"
"""The browser takes it for 127.0.0.1, but does not trust it as it does that address."""


def encode(pixels, kind="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind, **options)
    return file.getvalue()


def form(files):
    """httpx's `files=` for these contents, named `0.png`, `1.png` and so on."""
    return [("files", (f"{number}.png", data)) for number, data in enumerate(files)]


def assert_same(found, expected):
    """Results from JSON equal the library's `Result`s, but for their names and the last digits."""

    def close(value):
        if isinstance(value, dict):
            return {key: close(each) for key, each in value.items()}
        if isinstance(value, list):
            return [close(each) for each in value]
        return pytest.approx(value, abs=1e-4) if isinstance(value, float) else value

    assert [{**result, "source": None} for result in found] == [close(result.model_dump()) for result in expected]


def wait_for(condition, seconds=30):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Gave up after {seconds} s."
        time.sleep(0.02)
    return value


def metric(text, name, **labels):
    """The sum of the samples of this name, in Prometheus's text, that have these labels."""
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


class Server:
    """`url`, `port`, `process`, and `client`, an httpx client for it."""

    def __init__(self, process, log_path):
        self.process = process
        self.log_path = log_path
        wait_for(lambda: self.events("listening") or process.poll() is not None, 120)
        assert process.poll() is None, log_path.read_text()
        self.url = self.events("listening")[0]["url"]
        self.port = urlsplit(self.url).port
        self.client = httpx.Client(base_url=self.url, timeout=60, trust_env=False)

    def events(self, name):
        """The log's lines for one event."""
        lines = [line for line in self.log_path.read_text().split("\n")[:-1] if line.startswith("{")]
        return [event for event in map(json.loads, lines) if event["event"] == name]

    def metric(self, name, **labels):
        return metric(self.client.get("/metrics").text, name, **labels)


@contextmanager
def run_server(registry, *options, model="toy", env=None):
    """Serve `model` from a registry's folder in one process, with more of `serve`'s options and more variables."""
    command = [sys.executable, "-c", "from histovote.cli.main import main; main()", "serve", "--port", "0"]
    command += ["--host", "127.0.0.1", "--registry", str(registry), "--model", model, *map(str, options)]
    variables = {**os.environ, "HISTOVOTE_WORKERS": "1", **(env or {})}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [variables.get("PYTHONPATH"), os.getenv("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as folder, (Path(folder) / "log").open("w") as log:
        process = subprocess.Popen(command, stderr=log, env=variables)
        try:
            server = Server(process, Path(log.name))
            with server.client:
                server.client.get("/health/live")
                yield server
        finally:
            process.kill()
            process.wait()


@pytest.fixture
def serve():
    """`serve(registry.root, *options, model=..., env=...)` starts a `Server`, which ends with the test."""
    with ExitStack() as stack:
        yield lambda *arguments, **named: stack.enter_context(run_server(*arguments, **named))


@pytest.fixture(scope="module")
def chromium():
    """The system's Chromium. Playwright holds this thread's event loop, so it lasts for one module only."""
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        # The rule also stops what the browser would fetch for itself.
        rule = f"--host-resolver-rules=MAP {OTHER_NAME} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=program, args=[rule, "--no-proxy-server"])
        yield browser
        browser.close()


@contextmanager
def open_page(chromium, **options):
    """A Playwright page in a profile of its own. The test fails if the page asks for any host but 127.0.0.1."""
    asked = []
    with chromium.new_context(reduced_motion="reduce", **options) as context:
        context.on("request", lambda request: asked.append(request.url))
        yield context.new_page()
    assert [url for url in asked if urlsplit(url).hostname not in (None, "127.0.0.1", OTHER_NAME)] == []


@pytest.fixture
def page(chromium):
    with open_page(chromium) as page:
        yield page
