"""format_1/ is a registry as the first release writes it, holding the synthetic model. It must always open."""

import shutil
from pathlib import Path

from histovote.registry import Registry
from tests.synthetic import CLASSES, make_tile

FOLDER = Path(__file__).with_name("format_1")


def test_it_still_answers():
    registry = Registry(FOLDER)
    registry.resolve("toy@prod").verify()
    with registry.load("toy", "cpu") as model:
        results = model.predict([make_tile(name) for name in CLASSES])
    assert [(result.label, result.verdict) for result in results] == [(name, "confident") for name in CLASSES]


def test_its_removed_number_stays_taken(tmp_path, draft):
    assert Registry(shutil.copytree(FOLDER, tmp_path / "copy")).publish(*draft).number == 3
