import threading

import pytest

from histovote.service.jobs.slides.scanning import Scan
from tests.service.jobs.client import Api
from tests.slides.makers import mosaic, write_svs


@pytest.fixture
def workspace(tmp_path):
    return tmp_path / "workspace"


@pytest.fixture
def api(start, workspace):
    return Api(start(workspace=workspace))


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
    pause, score = Pause(), Scan._score

    def held(self, model, tiles):
        if pause.tiles >= pause.after:
            assert pause.over.wait(30)
        pause.tiles += len(tiles)
        return score(self, model, tiles)

    monkeypatch.setattr(Scan, "_score", held)
    monkeypatch.setattr("histovote.runtime.streams.SUBMISSION_TILES", 4)
    yield pause
    pause.over.set()
