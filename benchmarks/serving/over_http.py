"""The cases that each server is timed on."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.serving.client import connect, exchange, load, tiles_request
from benchmarks.serving.servers import Server, start
from benchmarks.serving.workload import Workload

Figures = dict[str, float]


@dataclass(frozen=True)
class Case:
    clients: int
    tiles: int
    kind: str


CASES = {
    "1x1": Case(1, 1, "TIFF"),
    "16x1": Case(16, 1, "TIFF"),
    "1x25": Case(1, 25, "TIFF"),
    "4x25": Case(4, 25, "TIFF"),
    "16x1-png": Case(16, 1, "PNG"),
    "4x25-png": Case(4, 25, "PNG"),
    "16x1-jpeg": Case(16, 1, "JPEG"),
    "4x25-jpeg": Case(4, 25, "JPEG"),
    "16x1-v2": Case(16, 1, "tensor"),
    "4x25-v2": Case(4, 25, "tensor"),
}
CASE_NAMES = [*CASES, "region"]


def time_server(server: Server, work: Workload, environments: Path, cases: list[str], seconds: float) -> Figures:
    """Tiles/s under each case's name, and CPU microseconds a tile under `NAME cpu`. Also the figures of no case."""
    with start(server, work, environments) as running:
        figures = {"ready": running.ready_seconds}
        # This also warms the server.
        labels = _labels(server, work, running.port)
        if work.images.labels is not None and not work.is_free:
            figures["accuracy"] = 100 * float(np.mean(labels == work.images.labels))
        for name in cases:
            if name == "region":
                figures[name] = load(running.port, [server.request([work.images.region])], 1, 0).median_seconds
            elif requests := requests_for(server, work, case := CASES[name]):
                before = running.cpu_seconds()
                measured = load(running.port, requests, case.clients, seconds)
                figures[f"{name} cpu"] = 1e6 * (running.cpu_seconds() - before) / (measured.requests * case.tiles)
                figures[name] = measured.requests_a_second * case.tiles
                if name == "1x1":
                    figures["latency"] = 1000 * measured.median_seconds
            figures["memory"] = max(figures.get("memory", 0), running.megabytes())
        return figures


def requests_for(server: Server, work: Workload, case: Case) -> list[bytes]:
    """None, if the server takes no tensors."""
    tiles = work.images.tiles
    parts = [slice(first, first + case.tiles) for first in range(0, len(tiles) - case.tiles + 1, case.tiles)]
    if case.kind != "tensor":
        return [server.request(work.images.files[case.kind][part]) for part in parts]
    return [tiles_request(server.tensor_path.format(work.ref), tiles[part]) for part in parts if server.tensor_path]


def _labels(server: Server, work: Workload, port: int) -> np.ndarray:
    """Each tile's likeliest class, which shows that the server does the work that it is timed on."""
    rows, classes = [], work.card.classes
    with connect(port) as connection:
        for request in requests_for(server, work, CASES["1x25"]):
            answer = json.loads(exchange(connection, request))
            if server.peer == "triton":
                rows += np.reshape(answer["outputs"][0]["data"], (-1, len(classes))).tolist()
            else:
                rows += [[each["probabilities"][name] for name in classes] for each in answer["results"]]
    return np.argmax(rows, axis=1)
