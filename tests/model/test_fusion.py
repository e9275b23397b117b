import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from histovote.errors import UsageError
from histovote.model.fusion import check_rule, fuse
from histovote.names import FUSION_RULES


def fused_probabilities(members, rule, voters=None):
    return fuse(members, rule, voters).probabilities


def fused_labels(members, rule):
    return fuse(members, rule).logits.argmax(1)


def tile(*members):
    return np.array([members], np.float32)


@st.composite
def ensembles(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    spread = np.full(draw(st.integers(2, 9)), draw(st.sampled_from([0.01, 0.3, 5])))
    return rng.dirichlet(spread, (5, draw(st.integers(1, 12)))).astype(np.float32)


@pytest.mark.parametrize(
    ("rule", "expected"), [("product", [0.144, 0.036]), ("mean", [1.7, 1.3]), ("majority", [1, 2])]
)
def test_each_rule_by_hand(rule, expected):
    fused = fused_probabilities(tile([0.9, 0.1], [0.4, 0.6], [0.4, 0.6]), rule)
    np.testing.assert_allclose(fused[0], np.divide(expected, sum(expected)), rtol=1e-5)


def test_one_zero_does_not_veto_a_class():
    assert fused_labels(tile([0, 1], *[[0.9999, 0.0001]] * 3), "product") == [0]


def test_many_members_do_not_underflow():
    np.testing.assert_allclose(fused_probabilities(tile(*[[1, 0], [0, 1]] * 50), "product"), [[0.5, 0.5]], atol=1e-3)


@pytest.mark.parametrize(
    ("members", "label"),
    [
        ([[0.5, 0.4, 0.1], [0.1, 0.8, 0.1]], 1),
        ([[0, 0.25, 0.75], [0, 0.75, 0.25]], 1),
        ([[0.51, 0.49, 0], [0.51, 0.49, 0], [0, 1, 0]], 0),
        ([[0.55, 0, 0.45], [0, 0.51, 0.49]], 0),
    ],
    ids=["tie-to-mean", "then-to-order", "votes-beat-mean", "no-vote-no-win"],
)
def test_majority(members, label):
    assert fused_labels(tile(*members), "majority") == [label]


@pytest.mark.parametrize("rule", FUSION_RULES)
@given(members=ensembles())
def test_rules_give_probabilities_whose_highest_is_the_label(rule, members):
    fused = fused_probabilities(members, rule)
    np.testing.assert_allclose(fused.sum(1), 1, atol=1e-5)
    np.testing.assert_allclose(fused[np.arange(5), fused_labels(members, rule)], fused.max(1), rtol=1e-5)


@pytest.mark.parametrize("rule", FUSION_RULES)
@given(members=ensembles())
def test_a_member_that_did_not_run_counts_for_nothing(rule, members):
    padded = np.concatenate([members, np.zeros_like(members[:, :2])], axis=1)
    np.testing.assert_allclose(fused_probabilities(padded, rule), fused_probabilities(members, rule), atol=1e-4)


def test_an_unknown_rule_lists_the_real_ones():
    with pytest.raises(UsageError, match="product, mean, majority"):
        check_rule("median")


def test_a_member_that_abstains_has_no_vote_unless_all_do():
    flat = [0.336, 0.332, 0.332]
    np.testing.assert_array_equal(
        fused_probabilities(tile([0.1, 0.8, 0.1], flat, flat), "majority", np.array([[True, False, False]])),
        [[0, 1, 0]],
    )
    np.testing.assert_array_equal(
        fused_probabilities(tile(flat, flat, [0, 0, 0]), "majority", np.array([[False, False, True]])), [[1, 0, 0]]
    )


def test_a_narrow_vote_still_counts():
    assert fused_labels(tile([0.52, 0.48], [0.52, 0.48], [0.1, 0.9]), "majority") == [0]
