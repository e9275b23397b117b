import keras
import numpy as np
import pytest
from scipy import ndimage
from skimage.filters import threshold_otsu
from sklearn.linear_model import Ridge

from histovote_train.fitting import Examples, probabilities
from histovote_train.methods import ecnet
from histovote_train.methods.ecnet import elm
from histovote_train.methods.ecnet.segmenting import Options, Pair, dice, haematoxylin_threshold, make_segmenter
from histovote_train.networks import ecnet as networks
from tests.synthetic import make_tile, make_tiles
from tests.training.methods.made import make_run, write_masks


@pytest.mark.parametrize(("magnification", "window"), [(10, 2), (20, 3), (30, 5), (40, 6)])
def test_the_edge_window_is_the_papers(magnification, window):
    assert networks.edge_window(magnification) == window


def test_edges_are_the_local_deviation_times_the_local_sum():
    tile = make_tile().astype(np.float32)
    kernel = -1 / np.log(np.outer([1, 2, 1], [1, 2, 1]) / 16)
    smooth = ndimage.convolve(tile[..., 0] / 255, kernel / kernel.sum())
    deviation = np.sqrt(ndimage.generic_filter(smooth, np.var, 5) + 1e-4)
    expected = deviation * ndimage.convolve(smooth, np.ones((3, 3)))
    found = np.asarray(networks.Edges(5)(tile[None]))[0, ..., 0]
    np.testing.assert_allclose(found[3:-3, 3:-3], expected[3:-3, 3:-3], atol=1e-3)


def test_the_border_of_a_flat_tile_is_no_edge():
    assert np.ptp(np.asarray(networks.Edges(6)(np.full((1, 16, 16, 3), 200, np.float32)))) < 1e-3


def test_srcn_has_sixteen_convolutions_and_keeps_the_resolution():
    srcn = networks.build_srcn(4, 3)
    assert sum(isinstance(layer, keras.layers.Conv2D) for layer in srcn.layers) == 16
    assert srcn(np.zeros((1, 21, 33, 3), np.float32)).shape == (1, 21, 33, 2)


def test_the_threshold_is_otsus_on_tissue():
    tiles, _ = make_tiles(2)
    amounts = np.asarray(networks.Haematoxylin()(tiles.astype(np.float32)))
    assert haematoxylin_threshold(tiles) == pytest.approx(threshold_otsu(amounts[amounts > 0.05]), abs=0.03)
    assert np.isfinite(haematoxylin_threshold(np.full((1, 8, 8, 3), 255, np.uint8)))


def test_dice_pools_pixels_and_gives_each_patient(tmp_path):
    found = np.array([[1, 1, 0, 0]], np.uint8)
    truths = {"a_1": [1, 1, 0, 0], "a_2": [1, 0, 0, 0], "b_1": [0, 0, 1, 1]}
    pairs = [Pair(tmp_path / name, tmp_path / name) for name in truths]
    scores = dice(lambda x: x, pairs, lambda pair: (found[..., None], np.array([truths[pair.image.name]], bool)))
    assert scores == (pytest.approx(6 / 11), pytest.approx([6 / 7, 0]))


def test_srcn_learns_masks_and_other_masks_get_another_folder(tmp_path, monkeypatch):
    run = make_run(tmp_path, "ecnet", "stain=none", "epochs=5", "rate=0.01")
    options = Options(masks=str(write_masks(tmp_path / "nuclei")), patches=64, srcn_width=8)

    segmenter, after = make_segmenter(run, options)

    assert not segmenter.trainable_weights
    assert "on the 2 images of 1 held-out patient " in run.notes[0]
    assert float(run.notes[0].split("Dice is ")[1][:5]) > 0.7
    monkeypatch.setattr(type(run), "fit", lambda run, name, settings, build, **examples: build())
    assert make_segmenter(run, options)[1].folder == after.folder
    write_masks(tmp_path / "others", size=100)
    assert make_segmenter(run, options.model_copy(update={"masks": str(tmp_path / "others")}))[1].folder != after.folder


def test_without_masks_a_threshold_stands_in_and_the_member_masks_for_itself(tmp_path):
    run = make_run(tmp_path, "ecnet", "only=elm", "members.elm.hidden=[64]")

    network = ecnet.train(run)["elm"]

    assert "SrCN was not trained" in run.notes[0]
    assert (probabilities(network, run.train.inputs, "").argmax(1) == run.train.labels).mean() > 0.8
    # What holds no haematoxylin is masked out.
    pale = np.broadcast_to(np.array([[255, 255, 255], [250, 190, 240]], np.uint8)[:, None, None], (2, 32, 32, 3))
    np.testing.assert_allclose(*probabilities(network, pale, ""), atol=1e-3)


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_the_elm_solves_the_ridge_problem_over_dropout_masks(dropout):
    random = np.random.default_rng(0)
    labels = np.arange(60) % 3
    features = (np.eye(3, 5)[labels] * 20 + random.normal(50, 9, (60, 5))).astype(np.float32)
    hidden = elm.random_layer(features, 12, 0)
    kernel, bias = elm.solve_output(hidden, Examples(features, labels), 3, dropout, 2.0)

    draws = 2000
    outputs = np.tile(np.maximum(features @ hidden[0] + hidden[1], 0), (draws, 1)).astype(np.float64)
    outputs *= (random.random(outputs.shape) >= dropout) / (1 - dropout)
    ridge = Ridge(2.0 * draws).fit(outputs, np.tile(np.eye(3)[labels], (draws, 1)))
    np.testing.assert_allclose(kernel, ridge.coef_.T, atol=0.01)
    np.testing.assert_allclose(bias, ridge.intercept_, atol=0.01)
