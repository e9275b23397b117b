"""format_1/ is a registry as the first release writes it, holding the synthetic model. It must always open."""

import shutil
from pathlib import Path

from histovote.registry import Registry
from histovote.registry.pack import import_pack, write_pack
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


def test_its_pack_is_imported_once_under_another_name(tmp_path, empty):
    write_pack(Registry(FOLDER).resolve("toy"), pack := tmp_path / "toy.zip")
    assert [import_pack(empty, pack, "other").number for _ in range(2)] == [1, 1]
