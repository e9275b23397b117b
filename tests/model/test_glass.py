from types import SimpleNamespace

from histovote.recipes.workflow import _glass_classes
from tests.synthetic import make_tiles


def test_training_tells_glass_by_its_tiles_or_else_by_its_name():
    tiles, labels = make_tiles(5)
    data = SimpleNamespace(classes=("tumor", "Background", "lympho", "leer"), labels=labels)
    assert _glass_classes(SimpleNamespace(data=data, tiles=tiles)) == ["Background", "leer"]
