"""Members that are fitted one by one, each on its own backbone."""

import keras

from histovote.records import Record
from histovote_train.networks.classifier import build_classifier
from histovote_train.run import Run


def train(run: Run) -> dict[str, keras.Model]:
    run.options(Record)  # It has none, so any is a mistake.
    # A wrong backbone or missing weights should stop the run now, and not after the first member's hours.
    for settings in list(run.recipe.members.values())[1:]:
        build_classifier(settings, run.tile_size, len(run.classes))
    return {name: run.fit(name, settings) for name, settings in run.recipe.members.items()}
