import keras
import numpy as np
import pytest

from histovote_train.config import load_recipe
from histovote_train.fitting import Examples
from histovote_train.methods import deepcon
from histovote_train.methods.deepcon import decompose, subclasses
from histovote_train.networks.classifier import backbone_layers
from histovote_train.run import Run
from tests.training.methods.made import make_run


def blobs(count, seed):
    """Two classes of two blobs each: features, labels, and each row's blob."""
    blob = np.arange(count) % 4
    features = 10 * np.eye(4, 20)[blob] + np.random.default_rng(seed).normal(size=(count, 20))
    return features.astype(np.float32), blob // 2, blob


def test_new_tiles_join_the_subclasses_of_their_own_class():
    features, labels, _ = blobs(80, 0)
    clusters = decompose(Examples(features, labels), 2, 0.95, 0)
    features, labels, blob = blobs(40, 1)
    found = subclasses(features, labels, clusters, 2)
    assert np.array_equal(found // 2, labels)
    assert len(set(zip(found, blob, strict=True))) == len(set(found)) == 4


@pytest.mark.parametrize("count", [1, 5])
def test_a_class_of_equal_tiles_stays_whole(count):
    features, labels = np.ones((count, 6), np.float32), np.zeros(count, np.intp)
    assert not subclasses(features, labels, decompose(Examples(features, labels), 2, 0.95, 0), 2).any()


def test_detrac_answers_with_the_class_of_the_likeliest_subclass():
    logits = keras.Input((4,))
    collapsed = deepcon.collapse(keras.Model(logits, keras.layers.Identity()(logits)), 2)
    assert collapsed.predict_on_batch(np.array([[2, 2, 2.1, -9], [0, 3, 1, 2]])).argmax(1).tolist() == [1, 0]


@pytest.mark.parametrize("backbone", ["inceptionv3", "xception"])
def test_fine_tuning_trains_about_a_quarter_of_the_backbone(backbone):
    settings = load_recipe("deepcon", ["weights=random", f"backbone={backbone}", "only=fine"]).members["fine"]
    trunk = backbone_layers(deepcon.build_tuned(settings, "fine", 150, 8))
    learning = sum(layer.count_params() for layer in trunk if layer.trainable)
    assert 0.22 < learning / sum(layer.count_params() for layer in trunk) < 0.3


@pytest.mark.parametrize(("tuning", "epochs"), [("shallow", 15), ("deep", 7)])
def test_the_second_stage_starts_from_the_first(tmp_path, monkeypatch, tuning, epochs):
    fits = {}

    def fit(run, name, settings, build, train=None, validation=None):
        fits[name] = build(), settings, train or run.train
        return fits[name][0]

    monkeypatch.setattr(Run, "fit", fit)
    run = make_run(tmp_path, "deepcon", f"only={tuning}", "epochs=20")
    members = deepcon.train(run)

    (coarse, _, decomposed), (composer, settings, original) = fits[f"{tuning}-coarse"], fits[tuning]
    assert members == {tuning: composer}
    assert (coarse.output_shape[-1], composer.output_shape[-1]) == (6, 3)
    assert np.array_equal(decomposed.labels // 2, original.labels)
    assert set(decomposed.labels) == set(range(6))
    assert all(map(np.array_equal, coarse.get_weights()[:-2], composer.get_weights()[:-2]))
    assert (settings.epochs, settings.rate, settings.schedule) == (epochs, 0.005, "constant")
    assert any(layer.trainable_weights for layer in backbone_layers(composer)) == (tuning == "deep")
