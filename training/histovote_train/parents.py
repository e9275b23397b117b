"""Published members that a recipe starts from, as in `weights = "kather-crc@1/mobilenetv2"`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from histovote.data.seen import SEEN_FILE, were_seen, write_seen_keys
from histovote.data.splits import Split
from histovote.errors import InputError, UsageError
from histovote.registry import Registry, Version
from histovote.training.dataset import Dataset
from histovote_train.config.settings import Recipe

_PUBLISHED_MEMBER = re.compile(r"([\w.-]+@[\w.-]+)/([\w-]+)")


def resolve_parents(recipe: Recipe, registry: Registry) -> tuple[Recipe, list[Version]]:
    """The recipe with each published member replaced by the path of its graph, and the versions that they are from."""
    members, parents = dict(recipe.members), {}
    for name, settings in recipe.members.items():
        if not (named := _PUBLISHED_MEMBER.fullmatch(settings.weights)):
            continue
        version = registry.resolve(named[1])
        graphs = {each.name: each.graphs["float32"].file for each in version.card().members if not each.encoder}
        if named[2] not in graphs:
            raise UsageError(
                "bad_recipe", f"{version} has no fine-tuned member {named[2]!r}. It has: {', '.join(graphs) or 'none'}."
            )
        members[name] = settings.model_copy(update={"weights": str(version.folder / graphs[named[2]])})
        parents[str(version)] = version
    return recipe.model_copy(update={"members": members}), list(parents.values())


def without_seen(split: Split, dataset: Dataset, recipe: Recipe, parent: Version) -> Split:
    """Leaves out the validation and test tiles that the parent may have trained on, whose answers would be too good."""
    unseen = ~were_seen(parent.folder, dataset.summary.keys)
    card, stated = parent.card(), recipe.model_dump(mode="json")
    same_data = card.data.get("fingerprint") == dataset.fingerprint
    if same_data and unseen[split.test].all() and all(card.recipe.get(key) == stated[key] for key in ("seed", "split")):
        return split  # It is the parent's own split, so the validation tiles only calibrated it.
    validation, test = (part[unseen[part]] for part in (split.validation, split.test))
    if not (len(validation) and len(test)):
        raise InputError(
            "cannot_split",
            f"{parent} has already seen every validation tile or every test tile. Add new tiles, keep the seed and "
            "the split that it was trained with, or start from weights=imagenet.",
        )
    lost = len(split.validation) + len(split.test) - len(validation) - len(test)
    notes = [f"{lost:,} validation and test tiles were left out, since {parent} has seen them."] if lost else []
    return replace(split, validation=validation, test=test, notes=(*split.notes, *notes))


def inherit_seen(folder: Path, parents: Sequence[Version]) -> None:
    """Record in a new model's folder that it has seen all that its parents have."""
    for parent in parents:
        if (parent.folder / SEEN_FILE).exists():
            write_seen_keys(folder, np.load(parent.folder / SEEN_FILE))
