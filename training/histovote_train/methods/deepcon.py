"""DeepCon: a network learns each class's subclasses first, and then learns to compose them into the classes."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Literal, get_args

import keras
import numpy as np
from keras import ops
from pydantic import Field, PositiveFloat, PositiveInt
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.pipeline import Pipeline, make_pipeline

from histovote.arrays import Floats, Indices, evenly
from histovote.data.tile_store import AnyArray, in_batches
from histovote.errors import UsageError
from histovote.records import Record
from histovote_train.config import MemberSettings
from histovote_train.fitting import Examples
from histovote_train.networks.classifier import backbone_layers, build_classifier
from histovote_train.run import Run

Tuning = Literal["shallow", "fine", "deep"]

_LAST_BLOCKS = {"xception": "block14", "inceptionv3": "Mixed_7c"}


class Options(Record):
    subclasses: Annotated[int, Field(ge=2)] = 2
    variance: Annotated[float, Field(gt=0, le=1)] = 0.95
    """The share of a class's variance that PCA keeps."""
    composition_rate: PositiveFloat = 0.005
    composition_epochs: dict[str, PositiveInt] = Field(default={"shallow": 15, "fine": 10, "deep": 7})
    """By tuning. The second stage is never longer than the first."""
    baselines: bool = True
    """Also test plain transfer learning, which is one more fit, and DeTraC, which is the first stage alone."""


def train(run: Run) -> dict[str, keras.Model]:
    options = run.options(Options)
    if strange := {*run.recipe.members, *options.composition_epochs} - set(get_args(Tuning)):
        raise UsageError("bad_recipe", f"deepcon's tunings are shallow, fine and deep, not {min(strange)!r}.")
    return {tuning: _fit(run, options, tuning, settings) for tuning, settings in run.recipe.members.items()}


def build_tuned(settings: MemberSettings, tuning: str, tile_size: int, classes: int) -> keras.Model:
    """`shallow` trains the head, `fine` the backbone's last block too, and `deep` all that `freeze` leaves."""
    network = build_classifier(settings, tile_size, classes)
    if tuning != "deep":
        trunk, block = backbone_layers(network), _LAST_BLOCKS.get(str(settings.backbone))
        for layer in trunk:
            layer.trainable = bool(tuning == "fine" and block and layer.name.startswith(block))
        if tuning == "fine" and not any(layer.trainable for layer in trunk):
            raise UsageError("bad_recipe", f"Fine tuning needs the whole of one of: {', '.join(_LAST_BLOCKS)}.")
    return network


def _fit(run: Run, options: Options, tuning: str, settings: MemberSettings) -> keras.Model:
    classes = len(run.classes)
    build = partial(build_tuned, settings, tuning, run.tile_size)
    train, validation = _decomposed(run, options, tuning, settings)
    build_coarse = partial(build, classes * options.subclasses)
    coarse = run.fit(f"{tuning}-coarse", settings, build_coarse, train=train, validation=validation)

    def build_composer() -> keras.Model:
        network = build(classes)
        for layer, learnt in zip(network.layers[:-1], coarse.layers[:-1], strict=True):
            layer.set_weights(learnt.get_weights())
        return network

    epochs = min(options.composition_epochs.get(tuning, settings.epochs), settings.epochs)
    second = {"epochs": epochs, "rate": options.composition_rate, "schedule": "constant"}
    # Under the first stage's folder, so that other settings for that stage don't resume this one.
    after = replace(run, folder=run.folder_for(f"{tuning}-coarse", settings))
    composer = after.fit(tuning, settings.model_copy(update=second), build_composer)
    if options.baselines:
        run.baselines[f"{tuning}-plain"] = run.fit(f"{tuning}-plain", settings, partial(build, classes))
        run.baselines[f"{tuning}-detrac"] = collapse(coarse, options.subclasses)
    return composer


def collapse(coarse: keras.Model, count: int) -> keras.Model:
    """DeTraC's composition: the answer is the class of the likeliest subclass."""
    by_class = keras.layers.Reshape((-1, count))(coarse.output)
    return keras.Model(coarse.input, ops.max(by_class, axis=-1))


def _decomposed(run: Run, options: Options, tuning: str, settings: MemberSettings) -> tuple[Examples, Examples]:
    """The run's tiles, labelled by subclass. Validation tiles join the clusters that training tiles formed."""
    build = partial(build_tuned, settings, tuning, run.tile_size, len(run.classes))
    _, *featured = run.features(tuning, settings, build)
    clusters = decompose(featured[0], options.subclasses, options.variance, run.recipe.seed)
    train, validation = (subclasses(part.inputs, part.labels, clusters, options.subclasses) for part in featured)
    sizes = np.bincount(train, minlength=len(run.classes) * options.subclasses).reshape(len(run.classes), -1)
    listed = ", ".join(f"{name} {'+'.join(map(str, row))}" for name, row in zip(run.classes, sizes, strict=True))
    run.notes.append(f"Training tiles by subclass, for {tuning} tuning of {settings.backbone}: {listed}.")
    return replace(run.train, labels=train), replace(run.validation, labels=validation)


_SAMPLE = 2000
"""The most tiles of one class that its clusters are fitted on."""


def fit_clusters(features: Floats, count: int, variance: float, seed: int) -> Pipeline:
    """Up to `count` clusters, on the fewest principal axes that explain that share of the variance."""
    distinct = len(np.unique(features, axis=0))
    reduce = PCA(variance, svd_solver="full") if distinct > 1 and variance < 1 else "passthrough"
    return make_pipeline(reduce, KMeans(min(count, distinct), n_init=20, random_state=seed)).fit(features)


def decompose(train: Examples, count: int, variance: float, seed: int) -> list[Pipeline]:
    """Each class's clusters, from the features of training tiles."""
    members = (np.flatnonzero(train.labels == label) for label in range(train.labels.max() + 1))
    return [fit_clusters(train.inputs[rows[evenly(len(rows), _SAMPLE)]], count, variance, seed) for rows in members]


def subclasses(features: AnyArray, labels: Indices, clusters: list[Pipeline], count: int) -> Indices:
    """Class `c` becomes the nearest of `c * count` to `c * count + count - 1`."""
    parts = [np.column_stack([each.predict(batch) for each in clusters]) for batch in in_batches(features)]
    nearest: Indices = np.concatenate(parts)[np.arange(len(labels)), labels]
    return labels * count + nearest
