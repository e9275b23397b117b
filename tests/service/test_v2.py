import base64
import json

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

from histovote.service.routes import v2
from histovote.service.uploads import MAX_LISTS
from tests.serving import encode
from tests.synthetic import CLASSES, MEMBERS, make_mosaic, make_tiles

URL = "/v2/models/toy/infer"
TILES, LABELS = make_tiles(1)
OUTPUTS = ["probabilities", *(f"probabilities_{name}" for name in MEMBERS), "label", "verdict", "reason"]


@pytest.fixture
def peer(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        yield client


def tiles_input(tiles=TILES, binary=True):
    return [triton.InferInput("tiles", tiles.shape, "UINT8").set_data_from_numpy(tiles, binary)]


def images_input(files):
    return [triton.InferInput("images", [len(files)], "BYTES").set_data_from_numpy(np.array(files, object))]


def texts(answer, name):
    return [text.decode() if isinstance(text, bytes) else text for text in answer.as_numpy(name)]


def table(votes):
    return np.array([[vote.probabilities[name] for name in CLASSES] for vote in votes])


def test_health_and_metadata(peer):
    assert peer.is_server_live() and peer.is_server_ready()
    assert peer.is_model_ready("toy") and peer.is_model_ready("toy", "1") and peer.is_model_ready("toy@default")
    assert not peer.is_model_ready("toy", "2") and not peer.is_model_ready("other")
    assert peer.get_server_metadata()["extensions"] == ["binary_tensor_data"]
    metadata = peer.get_model_metadata("toy")
    assert metadata == peer.get_model_metadata("toy", "1")
    assert (metadata["versions"], metadata["classes"]) == (["1"], list(CLASSES))
    assert metadata["inputs"][0] == {"name": "tiles", "datatype": "UINT8", "shape": [-1, 64, 64, 3]}
    assert [output["name"] for output in metadata["outputs"]] == OUTPUTS


@pytest.mark.parametrize("sent", ["binary", "json", "images"])
@pytest.mark.parametrize("binary", [None, [False] * 7, [True, False] * 3 + [True]], ids=["default", "json", "mixed"])
def test_inference_matches_the_library(peer, model, sent, binary):
    inputs = (
        images_input([encode(tile) for tile in TILES]) if sent == "images" else tiles_input(binary=sent == "binary")
    )
    outputs = binary and [triton.InferRequestedOutput(*pair) for pair in zip(OUTPUTS[::-1], binary, strict=True)]
    answer, expected = peer.infer("toy", inputs, outputs=outputs, request_id="r1"), model.predict(TILES)
    assert answer.get_response().items() >= {"id": "r1", "model_name": "toy", "model_version": "1"}.items()
    assert answer.as_numpy("probabilities") == pytest.approx(table(expected), abs=1e-4)
    for name in MEMBERS:
        votes = [result.members[name] for result in expected]
        assert answer.as_numpy(f"probabilities_{name}") == pytest.approx(table(votes), abs=1e-4)
    assert texts(answer, "label") == [CLASSES[label] for label in LABELS]
    assert texts(answer, "verdict") == [result.verdict for result in expected]


@pytest.mark.parametrize("options", [{"fusion": "majority"}, {"cascade": True}, {"mpp": 0.4}], ids=str)
def test_parameters(peer, model, options):
    answer = peer.infer("toy", tiles_input(), model_version="1", parameters=options, priority=1, timeout=9)
    assert answer.as_numpy("probabilities") == pytest.approx(table(model.predict(TILES, **options)), abs=1e-4)
    assert (answer.get_output("probabilities_large") is None) == ("cascade" in options)


def test_keys_that_standard_clients_add_are_taken(peer, server):
    assert texts(peer.infer("toy", tiles_input(), sequence_id=7, sequence_start=True), "label")[0] == "tumor"
    tensor = {"name": "tiles", "datatype": "UINT8", "shape": [1, 64, 64, 3], "data": TILES[:1].tolist()}
    added = {"parameters": {"content_type": "np", "headers": None}}
    body = {"model_name": "toy", "inputs": [tensor | added], **added}
    assert server.client.post(URL, json=body).status_code == 200
    assert server.client.post(URL, json=body | {"mpp": 0.25}).status_code == 400


def test_a_mixed_image_has_no_label(peer):
    answer = peer.infer("toy", images_input([encode(make_mosaic([["tumor", "stroma"]]))]))
    assert (texts(answer, "verdict"), texts(answer, "label")) == (["mixed"], [""])


@pytest.mark.parametrize(
    ("name", "inputs", "more", "status", "hint"),
    [
        ("other", tiles_input(), {}, "404", "no model 'other'"),
        ("toy", tiles_input(TILES.transpose(0, 3, 1, 2)), {}, "400", r"\[N, 64, 64, 3\]"),
        ("toy", images_input([encode(TILES[0]), b"text"]), {}, "400", "Element 1: .*not an image"),
        ("toy", images_input([b"x"] * 41), {}, "413", "--max-files"),
        ("toy", tiles_input(), {"outputs": [triton.InferRequestedOutput("logits")]}, "400", "probabilities_small"),
        ("toy", tiles_input(), {"outputs": [triton.InferRequestedOutput("label", class_count=2)]}, "400", "classif"),
        ("toy", tiles_input(), {"parameters": {"fusion": "vote"}}, "400", "'majority'"),
        ("toy", tiles_input(), {"parameters": {"MPP": 0.25}}, "400", "parameters.MPP"),
        ("toy", tiles_input(), {"query_params": {"mpp": "0.25"}}, "400", "not in the query"),
        ("toy", tiles_input(), {"request_compression_algorithm": "gzip"}, "415", "uncompressed"),
    ],
)
def test_the_client_can_read_our_errors(peer, name, inputs, more, status, hint):
    with pytest.raises(InferenceServerException, match=hint) as error:
        peer.infer(name, inputs, **more)
    assert error.value.status() == status


@pytest.mark.parametrize(
    "tensor",
    [
        {"name": "tiles", "datatype": "UINT8", "shape": [1, 64, 64, 3], "data": TILES[:1].tolist()},
        {
            "name": "images",
            "datatype": "BYTES",
            "shape": [1, 1],
            "data": [[base64.b64encode(encode(TILES[0])).decode()]],
        },
    ],
    ids=["nested", "base64"],
)
def test_plain_json(server, tensor):
    body = server.client.post(URL, json={"inputs": [tensor], "outputs": [{"name": "label"}]}).json()
    assert body["outputs"] == [{"name": "label", "datatype": "BYTES", "shape": [1], "data": ["tumor"]}]


@pytest.mark.parametrize(
    ("fields", "tail", "hint"),
    [
        ({"data": [256, 0, 0]}, b"", "0 to 255"),
        ({"data": [0.5, 0, 0]}, b"", "0 to 255"),
        ({"data": 10**12}, b"", "0 to 255"),
        ({"data": ["SECRET"]}, b"", "0 to 255"),
        ({"data": [1, 2]}, b"", "don't fill"),
        ({"data": [], "shape": [0, 64, 64, 3]}, b"", "empty"),
        ({"data": [1], "shape": [-1]}, b"", "shape"),
        ({"data": [1.0], "datatype": "FP32"}, b"", "UINT8"),
        ({}, b"", "either"),
        ({"data": [1, 2, 3], "parameters": {"mpp": 0.25}}, b"", "inputs.0.parameters.mpp"),
        ({"parameters": {"binary_data_size": 3}}, b"ab", "binary_data_size"),
        ({"parameters": {"binary_data_size": 3}}, b"abcd", "binary_data_size"),
        ({"name": "images", "datatype": "BYTES", "data": ["SECRET!"], "shape": [1]}, b"", "base64"),
        (
            {"name": "images", "datatype": "BYTES", "parameters": {"binary_data_size": 5}, "shape": [1]},
            b"\x09\0\0\0a",
            "hold",
        ),
        (
            {"name": "images", "datatype": "BYTES", "parameters": {"binary_data_size": 5}, "shape": [2]},
            b"\x01\0\0\0a",
            "hold",
        ),
    ],
)
def test_bad_tensors(server, fields, tail, hint):
    head = json.dumps({"inputs": [{"name": "tiles", "datatype": "UINT8", "shape": [1, 1, 1, 3], **fields}]}).encode()
    response = server.client.post(URL, content=head + tail, headers={v2.LENGTH_HEADER: str(len(head))})
    assert (response.status_code, list(response.json())) == (400, ["error"])
    assert hint in response.json()["error"]
    assert "SECRET" not in response.text


@pytest.mark.parametrize(
    ("body", "length"),
    [(b"{}", "3"), (b"{}", "-1"), (b"{}\xff", None), (b"[" * 10**5, None)],
    ids=["past the end", "negative", "binary", "deep"],
)
def test_bad_envelopes(server, body, length):
    response = server.client.post(URL, content=body, headers={v2.LENGTH_HEADER: length} if length else {})
    assert response.status_code == 400
    assert v2.LENGTH_HEADER in response.json()["error"]


@pytest.mark.parametrize(("text", "limit"), [(b"0", v2.MAX_JSON_BYTES), (b"[],", MAX_LISTS), (b'"a":0,', 10_000)])
def test_long_json_is_refused(client, text, limit):
    response = client.post(URL, content=text * (limit + 1))
    assert response.status_code == 413
    assert "The JSON" in response.json()["error"]
