"""Every recipe, from a folder of tiles to a prediction."""

import pytest
from click.testing import CliRunner

from histovote.cli.main import main
from histovote.registry import Registry
from histovote_train.config import recipe_names
from tests.synthetic import make_tile, write_dataset
from tests.training.methods.made import CLASSES, SIZE, TINY, write_masks

# For each recipe: what else makes it quick, how many members it then publishes, and its baselines.
CASES = {
    "deep": (["only=mobilenetv2"], 1, []),
    "ecnn": (["only=mobilenetv2,vgg16"], 2, ["mobilenetv2-standard", "vgg16-standard"]),
    "hve": ([f"tile_size={SIZE}"], 2, ["last-epoch", "last-2"]),
    "deepcon": ([], 1, ["deep-plain", "deep-detrac"]),
    "ecnet": (["epochs=1", "options.masks={masks}", "options.patches=16", "options.srcn_width=4"], 2, []),
    "finetune": (["only=mobilenet", "options.strategies=['frozen','full']"], 1, ["mobilenet-frozen", "mobilenet-full"]),
}


@pytest.mark.parametrize("name", sorted({*recipe_names()} - {"default"}))
def test_a_recipe_trains_publishes_and_predicts(name, tmp_path):
    changes, members, baselines = CASES[name]
    masks = write_masks(tmp_path / "nuclei")
    tiles = write_dataset(tmp_path / "tiles", per_class=12, classes=CLASSES, size=SIZE)
    command = ["train", str(tiles), "--recipe", name, "--name", "made", "--registry", str(tmp_path / "registry")]
    for change in [*TINY, *changes]:
        command += ["--set", change.format(masks=masks)]

    done = CliRunner().invoke(main, command, catch_exceptions=False)

    assert done.exit_code == 0, done.output
    with Registry(tmp_path / "registry").load("made", "cpu") as model:
        [result] = model.predict([make_tile("tumor", SIZE, seed=999)])
    assert result.status == "ok"
    assert list(result.probabilities) == list(CLASSES)
    assert sum(result.probabilities.values()) == pytest.approx(1, abs=1e-3)
    assert len(result.members) == members
    assert list(model.card.metrics["baselines"]) == baselines
    assert any("int8" in member.graphs for member in model.card.members)
    assert str(tmp_path) not in model.card.model_dump_json()
