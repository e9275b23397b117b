"""`histovote.train`"""

import importlib.util
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from histovote.api.arguments import AnyModel, Labelled, StrPath, Tiles, destination, opened, refuse, report_folder
from histovote.errors import UsageError
from histovote.heads.adaptation.adapt import AdaptSettings, adapt
from histovote.heads.recipe import HeadsRecipe
from histovote.heads.train import train_heads
from histovote.progress import Progress
from histovote.recipes.workflow import Trained, TrainRequest
from histovote.runtime.threads import one_blas_thread
from histovote.slides.readers.find import find_slides
from histovote_train.config import load_recipe, load_settings

_NEEDS_EXTRA = (
    'This recipe fine-tunes networks, which needs the `train` extra: pip install ".[train]" in a clone, or '
    '"FILE.whl[train]" for a wheel. The recipe `default` needs no extra.'
)


@one_blas_thread()
def train(
    data: Tiles,
    name: str | None = None,
    *,
    recipe: StrPath | None = None,
    encoders: str | Sequence[str] = (),
    parent: AnyModel | None = None,
    epochs: int | None = None,
    settings: Mapping[str, Any] | Sequence[str] = (),
    folds: int | None = None,
    repeats: int | None = None,
    out: StrPath | None = None,
    **options: Any,
) -> Trained:
    """Train a model on labelled tiles, or correct `parent` with them, and publish it as the next version of `name`.

    With no `name`, nothing is published: the result's `model` lasts as long as this process, and its `publish` keeps
    it. With `folds` or `repeats` the recipe is only measured. `settings` change the recipe's. `options` are those of
    `evaluate`, such as `labels`, `group_by`, `mpp` and `registry`.

    With `slides`, a folder of slides or feature files, `data` is a table of slides, and the result is a slide model. It
    learns the classes in the column `target`, or `survival` from the two columns of times and events. With `parent`,
    `slides` are only those on which each class's area is measured before and after.
    """
    given, encoders = Labelled.of(data, options), [encoders] if isinstance(encoders, str) else list(encoders)
    if (given.slides is not None and not parent) or given.target or given.survival or given.scheduler:
        from histovote.slide_models import workflow

        unused = {"recipe": recipe, "parent": parent, "mapping": given.mapping, "epochs": epochs, "settings": settings}
        with given.cases(None, unused | {"repeats": repeats}) as cases:
            request = TrainRequest(*destination(name, given.registry), report_folder(out), folds)
            return workflow.train(cases, encoders, request)
    if parent:
        others = {"recipe": recipe, "encoders": encoders, "epochs": epochs, "folds": folds, "repeats": repeats}
        refuse(others, "A model is being adapted, not trained anew.")
    elif given.mapping:
        raise UsageError("bad_option", "Classes are mapped only to those of a model that is adapted.")
    changes = list(_assignments(settings) if isinstance(settings, Mapping) else settings)
    named = {"epochs": epochs, "mpp": given.mpp, "encoders": encoders or None}
    stated = [*_assignments({key: value for key, value in named.items() if value is not None}), *changes]
    chosen = load_settings(AdaptSettings, changes) if parent else load_recipe(str(recipe or "default"), stated)
    if not isinstance(chosen, AdaptSettings | HeadsRecipe) and not importlib.util.find_spec("keras"):
        raise UsageError("no_train_extra", _NEEDS_EXTRA)
    name, models = destination(name, given.registry)
    with (given if parent else replace(given, mpp=None)).tiles("all") as tiles:
        request = TrainRequest(name, models, report_folder(out), folds, repeats)
        if isinstance(chosen, AdaptSettings):
            with opened(parent or "", models, given.device) as model:
                slides = find_slides(given.slides) if given.slides else ()
                return adapt(model, tiles, request, chosen, given.mapping or {}, slides).trained
        if isinstance(chosen, HeadsRecipe):
            return train_heads(tiles, chosen, request, given.device)
        Progress().say("Loading Keras, whose start-up notices can be ignored")
        from histovote_train.pipeline import fine_tune

        return fine_tune(tiles, chosen, request)


def _assignments(settings: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """As `--set` takes them. JSON's numbers, strings and lists are TOML's too."""
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _assignments(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={json.dumps(value, ensure_ascii=False, default=str)}"
