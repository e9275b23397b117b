import hashlib
import json

import pytest

from tests.serving import metric

REPORT = "report/report.html"


def test_the_list(client, registry, publish):
    publish(seed=1)
    registry.set_alias("toy", "trial", 2)
    (publish("broken").folder.parent / "index.json").write_text("{")
    body = client.get("/api/v1/models").json()
    models = {entry.pop("name"): entry for entry in body["models"]}
    assert models["toy"].pop("kind") == "tiles"
    assert models["toy"] == {"versions": [1, 2], "aliases": {"default": 1, "trial": 2}, "bundled": False, "error": None}
    assert "index.json" in models["broken"]["error"]
    assert (body["default"], body["serving"]) == ("toy", [{"ref": "toy", "name": "toy", "version": 1, "stale": None}])


def test_a_card_comes_whole_without_loading_its_model(client, publish):
    stored = (publish("other").folder / "card.json").read_bytes()
    digest = f"sha256:{hashlib.sha256(stored).hexdigest()}"
    assert client.get("/api/v1/models/other").json() == {**json.loads(stored), "digest": digest}
    assert metric(client.get("/metrics").text, "histovote_model_loads_total") == 1


def test_a_report(client, publish):
    publish(files={REPORT: "<h1>97 % ± 1</h1>".encode()})
    response = client.get("/api/v1/models/toy@2/report")
    assert (response.text, response.headers["content-type"]) == ("<h1>97 % ± 1</h1>", "text/html; charset=utf-8")
    assert client.get("/api/v1/models/toy@1/report").json()["error"]["code"] == "no_report"


@pytest.mark.parametrize("link", [False, True])
def test_a_report_that_was_not_published_is_not_served(client, publish, tmp_path, link):
    path = publish(files={REPORT: b"<h1>Report</h1>"}).folder / REPORT
    path.unlink()
    if link:
        path.symlink_to(tmp_path / "private.txt")
    path.write_text("SECRET")
    response = client.get("/api/v1/models/toy@2/report")
    assert response.json()["error"]["code"] == "corrupt_file"
    assert "SECRET" not in response.text


def test_a_foreign_report_can_do_nothing_in_a_browser(registry, publish, serve, page):
    html = b"""<meta http-equiv="refresh" content="0; url=/health/live"><style>h1 {color: rgb(1, 2, 3)}</style>
        <h1>Report</h1><script>document.querySelector("h1").textContent = "Ran"; fetch("/api/v1/models")</script>
        <img src="/api/v1/models"><iframe src="/api/v1/models"></iframe><link rel="stylesheet" href="/api/v1/models">"""
    publish(files={REPORT: html})
    server = serve(registry.root)
    page.goto(url := f"{server.url}/api/v1/models/toy@2/report", wait_until="networkidle")
    assert (page.url, page.inner_text("h1")) == (url, "Report")
    assert page.evaluate("[origin, getComputedStyle(document.querySelector('h1')).color]") == ["null", "rgb(1, 2, 3)"]
    assert server.metric("histovote_requests_total", route="/api/v1/models") == 0
