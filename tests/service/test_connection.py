"""Limits on the parts of a request that are not its body."""

import http.client
import json
import socket

import pytest

from tests.serving import encode
from tests.synthetic import make_tile

TILE = encode(make_tile())
GET = b"GET /health/live HTTP/1.1\r\nHost: localhost\r\n"
POST = b"POST /api/v1/predict HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
CHUNK = b"%x\r\n%b\r\n" % (len(TILE), TILE)
LONG = b"a" * 70_000


def ask(connection, request):
    connection.sendall(request)
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status, json.load(response)


@pytest.fixture
def connection(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=10) as connection:
        yield connection


TOO_LARGE = {
    "one header": GET + b"X: " + LONG + b"\r\n\r\n",
    "a header with no end": GET + b"X: " + LONG,
    "a name with no end": GET + LONG,
    "40 MiB": GET + b"X: " + b"a" * 40 * 2**20 + b"\r\n\r\n",
    "many headers": GET + b"X: a\r\n" * 100 + b"\r\n",
    "the request line": b"GET /?" + LONG,
    "blank lines": b"\r\n" * 70_000,
    "a trailer": POST + CHUNK + b"0\r\nX: " + LONG + b"\r\n\r\n",
    "many trailers": POST + CHUNK + b"0\r\n" + b"X: a\r\n" * 100 + b"\r\n",
    "a chunk extension": POST + b"1;" + LONG + b"\r\na\r\n0\r\n\r\n",
    "many chunk extensions": POST + (b"1;" + b"a" * 1000 + b"\r\na\r\n") * 100,
}


@pytest.mark.parametrize("case", TOO_LARGE)
def test_too_much_outside_the_body_is_a_431(connection, case):
    status, body = ask(connection, TOO_LARGE[case])
    assert (status, body["error"]["code"]) == (431, "headers_too_large")


def test_each_request_of_a_connection_may_come_near_the_limits(connection):
    for _ in range(3):
        assert ask(connection, GET + b"Cookie: " + b"a" * 60_000 + b"\r\n" + b"X: a\r\n" * 98 + b"\r\n")[0] == 200


def test_small_chunks_extensions_and_trailers_are_taken(connection):
    padded = TILE + bytes(20_000)
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in padded)
    status, body = ask(connection, POST + chunks + b"0;a=b\r\nHost: not.a.header.example\r\n\r\n")
    assert (status, body["results"][0]["label"]) == (200, "tumor")


def test_only_so_many_requests_wait_on_one_connection(connection):
    connection.sendall((GET + b"\r\n") * 500)
    with connection.makefile("rb") as answers:
        text = answers.read()
    assert 30 < text.count(b"HTTP/1.1 200") < 40
    assert text.count(b"connection: close") == 1


@pytest.mark.parametrize("line", [b"GET /\xff HTTP/1.1", b"CONNECT localhost:1 HTTP/1.1", b"GET http:// HTTP/1.1"])
def test_a_bad_request_line_is_a_400_in_json(connection, line):
    status, body = ask(connection, line + b"\r\nHost: localhost\r\n\r\n")
    assert (status, body["error"]["code"]) == (400, "bad_request")


@pytest.mark.parametrize("size", [10, 70_000, 600_000])
def test_bodies_of_any_size_may_follow_each_other_and_what_follows_the_last_is_ignored(connection, size):
    body = TILE + bytes(size)
    head = b"POST /api/v1/predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n" % len(body)
    connection.sendall((head + b"\r\n" + body) * 2 + head + b"Connection: close\r\n\r\n" + body + b"not HTTP")
    with connection.makefile("rb") as answers:
        assert answers.read().count(b'"status":"ok"') == 3
