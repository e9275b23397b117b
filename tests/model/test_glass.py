from types import SimpleNamespace

from histovote.data.tile_store import DiskArray
from histovote.recipes.workflow import _glass_classes
from tests.synthetic import make_tiles


def test_training_tells_glass_by_its_tiles_or_else_by_its_name(tmp_path):
    tiles, labels = make_tiles(5)
    data = SimpleNamespace(classes=("tumor", "Background", "lympho", "leer"), labels=labels)
    dataset = SimpleNamespace(data=data, tiles=DiskArray.write(tmp_path, [tiles]))
    assert _glass_classes(dataset) == [
        "Background",
        "leer",
    ]
