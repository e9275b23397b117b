"""Members that are fitted one by one, each on its own backbone. The recipes `default` and `ecnn` use it."""

from functools import partial

import keras

from histovote.errors import UsageError
from histovote_train.networks.classifier import build_classifier
from histovote_train.run import Run


def train(run: Run) -> dict[str, keras.Model]:
    members = run.recipe.members
    teachers = {settings.teacher for settings in members.values() if settings.teacher}
    for name in teachers:
        if name not in members or members[name].teacher:
            raise UsageError("bad_recipe", f"The teacher {name!r} must be a member that has no teacher itself.")
    taught_by = {name: fit_member(run, name) for name in sorted(teachers)}
    return {
        name: fit_member(run, name, taught_by.get(settings.teacher or ""))
        for name, settings in members.items()
        if name not in teachers
    }


def fit_member(run: Run, name: str, teacher: keras.Model | None = None) -> keras.Model:
    settings = run.recipe.members[name]
    return run.fit(
        name, settings, partial(build_classifier, settings, run.tile_size, len(run.classes)), teacher=teacher
    )
