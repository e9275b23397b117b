import csv

import numpy as np
import pytest

from histovote.model.results import Prediction
from tests.serving import assert_same, encode, form
from tests.synthetic import CLASSES, MEMBERS, make_mosaic, make_tile, make_tiles

URL = "/api/v1/predict"
TILE = encode(make_tile("stroma"))


def test_results_keep_their_order_and_match_the_library(client, model):
    tiles, labels = make_tiles(10)
    files = [encode(tile, kind) for tile, kind in zip(tiles, ["PNG", "TIFF", "BMP", "PNG"] * 10, strict=True)]
    body = Prediction.model_validate_json(client.post(URL, files=form(files)).content)
    assert (body.model.name, body.model.version, body.fusion) == ("toy", 1, "product")
    assert [(result.index, result.source) for result in body.results] == [(n, f"{n}.png") for n in range(40)]
    assert [result.label for result in body.results] == [CLASSES[label] for label in labels]
    assert list(body.results[0].members) == list(MEMBERS)
    assert_same(body.model_dump()["results"], model.predict(files))


@pytest.mark.parametrize(
    "options",
    [{"fusion": "mean"}, {"fusion": "majority"}, {"mpp": 0.25}, {"mpp": 1}, {"cascade": True}, {"grid": True}],
    ids=str,
)
@pytest.mark.parametrize("url", [URL, "/api/v1/models/toy@1/predict"])
def test_options_mean_what_they_do_in_the_library(client, model, url, options):
    files = [TILE, encode(make_mosaic([["tumor", "stroma"], ["lympho", "stroma"]])), b"text"]
    body = client.post(url, params=options, files=form(files)).json()
    assert body["fusion"] == options.get("fusion", "product")
    assert_same(body["results"], model.predict(files, **options))


def test_images_larger_than_a_batch_decodes(client, model):
    files = [TILE, encode(make_tile("tumor", (1100, 1000)), "BMP"), TILE]
    results = client.post(URL, files=form(files), params={"grid": True}).json()["results"]
    assert results[1]["scale"]["windows"] > 200
    assert_same(results, model.predict(files, grid=True))


def test_an_oversized_image_is_refused_with_the_real_limit(client):
    header = bytearray(encode(make_tile(), "BMP"))
    header[18:26] = (20_000).to_bytes(4, "little") * 2
    error = client.post(URL, content=bytes(header)).json()["results"][0]["error"]
    assert error["code"] == "too_large"
    assert "50 megapixels" in error["message"]


@pytest.mark.parametrize("kind", [None, "image/png", "application/octet-stream", "application/x-www-form-urlencoded"])
def test_one_image_as_the_body(client, kind):
    [result] = client.post(URL, content=TILE, headers={"content-type": kind} if kind else {}).json()["results"]
    assert (result["label"], result["source"]) == ("stroma", None)


def test_a_bad_file_costs_the_others_nothing(client):
    response = client.post(URL, files=form([b"SECRET text", TILE, b"", TILE[:200]]))
    assert response.status_code == 200
    codes = [result["error"] and result["error"]["code"] for result in response.json()["results"]]
    assert codes == ["not_an_image", None, "empty", "truncated"]
    assert "SECRET" not in response.text


def test_only_bad_files_give_422_with_the_same_body(client):
    response = client.post(URL, files=form([b"one", b"two"]))
    assert response.status_code == 422
    assert [result.status for result in Prediction.model_validate_json(response.content).results] == ["error"] * 2


@pytest.mark.parametrize("name", ["Müller 标本.png", "<img src=x>.png", "../../a.png", "=1+1", "a;b=c.png"])
def test_file_names_come_back_as_sent(client, name):
    assert client.post(URL, files=[("files", (name, TILE))]).json()["results"][0]["source"] == name


@pytest.mark.parametrize(
    ("method", "url", "sent", "status", "code", "hint"),
    [
        ("POST", URL, {}, 422, "no_files", "`files`"),
        ("POST", URL, {"files": {"file": TILE}}, 422, "unknown_field", "`files`"),
        ("POST", URL, {"files": {"files": TILE}, "data": {"mpp": "1"}}, 422, "unknown_field", "?mpp="),
        ("POST", f"{URL}?fusion=vote", {"content": TILE}, 422, "bad_option", "'majority'"),
        ("POST", f"{URL}?mmp=0.25", {"content": TILE}, 422, "bad_option", "mmp"),
        *[("POST", f"{URL}?mpp={x}", {"content": TILE}, 422, "bad_option", "mpp") for x in (0, -1, "nan", "0,5", 1e9)],
        ("POST", URL, {"content": TILE, "headers": {"content-encoding": "gzip"}}, 415, "compressed_body", "Send"),
        ("POST", "/api/v1/models/other/predict", {"content": TILE}, 404, "model_not_found", "toy"),
        ("POST", "/api/v1/models/toy@7/predict", {"content": TILE}, 404, "model_not_found", "Versions: 1"),
        ("GET", "/api/v1/models/..%5Ctoy", {}, 404, "model_not_found", "name@3"),
        ("GET", URL, {}, 405, "method_not_allowed", "/docs"),
        ("GET", "/nothing", {}, 404, "not_found", "/docs"),
    ],
)
def test_errors_have_one_shape_and_name_the_cause(client, method, url, sent, status, code, hint):
    response = client.request(method, url, **sent)
    message = response.json()["error"]["message"]
    option = {"option": name} if (name := response.json()["error"].get("option")) else {}
    assert (response.status_code, response.json()) == (status, {"error": {"code": code, "message": message, **option}})
    assert not name or (code == "bad_option" and f"query.{name}:" in message)
    assert hint in message


def test_a_model_without_a_scale_resizes_a_large_image(start, publish):
    publish("whole", mpp=None, tile_size=32)
    image = np.repeat(np.repeat(make_tile("lympho", 32), 40, 0), 40, 1)
    [result] = start().post("/api/v1/models/whole/predict", content=encode(image)).json()["results"]
    assert result["scale"] == {"mpp": None, "source": "none", "windows": 1}


def test_awkward_files_get_the_library_s_results(client, model, real_data):
    folder = real_data.parent / "awkward"
    with (folder / "expected.csv").open() as table:
        files = [(folder / next(iter(row.values()))).read_bytes() for row in csv.DictReader(table)]
    assert_same(client.post(URL, files=form(files)).json()["results"], model.predict(files))


def test_results_that_the_page_holds_come_back_as_csv(client):
    held = {"index": 0, "source": "=a.png", "status": "ok", "verdict": "confident", "probabilities": {"b": 0.5}}
    response = client.post("/api/v1/csv", json={"classes": ["a", "b"], "results": [held], "header": False})
    assert response.text == "'=a.png,ok,confident,,,,0.5,,,,,,,,,\r\n"
    assert client.post("/api/v1/csv", json={"classes": ["a"], "results": [held] * 201}).status_code == 422
