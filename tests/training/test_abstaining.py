import keras
import numpy as np
import pytest

from histovote_train.config.recipe import load_recipe
from histovote_train.fitting.examples import Examples
from histovote_train.methods import ensemble
from histovote_train.run import Run
from tests.synthetic import CLASSES, make_tiles


@pytest.mark.parametrize("hidden", [[], [32, 16]])
def test_a_member_answers_in_its_labs_colours_and_abstains_in_others(tmp_path, hidden):
    changes = ["only=resnet18-plain", "weights=random", "stages=1", "epochs=6", "batch_size=16"]
    changes += ["least_steps=1", f"hidden={hidden}"]
    train, validation = (Examples(*make_tiles(count, CLASSES[:3], 24, seed)) for seed, count in enumerate((64, 8)))
    run = Run(load_recipe("default", changes), CLASSES[:3], 24, train, validation, tmp_path)

    [network] = ensemble.train(run).values()

    def answers(tiles):
        return keras.ops.convert_to_numpy(keras.ops.softmax(network(np.float32(tiles))))

    own, paler = answers(validation.inputs), answers(255 * (validation.inputs / 255) ** [0.5, 0.35, 0.15])
    assert np.mean(own.argmax(1) == validation.labels) > 0.9
    assert np.median(own.max(1)) > 0.7
    assert np.median(paler.max(1)) < 0.45


def test_a_member_with_other_settings_gets_a_gate_of_its_own(tmp_path, capsys):
    tiles = Examples(*make_tiles(4, CLASSES[:2], 24))
    for rate in (0.001, 0.002):
        recipe = load_recipe(
            "default", ["only=resnet18-plain", "weights=random", "stages=1", "epochs=1", f"rate={rate}"]
        )
        ensemble.train(Run(recipe, CLASSES[:2], 24, tiles, tiles, tmp_path))
    said = capsys.readouterr().err
    assert said.count("resnet18-plain-gate: epoch 1/") == 2
    assert "already fitted" not in said
