import threading
from contextlib import contextmanager

import pytest
from fastapi.testclient import TestClient

from histovote.model.model import Model
from histovote.service.app import create_app
from histovote.service.settings import Settings
from tests.service.jobs.client import Api
from tests.slides.makers import mosaic, write_svs


@pytest.fixture
def workspace(tmp_path):
    return tmp_path / "workspace"


@pytest.fixture
def api(start, workspace):
    return Api(start(workspace=workspace))


@pytest.fixture
def session(registry, workspace):
    """`with session(**settings) as api` runs a service for the block, so that a test can restart it."""

    @contextmanager
    def session(**settings):
        usual = {
            "ref": "toy",
            "registry": registry.root,
            "device": "cpu",
            "workspace": workspace,
            "poll_interval": 0.02,
        }
        with TestClient(create_app(Settings(**usual | settings)), "http://localhost") as client:
            yield Api(client)

    return session


@pytest.fixture(autouse=True)
def small_maps(monkeypatch):
    """Drawing them at full size would take most of these tests' time."""
    monkeypatch.setattr("histovote.slides.outputs.class_map._PANEL", 64)


@pytest.fixture
def slide(tmp_path):
    """36 tiles of tissue."""
    return write_svs(tmp_path / "slides" / "Case 7.svs", mosaic(6, 6)[0], levels=(4,))


class Pause:
    """Scans stop once they have read `after` tiles, until `over` is set."""

    after = 16
    tiles = 0

    def __init__(self):
        self.over = threading.Event()


@pytest.fixture
def pause(monkeypatch):
    pause, encode = Pause(), Model.encode

    def held(self, tiles, maps=False):
        if not maps:  # It is training.
            return encode(self, tiles)
        if pause.tiles >= pause.after:
            assert pause.over.wait(30)
        pause.tiles += len(tiles)
        return encode(self, tiles, maps)

    monkeypatch.setattr(Model, "encode", held)
    monkeypatch.setattr("histovote.runtime.streams.SUBMISSION_TILES", 4)
    yield pause
    pause.over.set()
