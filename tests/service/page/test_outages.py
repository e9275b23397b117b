"""A service that is lost, busy or slow, or that something else answers for."""

import re
import signal
import socket

import pytest
from playwright.sync_api import expect

from tests.service.page.samples import STROMA, TUMOR

HTML = {"content_type": "text/html", "body": "<html><h1>Sign in</h1></html>"}


def test_a_real_service_that_is_busy_then_slow_then_lost(visitor, serve, site):
    server = serve(site.registry.root, "--queue-mb", 1)
    user = visitor.open(server.url)

    with socket.create_connection(("127.0.0.1", server.port)) as upload:
        head = b"POST /api/v1/predict HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: 4000000\r\n\r\n"
        upload.sendall(head + bytes(3_000_000))
        user.pick({"a.png": TUMOR + bytes(400_000)})  # There is always room for a small request.
        expect(user.page.get_by_text("The service is busy.")).to_be_visible()
    expect(user.cells).to_contain_text(["Confident"])
    expect(user.page.get_by_text("The service is busy.")).to_be_hidden()

    user.page.clock.install()
    server.process.send_signal(signal.SIGSTOP)
    with user.page.expect_request(re.compile("/predict")):
        user.pick({"b.png": STROMA})
    user.page.clock.fast_forward(9000)
    expect(user.page.get_by_text("The service is slow to answer.")).to_be_visible()
    with user.page.expect_request(re.compile("/predict")):
        user.button("Try again").click()
    server.process.send_signal(signal.SIGCONT)
    expect(user.cells).to_contain_text(["tumor", "stroma"])
    expect(user.page.get_by_text("The service is slow to answer.")).to_be_hidden()

    server.process.kill()
    server.process.wait()
    user.pick({"c.png": TUMOR})
    expect(user.page.get_by_role("alert")).to_contain_text("The service can't be reached")
    serve(site.registry.root, "--port", server.port)
    user.page.get_by_role("alert").get_by_role("button", name="Try again").click()
    expect(user.cells).to_contain_text(["tumor", "stroma", "tumor"])
    expect(user.page.get_by_role("alert")).to_have_count(0)
    expect(user.cells.last.locator("img")).to_have_js_property("naturalWidth", 64)


def test_a_proxys_page_is_named_and_the_batch_can_go_on(user):
    for status, message in ((200, "Something other than the service answered"), (504, "gave the error 504")):
        user.page.route(
            re.compile("/predict"), lambda route, _, code=status: route.fulfill(status=code, **HTML), times=1
        )
        user.pick({f"{status}.png": TUMOR})
        expect(user.page.get_by_role("alert")).to_contain_text(message)
        user.button("Continue").click()
        expect(user.cells.last).to_contain_text("Confident")


@pytest.mark.parametrize("path", ["page", "models"])
def test_a_page_that_could_not_start_can_try_again(visitor, site, path):
    visitor.page.route(re.compile(rf"api/v1/{path}\?"), lambda route: route.fulfill(**HTML), times=1)
    visitor.page.goto(site.url)
    expect(visitor.page.get_by_role("alert")).to_contain_text("could not start. Something other than the service")
    visitor.button("Try again").click()
    expect(visitor.page.get_by_label("Model", exact=True)).to_be_enabled()


def test_pictures_and_the_report_come_back_after_a_failure(user):
    for path in (r"preview\?side=320", r"preview\?side=2048", "/explain"):
        user.page.route(re.compile(path), lambda route: route.fulfill(**HTML), times=1)
    user.add({"a.png": TUMOR})
    expect(user.detail).to_contain_text("The picture did not load.")
    user.button("Try again").click()
    expect(user.detail.get_by_role("status")).to_contain_text("Something other than the service answered")
    user.button("Try again").click()
    expect(user.page.locator("canvas.paint")).to_have_js_property("width", 1024)
    expect(user.cells.locator("img")).to_have_js_property("naturalWidth", 64)

    user.page.route(re.compile(r"/report\?"), lambda route: route.abort(), times=1)
    user.button("Report").click()
    user.button("Try again").click()
    expect(user.page.frame_locator("iframe").frame_locator("iframe").get_by_role("heading")).to_have_text("Findings")
