import pytest

from histovote.registry import Registry
from tests.synthetic import write_version


@pytest.fixture
def draft(tmp_path):
    """What `publish` takes: a folder and its card."""
    folder = tmp_path / "draft"
    return folder, write_version(folder, trust=False)


@pytest.fixture
def empty(tmp_path):
    return Registry(tmp_path / "empty")


@pytest.fixture(autouse=True)
def bundled(tmp_path, monkeypatch):
    """The bundled registry's folder, swapped for an empty one."""
    monkeypatch.setattr("histovote.registry.BUNDLED", tmp_path / "bundled")
    return tmp_path / "bundled"
