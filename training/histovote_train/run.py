"""One training run on one split: what a method is given, and the way that it fits a network."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras

from histovote_train.fitting.checkpoint import History
from histovote_train.fitting.examples import Examples
from histovote_train.fitting.loop import fit
from histovote_train.settings import MemberSettings, Recipe


@dataclass(eq=False)
class Run:
    recipe: Recipe
    classes: tuple[str, ...]
    tile_size: int
    train: Examples
    validation: Examples
    folder: Path
    """Belongs to these tiles, this split and this seed, and outlives a killed run."""
    history: dict[str, History] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """Sentences for the report and the card, such as what the method chose."""

    def folder_for(self, name: str, settings: MemberSettings) -> Path:
        """Where a fit keeps its work. Other settings get another folder, so nothing stale is resumed."""
        teacher = self.recipe.members.get(settings.teacher or "")
        plan = [self.recipe.method, self.recipe.options, _stated(settings), teacher and _stated(teacher)]
        return self.folder / f"{name}-{short_hash(plan)}"

    def fit(
        self,
        name: str,
        settings: MemberSettings,
        build: Callable[[], keras.Model],
        *,
        train: Examples | None = None,
        validation: Examples | None = None,
        teacher: keras.Model | None = None,
        after_epoch: Callable[[keras.Model, History], None] | None = None,
    ) -> keras.Model:
        """Builds a network from a seed of its own and fits it, on the run's tiles unless others are given."""
        seed = int(short_hash([self.recipe.seed, name])[:7], 16)
        keras.utils.set_random_seed(seed)
        network = build()
        self.history[name] = fit(
            network,
            settings,
            train or self.train,
            validation or self.validation,
            self.folder_for(name, settings),
            name=name,
            seed=seed,
            teacher=teacher,
            after_epoch=after_epoch and (lambda history: after_epoch(network, history)),
        )
        return network


def short_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:12]


def _stated(settings: MemberSettings) -> dict[str, Any]:
    return settings.model_dump(exclude_defaults=True)
