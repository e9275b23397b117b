"""Tests the networks that a method compares itself with. They are not exported, so Keras runs them."""

import keras
import numpy as np

from histovote.arrays import Floats
from histovote.data.tile_store import AnyArray, in_batches
from histovote.evaluation.predictions import Predictions
from histovote.imaging.stain import StainTarget, normalise
from histovote.model.fusion import softmax
from histovote_train.fitting.loop import forward


def probabilities(network: keras.Model, inputs: AnyArray, name: str) -> Floats:
    return softmax(np.concatenate(list(forward(network, inputs, name))))


def with_baselines(
    predictions: Predictions, baselines: dict[str, keras.Model], tiles: AnyArray, stain: StainTarget | None
) -> Predictions:
    """Adds a predictor `baseline:NAME` for each network. `tiles` are the predictions' own, not yet normalised."""
    if not baselines:
        return predictions
    parts = []
    for batch in in_batches(tiles):
        seen = normalise(batch, stain) if stain else batch
        parts.append(np.stack([probabilities(network, seen, name) for name, network in baselines.items()], axis=1))
    for name, answers in zip(baselines, np.concatenate(parts).swapaxes(0, 1), strict=True):
        predictions = predictions.with_predictor(f"baseline:{name}", answers)
    return predictions
