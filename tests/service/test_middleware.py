import re

import pytest

from histovote.errors import InputError
from histovote.model.members import Members
from histovote.service import monitoring
from histovote.service.errors import HttpError
from histovote.service.routes.v2 import InferRequest
from histovote.service.service import Admitted
from histovote.service.uploads import parse_json
from tests.serving import encode, form, metric, wait_for
from tests.synthetic import make_tile

URL = "/api/v1/predict"
TILE = encode(make_tile())
OPEN = {"/health/live", "/health/ready", "/v2/health/live", "/v2/health/ready"}


def test_the_key_guards_all_but_probes_and_pages(start):
    client = start(api_key="sesame")
    for template, operations in client.get("/openapi.json").json()["paths"].items():
        for method, operation in operations.items():
            path = re.sub(r"\{\w+\}", "toy", template.replace("{version}", "1"))
            response = client.request(method, path)
            assert response.status_code == (200 if path in OPEN else 401), path
            assert ("security" in operation) == (path not in OPEN)
            assert client.request(method, path, headers={"x-api-key": "sesame"}).status_code != 401
    assert client.get("/docs").status_code == client.get("/static/swagger/swagger-ui.css").status_code == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"X-API-Key": "sesame"}, 200),
        ({"Authorization": "Bearer sesame"}, 200),
        ({"Authorization": "bearer sesame"}, 200),
        ({"Authorization": "Basic a2V5", "X-API-Key": "sesame"}, 200),
        ({"Authorization": "Basic sesame"}, 401),
        ({"X-API-Key": "sesam"}, 401),
        ({"X-API-Key": ""}, 401),
        ({"X-API-Key": "sésame".encode()}, 401),
    ],
)
def test_ways_to_send_the_key(start, headers, status):
    response = start(api_key="sesame").post(URL, content=TILE, headers=headers)
    assert response.status_code == status
    assert ("www-authenticate" in response.headers) == (status == 401)


@pytest.mark.parametrize(("sent", "kept"), [("run-7_a", True), ("Jane Doe.tif", False), ("a" * 65, False), ("", False)])
def test_a_plain_request_id_is_kept_and_logged(server, sent, kept):
    given = server.client.post(URL, content=TILE, headers={"x-request-id": sent}).headers["x-request-id"]
    assert (given == sent) == kept
    [line] = wait_for(lambda: [line for line in server.events("request") if line["request_id"] == given])
    assert line.items() >= {"route": URL, "status": 200, "model": "toy@1", "images": 1}.items()


def test_no_name_reaches_the_log_or_the_metrics(server):
    client, name = server.client, "JaneDoe"
    client.post(URL, files=[("files", (f"{name}.png", TILE)), ("files", (f"{name}.txt", name.encode()))])
    client.post(URL, files={name: TILE})
    client.post(f"{URL}?{name}={name}", content=TILE)
    client.post(f"/api/v1/models/{name}/predict", content=TILE)
    client.post("/v2/models/toy/infer", json={"id": name, "inputs": [{"name": name}]})
    last = client.get(f"/{name}.png").headers["x-request-id"]
    log = wait_for(lambda: last in (text := server.log_path.read_text()) and text)
    assert name not in log + client.get("/metrics").text
    assert all(line.startswith("{") for line in log.splitlines())


def test_an_unforeseen_error_is_a_500_that_quotes_nothing(client, monkeypatch):
    async def broken(self, model, images, *_):
        raise ValueError(images[0].name)

    monkeypatch.setattr(Admitted, "run", broken)
    response = client.post(URL, files={"files": ("JaneDoe.png", TILE)})
    assert (response.status_code, response.json()["error"]["code"]) == (500, "internal_error")
    fields = monitoring._LINES[-1][-1]
    assert fields["exception"] == "ValueError"
    assert "JaneDoe" not in response.text + str(fields)


def test_metrics_count_requests_batches_verdicts_and_classes(client):
    results = client.post(URL, files=form([TILE, TILE, encode(make_tile("stroma")), b"bad"])).json()["results"]
    client.post(URL)
    text = client.get("/metrics").text
    confident = sum(result["verdict"] == "confident" for result in results)
    for name, labels, value in [
        ("requests_total", {"route": URL, "status": "200"}, 1),
        ("requests_total", {"route": URL, "status": "422"}, 1),
        ("request_seconds_count", {"route": URL}, 2),
        ("queue_seconds_count", {}, 1),
        ("batch_size_sum", {"model": "toy", "version": "1"}, 3),
        ("compute_seconds_count", {}, metric(text, "histovote_batch_size_count")),
        ("verdicts_total", {"verdict": "confident"}, confident),
        ("verdicts_total", {}, 3),
        ("classes_total", {"class": "tumor"}, 2),
        ("image_errors_total", {"code": "not_an_image"}, 1),
        ("queue_tiles", {}, 0),
        ("ready", {}, 1),
    ]:
        assert metric(text, f"histovote_{name}", **labels) == value, name
    assert 'class="lympho"' in text


@pytest.mark.parametrize("path", ["/health/live", "/health/ready"])
def test_probes_answer_head(client, path):
    assert client.head(path).status_code == 200


def test_a_lost_device_shows_in_readiness_until_it_is_back(client, monkeypatch):
    def lost(*_, **__):
        raise RuntimeError("CUDA failure 46")

    assert client.get("/health/ready").json().items() >= {"status": "ready", "device": "cpu"}.items()
    with monkeypatch.context() as patch:
        patch.setattr(Members, "run", lost)
        assert client.post(URL, content=TILE).json()["error"]["code"] == "inference_failed"
        wait_for(lambda: client.get("/health/ready").status_code == 503)
        assert "self-test" in client.get("/health/ready").json()["reason"]
        assert (client.get("/v2/health/ready").status_code, client.get("/health/live").status_code) == (503, 200)
    wait_for(lambda: client.get("/health/ready").status_code == 200)
    assert client.post(URL, content=TILE).status_code == 200


def test_a_gpu_that_is_lost_while_idle_shows_in_readiness(client, monkeypatch):
    model = client.app.state.service.models.default
    monkeypatch.setattr("histovote.service.model_cache._GPU_CHECK_SECONDS", 0)
    monkeypatch.setattr(model.engine, "run", lambda *_, **__: 1 / 0)
    monkeypatch.setattr(model, "_device", "cuda")
    wait_for(lambda: client.get("/health/ready").status_code == 503)


def test_an_error_names_its_option_as_the_query_does(client, monkeypatch):
    async def no_scale(*_):
        raise InputError("no_scale", "It has no scale.", option="tile_mpp")

    assert client.post(f"{URL}?mpp=-1", content=TILE).json()["error"]["option"] == "mpp"
    monkeypatch.setattr(Admitted, "run", no_scale)
    expected = {"code": "no_scale", "message": "It has no scale. Give it with `tile_mpp`.", "option": "tile_mpp"}
    assert client.post(URL, content=TILE).json()["error"] == expected


@pytest.mark.parametrize(("kind", "entry"), [(dict[int, str | None], b'"x%d":1'), (InferRequest, b'"x%d":1')])
def test_json_with_many_faults_costs_no_more_than_valid_json(kind, entry):
    text = b"{%b}" % b",".join(entry % number for number in range(50_000))
    with pytest.raises((ValueError, HttpError)) as refusal:
        parse_json(text, kind)
    assert getattr(refusal.value, "status", None) == 413 or refusal.value.__context__.error_count() <= 2
