"""Members that are fitted one by one, each on its own backbone."""

from functools import partial

import keras

from histovote.records import Record
from histovote_train.abstaining import teach_abstaining
from histovote_train.networks.classifier import build_classifier
from histovote_train.run import Run


def train(run: Run) -> dict[str, keras.Model]:
    run.options(Record)  # It has none, so any is a mistake.
    # A wrong backbone or missing weights should stop the run now, and not after the first member's hours.
    for settings in list(run.recipe.members.values())[1:]:
        build_classifier(settings, run.tile_size, len(run.classes))
    members = run.recipe.members
    networks = {name: fit_member(run, name) for name in members}
    steady = [networks[name] for name in members if not members[name].abstain]
    return {
        name: teach_abstaining(run, name, settings, networks[name], steady) if settings.abstain else networks[name]
        for name, settings in members.items()
    }


def fit_member(run: Run, name: str) -> keras.Model:
    """The member's own fit, before any gate."""
    settings = run.recipe.members[name].model_copy(update={"abstain": False})
    return run.fit(name, settings, partial(build_classifier, settings, run.tile_size, len(run.classes)))
