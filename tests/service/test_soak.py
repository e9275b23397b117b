"""Short runs of benchmarks/soak.py, on the synthetic model."""

import numpy as np
import pytest

from benchmarks import soak
from tests.serving import WORKERS, encode
from tests.synthetic import make_tiles


@pytest.fixture
def versions(registry, tmp_path):
    return soak.TwoVersions(tmp_path, registry, "toy", [encode(tile, "TIFF") for tile in make_tiles(4)[0]])


def test_overload_gives_only_right_answers_and_503s(versions):
    found = soak.overload(versions, 21, 1, "--queue-tiles", 12)
    assert found["right"] and found["503"]
    assert found["wrong"] == found["lost"] == 0


def test_swaps_lose_no_request_and_each_answer_names_its_version(versions):
    assert not np.allclose(*versions.expected.values(), atol=1e-4)
    found = soak.swaps(versions, 4, "--poll-interval", 0.02, "--workers", WORKERS)
    assert found["wrong"] == found["lost"] == found["503"] == 0


def test_memory_does_not_grow_with_the_tiles_served(versions):
    found = soak.growth(versions, 2000)
    assert found["wrong"] == found["lost"] == found["503"] == 0
    assert found["MB after all"] <= 1.1 * found["MB after a tenth"]
