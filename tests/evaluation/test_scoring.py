import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from histovote.data.duplicates import exact_keys
from histovote.data.labelled import read_labelled
from histovote.data.seen import write_seen_keys
from histovote.data.splits import Splitter
from histovote.data.tile_store import in_batches, store_tiles
from histovote.errors import InputError
from histovote.evaluation.predictions import Predictions
from histovote.evaluation.scoring import (
    colour_features,
    cross_validated_baseline,
    predictions_from_scores,
    score_labelled,
    tile_properties,
)
from histovote.imaging.resample import resize
from histovote.model.model import Model
from tests.evaluation.made import make_predictions
from tests.synthetic import MPP, TILE_SIZE, make_mosaic, make_tile, make_tiles, write_dataset


@pytest.fixture
def folder(tmp_path):
    return write_dataset(tmp_path / "tiles", per_class=6, groups=6)


@pytest.mark.parametrize("fusion", [None, "majority"])
def test_outcomes_are_what_is_served(model, folder, fusion):
    Image.fromarray(make_mosaic([["tumor", "stroma"], ["tumor", "lympho"]])).save(folder / "01_TUMOR/mixed.png")
    Image.fromarray(np.full((64, 64, 3), (0, 200, 0), np.uint8)).save(folder / "01_TUMOR/green.png")
    data = read_labelled(folder)
    predictions, results = score_labelled(model, data, fusion=fusion), model.predict(data.paths, fusion=fusion)
    assert predictions.verdicts.tolist() == [result.verdict for result in results]
    assert {"mixed", "rejected"} <= set(predictions.verdicts)
    served = [list(result.probabilities.values()) for result in results]
    np.testing.assert_allclose(predictions.of("model")[0], served, atol=1e-5)
    small = [result.members["small"].label for result in results]
    assert [model.classes[label] for label in predictions.of("member:small")[1]] == small


def test_a_tile_is_read_at_its_own_scale(model, tmp_path):
    (tmp_path / "lympho").mkdir()
    Image.fromarray(make_tile("lympho")).resize((256, 256)).save(tmp_path / "lympho/big.png")
    predictions = score_labelled(model, read_labelled(tmp_path).at_scale(MPP / 4))
    assert predictions.of("model")[1].tolist() == predictions.truth.tolist() == [model.classes.index("lympho")]


def test_unreadable_tiles_are_refused_or_counted(model, folder):
    (folder / "02_STROMA/broken.png").write_text("no")
    with pytest.raises(InputError, match=r"broken\.png"):
        score_labelled(model, read_labelled(folder))
    predictions = score_labelled(model, read_labelled(folder), skip_unreadable=True)
    assert (len(predictions), len(predictions.unreadable)) == (24, 1)
    assert (predictions.of("model")[1] == predictions.truth).mean() > 0.9


def test_seen_tiles_and_copies_are_known(model, folder, tmp_path):
    data = read_labelled(folder)
    version = shutil.copytree(model.folder, tmp_path / "version")
    write_seen_keys(version, exact_keys(store_tiles(data.subset([0, 1]), tmp_path, TILE_SIZE, MPP)[:]))
    Image.open(data.paths[0]).rotate(90).save(folder / "01_TUMOR/turned.png")
    with Model(version, model.card, "cpu") as trained:
        predictions = score_labelled(trained, read_labelled(folder))
    assert np.flatnonzero(predictions.seen).tolist() == [0, 1, 6]
    assert predictions.units()[0] == predictions.units()[6] != predictions.units()[1]


def test_folds_pool(model, folder, tmp_path):
    data = read_labelled(folder, r"slide(\d)")
    tiles = store_tiles(data, tmp_path, TILE_SIZE, MPP)
    parts = []
    for fold, split in enumerate(Splitter(data, None, 0).folds(3, 0.2)):
        training = colour_features(tiles[split.train]), data.labels[split.train]
        part = score_labelled(model, data.subset(split.test), training=training)
        parts.append(replace(part, folds=part.folds + fold))
    pooled = Predictions.pool(parts)
    assert sorted(pooled.paths) == sorted(map(str, data.paths))
    assert (pooled.grouped, pooled.units().max(), np.bincount(pooled.folds).tolist()) == (True, 5, [8, 8, 8])
    assert (pooled.of("colour")[1] == pooled.truth).mean() > 0.8


def test_pooling_keeps_the_members_that_all_runs_have():
    first, second = make_predictions(members=2), make_predictions(members=1, seed=1)
    pooled = Predictions.pool([first, second])
    assert pooled.predictors == second.predictors
    assert pooled.of("colour")[1].tolist() == [*first.of("colour")[1], *second.of("colour")[1]]


def test_the_colour_baseline_is_blind_to_shape():
    tiles, _ = make_tiles(40, ("tumor",), 32)
    shuffled = np.random.default_rng(0).permutation(tiles.reshape(40, -1, 3), axis=1).reshape(tiles.shape)
    np.testing.assert_allclose(colour_features(shuffled), colour_features(tiles), rtol=1e-5)
    features, labels = colour_features(np.concatenate([tiles, shuffled])), np.repeat([0, 1], 40)
    assert (cross_validated_baseline(features, labels, np.arange(80) % 40, 2).argmax(axis=1) == labels).mean() < 0.6


def test_the_colour_baseline_does_not_depend_on_the_tile_size():
    tiles, _ = make_tiles(20, ("tumor", "stroma"), 224)
    large, small = colour_features(tiles), colour_features(resize(tile, 96, 96) for tile in tiles)
    np.testing.assert_allclose(small[:, 3:6], large[:, 3:6], rtol=0.06)


def test_scores_give_the_predictions_that_running_the_model_gives(model, folder, tmp_path):
    data = read_labelled(folder, r"slide(\d)").match(model.classes)
    tiles = store_tiles(data, tmp_path, TILE_SIZE, MPP)
    summary = tile_properties(in_batches(tiles))
    split = Splitter(data, summary.copies, 0).folds(3, 0)[0]
    scores = model.score(tiles[split.test])
    made = predictions_from_scores(model.card, data, summary, scores, test=split.test, train=split.train)
    training = summary.colours[split.train], data.labels[split.train]
    run = score_labelled(model, data.subset(split.test), training=training)
    np.testing.assert_allclose(made.probabilities, run.probabilities, atol=1e-5)
    for field in ("predictors", "labels", "verdicts", "plausible", "ids", "copies", "paths", "trained", "grouped"):
        np.testing.assert_array_equal(getattr(made, field), getattr(run, field))


def test_a_white_tile_is_no_sign_of_a_leak(model, folder, tmp_path):
    white = np.full((1, TILE_SIZE, TILE_SIZE, 3), 255, np.uint8)
    Image.fromarray(white[0]).save(folder / "01_TUMOR/white.png")
    version = shutil.copytree(model.folder, tmp_path / "version")
    write_seen_keys(version, exact_keys(white))
    with Model(version, model.card, "cpu") as trained:
        assert not score_labelled(trained, read_labelled(folder)).seen.any()


def test_a_regions_class_is_the_one_that_explain_shows(model, tmp_path):
    (tmp_path / "tumor").mkdir()
    Image.fromarray(make_mosaic([["tumor", "stroma"], ["stroma", "lympho"]])).save(tmp_path / "tumor/region.png")
    (label,) = score_labelled(model, read_labelled(tmp_path)).of("model")[1]
    assert model.classes[label] == model.explain(tmp_path / "tumor/region.png").label == "stroma"
