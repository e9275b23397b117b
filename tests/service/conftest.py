import threading
from contextlib import ExitStack

import pytest
from fastapi.testclient import TestClient

from histovote.model.model import Model
from histovote.registry import Registry
from histovote.service.app import create_app
from histovote.service.settings import Settings
from tests.serving import WORKERS, run_server
from tests.synthetic import write_version


@pytest.fixture
def start(registry):
    """`start(**settings)` gives a client of an app in this process."""
    with ExitStack() as stack:

        def start(**settings):
            settings = {"ref": "toy", "registry": registry.root, "device": "cpu", "poll_interval": 0.02} | settings
            return stack.enter_context(TestClient(create_app(Settings(**settings)), "http://localhost"))

        yield start


@pytest.fixture
def client(start):
    return start()


@pytest.fixture
def publish(registry, tmp_path_factory):
    """`publish(name, files, **fields)` adds a synthetic version to the registry."""

    def publish(name="toy", files=None, **fields):
        draft = tmp_path_factory.mktemp("draft")
        card = write_version(draft, name, **fields)
        for path, data in (files or {}).items():
            (draft / path).parent.mkdir(exist_ok=True)
            (draft / path).write_bytes(data)
        return registry.publish(draft, card)

    return publish


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """A real service with workers and small limits, which tests share. They must leave its registry alone."""
    draft, registry = tmp_path_factory.mktemp("draft"), Registry(tmp_path_factory.mktemp("registry"))
    registry.publish(draft, write_version(draft))
    with run_server(registry.root, "--max-body-mb", 8, "--max-files", 40, "--workers", WORKERS) as server:
        yield server


class Gate:
    """Holds every batch at the door of `Model.score` until it is opened, and records the batches' sizes."""

    def __init__(self):
        self.opened = threading.Event()
        self.batches = []


@pytest.fixture
def gate(monkeypatch):
    gate, score = Gate(), Model.score

    def held(self, tiles, cascade=False):
        gate.batches.append(len(tiles))
        assert gate.opened.wait(30)
        return score(self, tiles, cascade)

    monkeypatch.setattr(Model, "score", held)
    yield gate
    gate.opened.set()
