"""One training run on one split: what a method is given, and the way that it fits a network."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import keras

from histovote.arrays import Indices
from histovote.data.grouping import group_numbers
from histovote.data.splits import Split
from histovote.data.tile_store import DiskArray, in_batches
from histovote.files import hash_file
from histovote.imaging.stain import StainTarget, normalise
from histovote.recipes.dataset import Dataset, fit_stain
from histovote.records import Record
from histovote_train.config import MemberSettings, Recipe, checked
from histovote_train.fitting import Examples, History, as_features, fit
from histovote_train.networks.classifier import build_classifier

_Options = TypeVar("_Options", bound=Record)


@dataclass(eq=False)
class Run:
    recipe: Recipe
    classes: tuple[str, ...]
    tile_size: int
    train: Examples
    validation: Examples
    folder: Path
    """Belongs to these tiles, this split and this seed, and outlives a killed run."""
    stain: StainTarget | None = None
    """What the tiles were normalised to."""
    history: dict[str, History] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """Sentences for the report and the card, such as what the method chose."""
    baselines: dict[str, keras.Model] = field(default_factory=dict)
    """Networks that the method is compared with. They are tested beside its members, but not published."""

    def options(self, record: type[_Options]) -> _Options:
        """The recipe's `[options]`, checked by the method's own record."""
        return checked(record, self.recipe.options, "options")

    def folder_for(self, name: str, settings: MemberSettings) -> Path:
        """Where a fit keeps its work. Other settings get another folder, so nothing stale is resumed."""
        stated = settings.model_dump(exclude_defaults=True)
        if (file := Path(settings.weights).expanduser()).is_file():
            stated["weights"] = hash_file(file)
        return self.folder / f"{name}-{short_hash([self.recipe.method, self.recipe.options, stated])}"

    def fit(
        self,
        name: str,
        settings: MemberSettings,
        build: Callable[[], keras.Model] | None = None,
        *,
        train: Examples | None = None,
        validation: Examples | None = None,
        after_epoch: Callable[[keras.Model, History], None] | None = None,
        features: Path | None = None,
    ) -> keras.Model:
        """Builds a network from a seed of its own and fits it. By default it is a classifier, on the run's tiles."""
        seed = self._seed(name)
        network = build() if build else build_classifier(settings, self.tile_size, len(self.classes))
        examples, folder = (train or self.train, validation or self.validation), self.folder_for(name, settings)
        each = partial(after_epoch, network) if after_epoch else None
        self.history[name] = fit(
            network, settings, *examples, folder, name=name, seed=seed, after_epoch=each, features=features
        )
        return network

    def features(
        self, name: str, settings: MemberSettings, build: Callable[[], keras.Model]
    ) -> tuple[keras.Model, Examples, Examples]:
        """A network as it is built, and the training and validation tiles as its layer `features` gives them."""
        self._seed(name)
        network = build()
        frozen = keras.Model(network.input, network.get_layer("features").output)
        folder = self.folder_for(f"{name}.features", settings)
        train = as_features(frozen, self.train, folder / "train.npy", name)
        return network, train, as_features(frozen, self.validation, folder / "validation.npy", name)

    def _seed(self, name: str) -> int:
        seed = int(short_hash([self.recipe.seed, name])[:7], 16)
        keras.utils.set_random_seed(seed)
        return seed


def start_run(dataset: Dataset, recipe: Recipe, split: Split, folder: Path) -> Run:
    data, tiles = dataset.data, dataset.tiles
    parts = [split.train.tolist(), split.validation.tolist()]
    folder /= short_hash([dataset.fingerprint, data.classes, data.groups, parts, recipe.seed, recipe.stain])
    if stain := fit_stain(dataset, recipe, split.train):
        normalised = (normalise(batch, stain) for batch in in_batches(tiles))
        tiles = DiskArray.write(tiles.folder, normalised)
    groups = None if data.groups is None else group_numbers(data.groups)

    def examples(chosen: Indices) -> Examples:
        return Examples(tiles.view(chosen), data.labels[chosen], None if groups is None else groups[chosen])

    train, validation = examples(split.train), examples(split.validation)
    return Run(recipe, data.classes, dataset.tile_size, train, validation, folder, stain)


def short_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:12]
