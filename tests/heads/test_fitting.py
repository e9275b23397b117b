import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

from histovote.heads.cached_embedder import CACHE_FOLDER, EmbeddingCache
from histovote.heads.folds import assign_folds
from histovote.heads.head import fit_logistic
from histovote.heads.views import MAX_VIEWS, make_view
from tests.synthetic import make_tile, make_tiles


def colours(tiles):
    return tiles.mean((1, 2), dtype=np.float32)


def test_each_fit_matches_scikit_learn(tmp_path):
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=2500)
    inputs = (rng.standard_normal((2500, 6)) + np.eye(3, 6)[labels]).astype(np.float32)
    weights = rng.integers(3, size=(2500, 2)).astype(np.float32)
    found = fit_logistic([inputs], labels, weights, np.zeros(3, np.float32), 20, tmp_path)
    for fit in range(2):
        expected = LogisticRegression(C=1 / 20, fit_intercept=False, tol=1e-8).fit(inputs, labels, weights[:, fit])
        np.testing.assert_allclose(found[:, fit], expected.coef_.T, atol=0.01)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 30), st.integers(0, 8)), min_size=1, max_size=40))
def test_folds_keep_copies_and_groups_together_and_out_of_their_own_fit(rows):
    labels, copies, groups = np.array(rows).T
    folds = assign_folds(labels, copies, groups, 5, seed=0)
    assert set(folds.of_tile) == set(range(folds.count))
    assert all(len(set(folds.of_tile[copies == each])) == 1 for each in copies)
    grouped = ~np.isin(labels, folds.by_tile)
    assert all(len(set(folds.of_tile[grouped & (groups == each)])) <= 1 for each in groups)
    weights = folds.training_weights(labels)
    assert not weights[np.arange(len(labels)), folds.of_tile].any()
    assert weights[:, -1].sum() == pytest.approx(len(labels), rel=1e-4)


def test_views_differ_and_depend_only_on_the_pixels():
    tile = make_tile()
    views = [make_view(tile, view).tobytes() for view in range(MAX_VIEWS)]
    assert views[0] == tile.tobytes() and len(set(views)) == MAX_VIEWS
    assert views == [make_view(tile.copy(), view).tobytes() for view in range(MAX_VIEWS)]


def test_the_cache_computes_each_tile_once_and_drops_the_oldest(tmp_path, monkeypatch):
    monkeypatch.setattr("histovote.heads.cached_embedder.MAX_BYTES", 3 * 12)
    computed = []

    def get(values, identity="a"):
        def compute(tiles):
            computed.extend(tiles[:, 0, 0, 0])
            return tiles[:, 0, 0].astype(np.float32)

        tiles = np.array(values, np.uint8)[:, None, None, None] * np.ones((2, 2, 3), np.uint8)
        assert EmbeddingCache(tmp_path, "tiny", identity).get(tiles, compute)[:, 0].tolist() == values

    get([1, 2, 1])
    get([3, 2, 4])
    get([4, 1])
    get([4], "other weights")
    assert computed == [1, 2, 3, 4, 1, 4]


def test_a_flipped_bit_anywhere_in_the_cache_changes_no_embedding(tmp_path):
    tiles = make_tiles(3, size=8)[0]
    expected = colours(tiles)
    EmbeddingCache(tmp_path, "tiny", "a").get(tiles, colours)
    [file] = tmp_path.rglob("*.sqlite")
    whole, rng = file.read_bytes(), np.random.default_rng(0)
    in_a_vector = whole.index(expected[3].tobytes())
    for place in [0, in_a_vector, *rng.choice(np.flatnonzero(np.frombuffer(whole, np.uint8)), 150)]:
        file.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << rng.integers(8)]) + whole[place + 1 :])
        np.testing.assert_array_equal(EmbeddingCache(tmp_path, "tiny", "a").get(tiles, colours), expected)
        if place in (0, in_a_vector):  # It has been mended.
            np.testing.assert_array_equal(EmbeddingCache(tmp_path, "tiny", "a").get(tiles, None), expected)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no modes")
@pytest.mark.parametrize(("registry", "file"), [(0o777, 0o666), (0o770, 0o660), (0o700, 0o600)])
def test_the_cache_is_open_to_all_who_may_use_the_registry(tmp_path, registry, file):
    tmp_path.chmod(registry)
    (tmp_path / CACHE_FOLDER).mkdir(mode=0o700)
    EmbeddingCache(tmp_path, "tiny", "a").get(make_tiles(1, size=8)[0], colours)
    assert [path.stat().st_mode & 0o777 for path in sorted(tmp_path.rglob("*"))] == [registry, file]


def test_a_cache_that_cannot_be_opened_is_done_without(tmp_path, caplog):
    (tmp_path / CACHE_FOLDER).touch()
    tiles = make_tiles(1, size=8)[0]
    np.testing.assert_array_equal(EmbeddingCache(tmp_path, "tiny", "a").get(tiles, colours), colours(tiles))
    assert caplog.text.count("Can't use the embedding cache") == 1
