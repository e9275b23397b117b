"""Fixtures for every test. None reads or writes the user's own registry or settings."""

import os
from pathlib import Path

import pytest
from hypothesis import settings

from histovote.model.model import Model
from histovote.registry import Registry
from tests.synthetic import write_version

pytest_plugins = ["tests.runtime.stand_in", "tests.serving"]

settings.register_profile("histovote", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("histovote")


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("HISTOVOTE_") and not name.startswith("HISTOVOTE_TEST_"):
                patch.delenv(name)
        patch.setenv("HISTOVOTE_REGISTRY", str(tmp_path_factory.mktemp("default-registry")))
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("user-data")))
        yield


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets that HISTOVOTE_TEST_DATA names."""
    if not (folder := os.environ.get("HISTOVOTE_TEST_DATA")):
        pytest.skip("HISTOVOTE_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture
def registry(tmp_path_factory):
    """A registry of this test's own, holding the synthetic model as `toy@1`."""
    draft = tmp_path_factory.mktemp("draft")
    registry = Registry(tmp_path_factory.mktemp("registry"))
    registry.publish(draft, write_version(draft))
    return registry


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The synthetic model, loaded once and shared: don't close it or change its folder."""
    folder = tmp_path_factory.mktemp("toy")
    write_version(folder)
    with Model.open(folder, "cpu") as model:
        yield model
