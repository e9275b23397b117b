"""`histovote.train`"""

import importlib.util
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from histovote.api.arguments import AnyModel, StrPath, Tiles, destination, labelled_tiles, opened, report_folder
from histovote.errors import UsageError
from histovote.heads.adaptation.adapt import AdaptSettings, adapt
from histovote.heads.recipe import HeadsRecipe
from histovote.heads.train import train_heads
from histovote.names import DeviceChoice
from histovote.progress import Progress
from histovote.registry import Registry
from histovote.slides.readers.find import find_slides
from histovote.training.workflow import Trained, TrainRequest
from histovote_train.config import load_recipe, load_settings

_NEEDS_EXTRA = (
    'This recipe fine-tunes networks, which needs the `train` extra: pip install ".[train]" in a clone, or '
    '"FILE.whl[train]" for a wheel. The recipe `default` needs no extra.'
)


def train(
    data: Tiles,
    name: str | None = None,
    *,
    labels: Iterable[object] | None = None,
    groups: Iterable[object] | None = None,
    recipe: StrPath | None = None,
    encoders: str | Sequence[str] = (),
    parent: AnyModel | None = None,
    mapping: Mapping[str, str] | None = None,
    group_by: str | None = None,
    exclude: Sequence[str] = (),
    columns: Mapping[str, str] | None = None,
    grades: Sequence[str] = (),
    mpp: float | None = None,
    epochs: int | None = None,
    settings: Mapping[str, Any] | Sequence[str] = (),
    folds: int | None = None,
    repeats: int | None = None,
    out: StrPath | None = None,
    slides: StrPath | Iterable[StrPath] | None = None,
    target: str | None = None,
    survival: str | Sequence[str] | None = None,
    scheduler: Any = None,
    device: DeviceChoice = "auto",
    registry: StrPath | None = None,
) -> Trained:
    """Train a model on labelled tiles, or correct `parent` with them, and publish it as the next version of `name`.

    With no `name`, nothing is published: the result's `model` lasts as long as this process, and its `publish` keeps
    it. With `folds` or `repeats` the recipe is only measured. `settings` change the recipe's.

    With `slides`, a folder of slides or feature files, `data` is a table of slides, and the result is a slide model. It
    learns the classes in the column `target`, or `survival` from the two columns of times and events. With `parent`,
    `slides` are only those on which each class's area is measured before and after.
    """
    if (slides is not None and not parent) or target or survival or scheduler:
        from histovote.api.patients import LabelledSlides

        unused: dict[str, object] = {
            "labels": labels,
            "groups": groups,
            "group_by": group_by,
            "exclude": exclude,
            "grades": grades,
            "recipe": recipe,
        }
        unused |= {"from": parent, "map": mapping, "epochs": epochs, "set": settings, "repeats": repeats}
        table = LabelledSlides(
            data, slides, target, survival, columns, mpp, scheduler, device, Registry(registry), unused
        )
        request = TrainRequest(*destination(name, registry), report_folder(out), folds)
        return table.train(request, [encoders] if isinstance(encoders, str) else encoders)
    others = {"recipe": recipe, "encoder": encoders, "epochs": epochs, "folds": folds, "repeats": repeats}
    if parent and (clash := next((option for option, value in others.items() if value), None)):
        raise UsageError("bad_option", "A model is being adapted, not trained anew.", clash, "Leave out {}.")
    if mapping and not parent:
        raise UsageError("bad_option", "Classes are mapped only to those of a model that is adapted.")
    changes = list(_assignments(settings) if isinstance(settings, Mapping) else settings)
    given = {"epochs": epochs, "mpp": mpp, "encoders": [encoders] if isinstance(encoders, str) else list(encoders)}
    stated = [*_assignments({key: value for key, value in given.items() if value not in (None, [])}), *changes]
    chosen = load_settings(AdaptSettings, changes) if parent else load_recipe(str(recipe or "default"), stated)
    if not isinstance(chosen, AdaptSettings | HeadsRecipe) and not importlib.util.find_spec("keras"):
        raise UsageError("no_train_extra", _NEEDS_EXTRA)
    name, models = destination(name, registry)
    reading: dict[str, Any] = {"group_by": group_by, "exclude": exclude, "columns": columns, "grades": grades}
    with labelled_tiles(data, "all", mpp if parent else None, labels, groups, **reading) as tiles:
        request = TrainRequest(name, models, report_folder(out), folds, repeats)
        if isinstance(chosen, AdaptSettings):
            with opened(parent or "", models, device) as model:
                return adapt(
                    model, tiles, request, chosen, mapping or {}, find_slides(slides) if slides else ()
                ).trained
        if isinstance(chosen, HeadsRecipe):
            return train_heads(tiles, chosen, request, device)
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
