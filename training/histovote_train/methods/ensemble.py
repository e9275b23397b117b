"""Members that are fitted one by one, each on its own backbone."""

from functools import partial

import keras

from histovote_train.networks.classifier import build_classifier
from histovote_train.run import Run


def train(run: Run) -> dict[str, keras.Model]:
    return {name: fit_member(run, name) for name in run.recipe.members}


def fit_member(run: Run, name: str) -> keras.Model:
    settings = run.recipe.members[name]
    return run.fit(name, settings, partial(build_classifier, settings, run.tile_size, len(run.classes)))
