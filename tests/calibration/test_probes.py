import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from histovote.calibration.ood import fit_ood, fit_scale_probes
from histovote.calibration.probe_tiles import plan_probe_tiles, rescaled
from histovote.imaging.resample import resize
from histovote.model.image_stats import image_stats
from histovote.model.ood import Checks, probe_scores, read_probes, reject
from tests.synthetic import make_tile, make_tiles


def spectrum(tiles):
    """Features that can tell the scale: how a tile's contrast is shared among distances."""
    grey = tiles[..., 1].astype(np.float32)
    changes = np.stack([np.abs(grey[:, lag:] - grey[:, :-lag]).mean((1, 2)) for lag in (1, 2, 3, 4, 6, 8, 12)], 1)
    logs = np.log(changes + 0.1)
    return {0: logs - logs.mean(1, keepdims=True), 1: np.diff(logs)}


def colours(tiles):
    return {0: tiles.mean((1, 2), dtype=np.float32)}


def members(features):
    return lambda tiles: [{"features": values} for values in features(tiles).values()]


def fitted(features, folder, **options):
    tiles, labels = make_tiles(60, ["tumor"])
    options = {"has_mpp": True, "passes": 1000} | options
    return fit_ood(members(features), tiles, labels, image_stats(tiles), features(tiles), folder, **options)


@pytest.fixture(scope="module")
def flagged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("probes")
    checks = Checks(folder, *fitted(spectrum, folder))

    def share(tiles, members=(0, 1)):
        features = {member: spectrum(tiles)[member] for member in members}
        return checks.wrong_scale(image_stats(tiles), features).mean()

    return share


@pytest.mark.parametrize("members", [(0, 1), (0,)], ids=["all", "first alone"])
@pytest.mark.parametrize(("field", "least", "most"), [(32, 0.7, 1), (64, 0, 0.05), (128, 0.3, 1), (256, 0.9, 1)])
def test_seamless_fields_at_another_scale_are_found(flagged, members, field, least, most):
    tiles = np.stack([resize(make_tile("tumor", field, 500 + seed), 64, 64) for seed in range(20)])
    assert least <= flagged(tiles, members) <= most


def test_another_labs_stain_and_glass_are_not_taken_for_another_scale(flagged):
    tiles = make_tiles(20, ["tumor"], seed=1)[0]
    assert flagged((255 * (tiles / 255) ** (0.5, 0.8, 0.6)).astype(np.uint8)) <= 0.1
    assert flagged(np.stack([make_tile("empty")])) == 0


def test_there_is_no_scale_check_without_an_mpp_or_with_features_that_cannot_tell(tmp_path):
    assert fitted(spectrum, tmp_path, has_mpp=False, passes=220)[1] is None
    assert fitted(colours, tmp_path)[1] is None
    assert not (tmp_path / "scale.npz").exists()


@pytest.mark.parametrize(
    ("tiles", "wrong_at", "probes"), [(100, (1, 2, 3), 3), (100, (1, 3), 2), (100, (), 0), (10, (), 3)]
)
def test_a_scale_that_is_surely_read_as_well_as_the_models_own_gets_no_probe(tmp_path, tiles, wrong_at, probes):
    plan = plan_probe_tiles(np.empty(0), np.zeros(tiles, np.intp), np.arange(tiles), passes=4440, seed=0)
    features = np.eye(4, dtype=np.float32)[plan.scales] + np.random.default_rng(0).normal(0, 0.1, (len(plan.kinds), 4))
    mistaken = np.isin(plan.scales, wrong_at) & (plan.sources % 10 == 0)
    scale = fit_scale_probes({0: features}, plan, mistaken, tmp_path)
    assert (read_probes(tmp_path / scale.file)[0].shape[1] if scale else 0) == probes


@pytest.mark.parametrize("count", [10, 40])
def test_wide_features_from_few_tiles_pass_the_labs_other_tiles(tmp_path, count):
    mixing = np.random.default_rng(0).standard_normal((48, 2000), np.float32) / 100

    def wide(tiles):
        return {
            0: np.abs(np.diff(tiles.reshape(len(tiles), -1, 48).astype(np.float32), axis=1)[:, ::8] @ mixing).mean(1)
        }

    tiles, labels = make_tiles(count // 2, ["tumor", "stroma"])
    rejection, _ = fit_ood(
        members(wide), tiles, labels, image_stats(tiles), wide(tiles), tmp_path, has_mpp=False, passes=330
    )
    new = make_tiles(30, ["tumor", "stroma"], seed=1)[0]
    scores = probe_scores(read_probes(tmp_path / rejection.probes.file), wide(new))
    assert not reject(image_stats(new), scores, rejection).any()


@given(side=st.integers(8, 70), factor=st.floats(0.4, 4.5), seed=st.integers(0, 1000))
def test_a_rescaled_copy_is_a_tile_of_the_same_size(side, factor, seed):
    rng = np.random.default_rng(seed)
    tiles = rng.integers(0, 256, (3, side, side, 3), np.uint8)
    copy = rescaled(tiles[0], tiles[1:], factor, rng)
    assert (copy.shape, copy.dtype) == (tiles[0].shape, np.uint8)


@pytest.mark.parametrize("side", [8, 33])
def test_every_kind_of_probe_tile_can_be_made_at_any_size(side):
    tiles, labels = make_tiles(2, size=side)
    plan = plan_probe_tiles(tiles, labels, np.arange(len(tiles)), passes=100, seed=0)
    assert np.concatenate(list(plan.batches())).shape == (90, side, side, 3)
