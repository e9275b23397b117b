"""Fits each backbone under three freezing strategies, and keeps the one network that validates best."""

from functools import partial
from typing import Annotated, Literal

import keras
from pydantic import Field

from histovote.records import Record
from histovote_train.config import MemberSettings, Share
from histovote_train.networks.classifier import backbone_layers, build_classifier
from histovote_train.run import Run

Strategy = Literal["frozen", "partial", "full"]


class Options(Record):
    strategies: Annotated[tuple[Strategy, ...], Field(min_length=1)] = ("frozen", "partial", "full")
    partial: dict[str, Share] = Field(default_factory=dict)
    """By backbone, the share of its layers that `partial` freezes. One that isn't listed has half frozen."""


def train(run: Run) -> dict[str, keras.Model]:
    options = run.options(Options)
    backbones = {}
    for member, settings in run.recipe.members.items():
        shares = {"frozen": 1.0, "partial": options.partial.get(str(settings.backbone), 0.5), "full": 0.0}
        for strategy in options.strategies:
            name = f"{member}-{strategy}"
            build = partial(build_strategy, settings, shares[strategy], run.tile_size, len(run.classes))
            run.baselines[name], backbones[name] = run.fit(name, settings, build), settings.backbone

    last = {name: run.history[name][-1] for name in run.baselines}
    best = max(last, key=lambda name: (last[name]["val_accuracy"], -last[name]["val_loss"]))
    tried = ", ".join(f"{name} {epoch['val_accuracy']:.1%}" for name, epoch in last.items())
    run.notes.append(f"Kept {best}, on the backbone {backbones[best]}, by validation accuracy ({tried}).")
    return {best: run.baselines[best]}


def build_strategy(settings: MemberSettings, frozen_share: float, tile_size: int, classes: int) -> keras.Model:
    """Layers are counted as the paper counts them: with activations, paddings and joins."""
    network = build_classifier(settings, tile_size, classes)
    trunk = backbone_layers(network)
    for place, layer in enumerate(trunk):
        layer.trainable = place >= round(frozen_share * len(trunk))
    return network
