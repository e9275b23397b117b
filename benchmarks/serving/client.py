"""A load client that leaves the cores to the server: requests are built beforehand, and answers are not parsed."""

import itertools
import json
import re
import socket
import statistics
import struct
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from histovote.arrays import Pixels

_BOUNDARY = b"0f3c9a51d7e24b68a1c5e9037bd2486f"
_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)


def form_request(path: str, files: Sequence[bytes]) -> bytes:
    head = b'--%s\r\nContent-Disposition: form-data; name="files"; filename="%d"\r\n\r\n'
    body = b"".join(head % (_BOUNDARY, index) + data + b"\r\n" for index, data in enumerate(files))
    return _post(
        path, f"Content-Type: multipart/form-data; boundary={_BOUNDARY.decode()}", body + b"--%s--\r\n" % _BOUNDARY
    )


def files_request(path: str, files: Sequence[bytes]) -> bytes:
    """The files as one binary BYTES tensor, as tritonclient sends them."""
    data = b"".join(struct.pack("<I", len(file)) + file for file in files)
    return _infer(path, {"name": "files", "datatype": "BYTES", "shape": [len(files), 1]}, data, binary_output=False)


def tiles_request(path: str, tiles: Pixels) -> bytes:
    """Pixels as one binary tensor, with every output in binary, as tritonclient asks by default."""
    tensor = {"name": "tiles", "datatype": "UINT8", "shape": tiles.shape}
    return _infer(path, tensor, tiles.tobytes(), binary_output=True)


def _infer(path: str, tensor: dict[str, object], data: bytes, binary_output: bool) -> bytes:
    inputs = [tensor | {"parameters": {"binary_data_size": len(data)}}]
    header = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": binary_output}}).encode()
    return _post(path, f"Inference-Header-Content-Length: {len(header)}", header + data)


def _post(path: str, header: str, body: bytes) -> bytes:
    return f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\n{header}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body


def connect(port: int) -> socket.socket:
    connection = socket.create_connection(("127.0.0.1", port), timeout=120)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def exchange(connection: socket.socket, request: bytes) -> bytes:
    """The answer's body. Raises ConnectionError unless the status is 200."""
    connection.sendall(request)
    received, total = bytearray(), None
    while total is None or len(received) < total:
        if not (data := connection.recv(1 << 18)):
            raise ConnectionError("The server closed the connection")
        received += data
        if total is None and (end := received.find(b"\r\n\r\n")) >= 0:
            length = _LENGTH.search(received, 0, end)
            total = end + 4 + (int(length[1]) if length else 0)
    if not received.startswith(b"HTTP/1.1 200"):
        raise ConnectionError(received[:600].decode(errors="replace"))
    return bytes(received[end + 4 :])


@dataclass(frozen=True)
class Load:
    requests: int
    requests_a_second: float
    median_seconds: float


def load(port: int, requests: Sequence[bytes], clients: int, seconds: float) -> Load:
    """Each client sends a request as soon as its last is answered. The clock stops at the last answer."""
    turns = itertools.cycle(requests)
    started = time.perf_counter()

    def client(_: int) -> list[float]:
        times: list[float] = []
        with connect(port) as connection:
            while (now := time.perf_counter()) < started + seconds or not times:
                exchange(connection, next(turns))
                times.append(time.perf_counter() - now)
        return times

    with ThreadPoolExecutor(clients) as threads:
        times = list(itertools.chain(*threads.map(client, range(clients))))
    return Load(len(times), len(times) / (time.perf_counter() - started), statistics.median(times))
