"""What only a real connection shows: bodies that stop, stall or run on."""

import http.client
import json
import socket
import urllib.error
import urllib.request

import httpx
import pytest

from tests.serving import encode, form, wait_for
from tests.synthetic import make_tile

URL = "/api/v1/predict"
TILE = encode(make_tile())
PART = b'--b\r\nContent-Disposition: form-data; name="files"; filename="a.png"\r\n\r\n' + TILE + b"\r\n"
FORM = PART * 2 + b"--b--\r\n"
MULTIPART = {"content-type": "multipart/form-data; boundary=b"}


def begin(server, length, body=b"", path=URL, extra=""):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=30)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: {MULTIPART['content-type']}\r\n{extra}"
    connection.sendall(f"{head}Content-Length: {length}\r\n\r\n".encode() + body)
    return connection


def outcome(connection):
    with connection, http.client.HTTPResponse(connection) as response:
        response.begin()
        error = json.load(response)["error"]
        return response.status, error if isinstance(error, str) else error["code"]


@pytest.mark.parametrize("end", [10, 200, len(PART), len(PART) + 3, len(PART) + 200, len(PART) * 2, -3])
def test_a_form_that_ends_early_is_a_400(server, end):
    response = server.client.post(URL, content=FORM[:end], headers=MULTIPART)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "incomplete_body")


@pytest.mark.parametrize(
    ("path", "error"),
    [(URL, "incomplete_body"), ("/v2/models/toy/infer", "The body ended early, so none of it was used.")],
)
def test_a_body_shorter_than_its_length_is_a_400(server, path, error):
    connection = begin(server, len(FORM) + 5, FORM, path)
    connection.shutdown(socket.SHUT_WR)
    assert outcome(connection) == (400, error)


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        (FORM, "multipart/form-data"),
        (FORM.replace(b"\r\n", b"\n"), MULTIPART["content-type"]),
        (FORM.replace(b"Content-Disposition", b"SECRET"), MULTIPART["content-type"]),
    ],
    ids=["no boundary", "bare newlines", "no disposition"],
)
def test_a_malformed_form_is_a_400(server, body, kind):
    response = server.client.post(URL, content=body, headers={"content-type": kind})
    assert (response.status_code, response.json()["error"]["code"]) == (400, "bad_multipart")
    assert "SECRET" not in response.text


def test_a_name_that_is_not_utf8_does_not_fail_its_file(server):
    body = FORM.replace(b"a.png", "Müller.png".encode("cp1252"), 1)
    results = server.client.post(URL, content=body, headers=MULTIPART).json()["results"]
    assert [(each["source"], each["label"]) for each in results] == [("M\\xfcller.png", "tumor"), ("a.png", "tumor")]


@pytest.mark.parametrize("size", [97, 5000])
def test_a_form_may_come_in_any_pieces(server, size):
    pieces = (FORM[start : start + size] for start in range(0, len(FORM), size))
    results = server.client.post(URL, content=pieces, headers=MULTIPART).json()["results"]
    assert [result["label"] for result in results] == ["tumor", "tumor"]


def test_a_slow_upload_is_a_408_and_holds_nothing_after(registry, serve):
    server = serve(registry.root, "--upload-timeout", 1.5)
    connection = begin(server, len(FORM), FORM[:1000])
    assert server.client.post(URL, content=TILE).status_code == 200
    assert outcome(connection) == (408, "upload_timeout")
    wait_for(lambda: server.metric("histovote_queue_bytes") == 0)


def test_a_pause_in_the_headers_or_the_body_ends_the_connection(registry, serve, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("from histovote.service import uploads; uploads.STALL_SECONDS = 0.3")
    server = serve(registry.root, env={"PYTHONPATH": str(tmp_path)})
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        connection.sendall(b"POST /api/v1/predict HTTP/1.1\r\nHo")
        assert outcome(begin(server, len(FORM), FORM[:1000])) == (408, "upload_timeout")
        assert connection.recv(1) == b""


@pytest.mark.parametrize("extra", ["", "Expect: 100-continue\r\n"])
def test_a_long_body_is_refused_before_it_is_sent(server, extra):
    assert outcome(begin(server, 10**12, extra=extra)) == (413, "body_too_large")


def test_a_long_body_of_no_stated_length_is_refused(server):
    response = server.client.post(URL, content=(bytes(2**20) for _ in range(20)))
    assert (response.status_code, response.json()["error"]["code"]) == (413, "body_too_large")


def test_a_client_that_reads_only_after_sending_still_gets_its_refusal(server):
    with pytest.raises(urllib.error.HTTPError) as refusal:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(server.url + URL, bytes(50 * 2**20))
    with refusal.value as response:
        assert (response.status, json.load(response)["error"]["code"]) == (413, "body_too_large")


@pytest.mark.parametrize(("count", "status"), [(40, 200), (41, 413)])
def test_the_limit_on_files(server, count, status):
    assert server.client.post(URL, files=form([TILE] * count)).status_code == status


def test_bad_http_gets_the_same_shape_of_error(server):
    assert outcome(begin(server, "many")) == (400, "bad_request")


def test_a_client_that_offers_an_upgrade_is_served(server):
    """Java's HttpClient and `curl --http2` offer HTTP/2 in this way."""
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAMAAABkAAQCAAAAAAIAAAAA"}
    with httpx.Client(base_url=server.url, headers=offer, trust_env=False) as client:
        for _ in range(2):
            assert client.post(URL, files=form([TILE])).json()["results"][0]["label"] == "tumor"
