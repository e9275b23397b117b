import keras
import numpy as np
import pytest

from histovote_train.config.recipe import load_recipe
from histovote_train.fitting.examples import Examples
from histovote_train.run import Run
from histovote_train.voice import choose_voice

LABELS = np.arange(300) % 3


def reader(start):
    """A network that finds its logits in its input."""
    both = keras.Input((6,))
    return keras.Model(both, both[:, start : start + 3])


@pytest.mark.parametrize(("skill", "voice", "note"), [(-0.5, 0, "always abstains"), (3, 2, "a weight of 2")])
def test_a_member_counts_as_much_as_it_helps_on_validation_tiles(tmp_path, skill, voice, note):
    logits = np.random.default_rng(0).normal(size=(300, 6)) + np.hstack(
        [np.eye(3)[LABELS] * each for each in (skill, 1)]
    )
    run = Run(load_recipe("default"), ("a", "b", "c"), 16, None, Examples(logits, LABELS), tmp_path)
    assert choose_voice(run, "plain", reader(0), [reader(3)]) == voice
    assert note in run.notes[0]
