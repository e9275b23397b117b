"""converted/ is a format 2 registry of graphs that were rewritten: an import that loops, that import adapted, and a
head on an added transformer with int8 and float16. answers.json has what they gave then. They must always open."""

import json
from pathlib import Path

import numpy as np
import pytest

from histovote.model.integrity import self_test_tiles
from histovote.registry import Registry

FOLDER = Path(__file__).with_name("converted")


@pytest.mark.parametrize("name", ["imported", "adapted", "head"])
def test_it_still_answers(name):
    version = Registry(FOLDER).resolve(name)
    version.verify()
    with version.open("cpu") as model:
        found = model.score(self_test_tiles(model.card.tile_size)).members
    np.testing.assert_allclose(found, json.loads((FOLDER / "answers.json").read_text())[name], atol=0.01)
