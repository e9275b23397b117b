"""E-CNN: frozen backbones with dense heads, beside the paper's "standard" baselines, which have only a softmax."""

import keras

from histovote.records import Record
from histovote_train.run import Run


class Options(Record):
    baselines: bool = True
    """Also fit a softmax layer on each frozen backbone."""


def train(run: Run) -> dict[str, keras.Model]:
    options = run.options(Options)
    networks = {}
    for name, settings in run.recipe.members.items():
        # Random weights differ from one fit to the next, and so would their features.
        alike = options.baselines and settings.freeze == "all" and settings.weights != "random"
        features = run.folder_for(f"{name}.features", settings) if alike else None
        networks[name] = run.fit(name, settings, features=features)
        if options.baselines:
            label = f"{name}-standard"
            standard = settings.model_copy(update={"freeze": "all", "hidden": (), "dropout": 0})
            run.baselines[label] = run.fit(label, standard, features=features)
    return networks
