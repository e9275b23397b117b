"""The cases that each server is timed on."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.serving.client import connect, exchange, load
from benchmarks.serving.servers import Server, start
from benchmarks.serving.workload import Workload

Figures = dict[str, float]


@dataclass(frozen=True)
class Case:
    clients: int
    tiles: int
    kind: str = "TIFF"


CASES = {
    "1x1": Case(1, 1),
    "16x1": Case(16, 1),
    "1x25": Case(1, 25),
    "4x25": Case(4, 25),
    "1x32": Case(1, 32),
    "16x32": Case(16, 32),
    "png": Case(4, 25, "PNG"),
    "jpeg": Case(4, 25, "JPEG"),
}
CASE_NAMES = [*CASES, "region"]


def time_server(server: Server, work: Workload, environments: Path, cases: list[str], seconds: float) -> Figures:
    """Tiles/s under each case's name, and `latency`, `region`, `ready`, `memory` and `accuracy`."""
    with start(server, work, environments) as running:
        figures = {"ready": running.ready_seconds}
        # This also warms the server.
        labels = _labels(server, work, running.port)
        if work.labels is not None:
            figures["accuracy"] = 100 * float(np.mean(labels == work.labels))
        for name in cases:
            if name == "region":
                figures[name] = load(running.port, [server.request([work.region])], 1, 0).median_seconds
                continue
            case = CASES[name]
            files = work.files[case.kind]
            starts = range(0, len(files) - case.tiles + 1, case.tiles)
            requests = [server.request(files[first : first + case.tiles]) for first in starts]
            measured = load(running.port, requests, case.clients, seconds)
            figures[name] = measured.requests_a_second * case.tiles
            if name == "1x1":
                figures["latency"] = 1000 * measured.median_seconds
        return figures | {"memory": running.peak_megabytes()}


def _labels(server: Server, work: Workload, port: int) -> np.ndarray:
    """Each tile's likeliest class, which shows that the server does the work that it is timed on."""
    rows = []
    with connect(port) as connection:
        for first in range(0, len(work.tiles), 25):
            answer = json.loads(exchange(connection, server.request(work.files["TIFF"][first : first + 25])))
            if server.peer == "triton":
                rows += np.reshape(answer["outputs"][0]["data"], (-1, len(work.card.classes))).tolist()
            else:
                rows += [[each["probabilities"][name] for name in work.card.classes] for each in answer["results"]]
    return np.argmax(rows, axis=1)
