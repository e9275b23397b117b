"""Tests the networks that a method compares itself with. They are not exported, so Keras runs them."""

from dataclasses import replace

import keras
import numpy as np

from histovote.arrays import Floats
from histovote.data.tile_store import Rows, in_batches
from histovote.evaluation.predictions import Predictions
from histovote.imaging.stain import StainTarget, normalise
from histovote.model.fusion import softmax
from histovote_train.fitting.loop import forward


def probabilities(network: keras.Model, inputs: Rows, name: str) -> Floats:
    return softmax(np.concatenate(list(forward(network, inputs, name))))


def with_baselines(
    outcomes: Predictions, baselines: dict[str, keras.Model], tiles: Rows, stain: StainTarget | None
) -> Predictions:
    """Adds a predictor `baseline:NAME` for each network. `tiles` are the outcomes' own, not yet normalised."""
    if not baselines:
        return outcomes
    parts = []
    for batch in in_batches(tiles):
        seen = normalise(batch, stain) if stain else batch
        parts.append(np.stack([probabilities(network, seen, name) for name, network in baselines.items()], axis=1))
    answers = np.concatenate(parts)
    return replace(
        outcomes,
        predictors=(*outcomes.predictors, *(f"baseline:{name}" for name in baselines)),
        probabilities=np.concatenate([outcomes.probabilities, answers], axis=1),
        labels=np.concatenate([outcomes.labels, answers.argmax(axis=2)], axis=1),
    )
