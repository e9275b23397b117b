import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

from histovote.errors import ModelError
from histovote.heads.adaptation.kernel_head import Prior
from histovote.heads.embedding_cache import EmbeddingCache
from histovote.heads.folds import assign_folds
from histovote.heads.logistic import fit_logistic
from histovote.heads.views import MAX_VIEWS, make_view
from tests.synthetic import make_tile


def test_each_fit_matches_scikit_learn():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=2500)
    inputs = (rng.standard_normal((2500, 6)) + np.eye(3, 6)[labels]).astype(np.float32)
    weights = rng.integers(3, size=(2500, 2)).astype(np.float32)
    found = fit_logistic(inputs, labels, weights, 3, penalty=20)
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
    monkeypatch.setattr("histovote.heads.embedding_cache.MAX_BYTES", 3 * 12)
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
    for file in tmp_path.rglob("*.sqlite"):
        file.write_bytes(b"damaged" * 100)
    with pytest.raises(ModelError, match="safe to delete"):
        get([1])


def test_a_member_that_abstains_still_does_with_a_new_class():
    prior = Prior.of(4, 6, abstains=True)
    assert np.ptp(np.log(np.full(4, 0.25)) @ prior.widening + prior.offset) < 1e-6
