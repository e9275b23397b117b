import io
import socket

import numpy as np
import pytest
import schemathesis
from PIL import Image

from histovote.model import explain as evidence
from histovote.model.members import Members
from tests.model.mapless import write_version_without_a_map
from tests.serving import assert_same, encode, form, wait_for
from tests.synthetic import make_mosaic, make_tile

EXPLAIN = "/api/v1/models/toy/explain"
TILE = encode(make_tile())


def picture(response):
    assert (response.status_code, response.headers["content-type"]) == (200, "image/png")
    return np.asarray(Image.open(io.BytesIO(response.content))).astype(int)


@pytest.mark.parametrize("route", [EXPLAIN, "/api/v1/explain"])
@pytest.mark.parametrize("rows", [[["tumor"]], [["tumor", "stroma", "lympho"] * 2] * 3], ids=["tile", "two batches"])
def test_numbers_are_the_librarys(client, model, route, rows):
    image = make_mosaic(rows)
    body = client.post(f"{route}?label=stroma&fusion=mean", files=form([encode(image)])).json()
    expected = model.explain(image, label="stroma", fusion="mean")
    assert (body["label"], body["fusion"], body["height"], body["width"]) == ("stroma", "mean", *image.shape[:2])
    assert body["result"]["source"] == "0.png"
    assert_same([body["result"]], [expected.result])
    np.testing.assert_allclose(body["fused"], expected.fused, atol=1e-3)
    for name, values in expected.members.items():
        np.testing.assert_allclose(body["members"][name]["map"], values, atol=1e-3)


@pytest.mark.parametrize("member", [None, "large"])
def test_a_png_is_the_librarys_overlay(client, model, member):
    response = client.post(EXPLAIN, params={"format": "png"} | ({"member": member} if member else {}), content=TILE)
    assert np.array_equal(picture(response), model.explain(TILE).overlay(member))
    assert (response.headers["x-label"], response.headers["x-verdict"]) == ("tumor", "confident")


def test_a_class_name_cannot_break_a_header(client, registry, tmp_path):
    card = write_version_without_a_map(tmp_path, "odd").model_copy(update={"classes": ["é\r\nx: y", "b", "c", "d"]})
    registry.publish(tmp_path, card)
    response = client.post("/api/v1/models/odd/explain?format=png", content=TILE)
    assert response.headers["x-label"] == "%C3%A9%0D%0Ax%3A%20y"


def test_a_member_without_a_map_says_so(client, registry, tmp_path):
    registry.publish(tmp_path, write_version_without_a_map(tmp_path, "partial"))
    route = "/api/v1/models/partial/explain"
    assert client.post(route, content=TILE).json()["members"]["medium"] == {"map": None, "reason": evidence.NO_MAP}
    assert client.post(f"{route}?format=png&member=medium", content=TILE).json()["error"]["code"] == "no_map"


@pytest.mark.parametrize(
    ("address", "files", "status", "code"),
    [
        (f"{EXPLAIN}?label=fat", [TILE], 422, "bad_class"),
        (f"{EXPLAIN}?member=tiny", [TILE], 422, "bad_member"),
        (f"{EXPLAIN}?format=gif", [TILE], 422, "bad_option"),
        (f"{EXPLAIN}?class=tumor", [TILE], 422, "bad_option"),
        (f"{EXPLAIN}?mpp=0.05", [TILE], 422, "too_small"),
        (EXPLAIN, [TILE, TILE], 422, "one_image"),
        (EXPLAIN, [b"some text that is no image"], 422, "not_an_image"),
        (EXPLAIN, [encode(make_tile(size=128))], 422, "too_large"),
        ("/api/v1/models/nope/explain", [TILE], 404, None),
        ("/api/v1/preview", [TILE, TILE], 422, "one_image"),
        ("/api/v1/preview", [TILE[:200]], 422, "truncated"),
        ("/api/v1/preview?side=9000", [TILE], 422, "bad_option"),
    ],
    ids=lambda value: "" if isinstance(value, list) else None,
)
def test_refusals_free_their_place(client, monkeypatch, address, files, status, code):
    monkeypatch.setattr(evidence, "MAX_WINDOWS", 3)
    response = client.post(address, files=form(files))
    assert response.status_code == status
    assert code in (None, response.json()["error"]["code"])
    admission = client.app.state.service.admission
    assert (admission.tiles.used, admission.bytes.used) == (0, 0)


@pytest.mark.parametrize("route", [EXPLAIN, "/api/v1/preview"])
def test_the_key_is_needed(start, route):
    client = start(api_key="secret")
    assert client.post(route, content=TILE).status_code == 401
    assert client.post(route, content=TILE, headers={"X-API-Key": "secret"}).status_code == 200


def test_a_fault_has_the_device_tested(client, monkeypatch):
    with monkeypatch.context() as broken:
        broken.setattr(Members, "run", lambda *_, **__: 1 / 0)
        assert client.post(EXPLAIN, content=TILE).status_code == 500
        wait_for(lambda: client.get("/health/ready").status_code == 503)
    wait_for(lambda: client.get("/health/ready").status_code == 200)


def test_a_preview_is_the_image_as_the_model_reads_it(client):
    image = make_tile("tumor", (64, 128))
    turned = encode(image, "TIFF", tiffinfo={274: 6})
    assert np.array_equal(picture(client.post("/api/v1/preview", content=turned)), np.rot90(image, -1))
    small = client.post("/api/v1/preview?side=32", content=turned)
    assert picture(small).shape == (32, 16, 3)
    assert (small.headers["x-width"], small.headers["x-height"]) == ("64", "128")


def test_a_client_that_leaves_ends_the_work(server):
    image = encode(np.tile(make_tile(), (24, 24, 1)), "JPEG")
    address = f"{EXPLAIN}?mpp=1"
    gone = {"route": "/api/v1/models/{ref}/explain", "status": "499"}
    with socket.create_connection(("127.0.0.1", server.port)) as link:
        link.sendall(
            f"POST {address} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(image)}\r\n\r\n".encode() + image
        )
        wait_for(lambda: server.metric("histovote_queue_tiles") > 1)
    wait_for(lambda: server.metric("histovote_requests_total", **gone))
    assert server.metric("histovote_queue_tiles") == 0


def test_real_answers_match_the_schema(server):
    schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
    response = server.client.post("/api/v1/explain", files=form([TILE]))
    assert response.status_code == 200
    response.request.read()
    schema["/api/v1/explain"]["POST"].validate_response(response)
