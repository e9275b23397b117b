import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from histovote_train.config import MemberSettings
from histovote_train.fitting import Batches, Examples, plateau_rate


def drawn(labels, groups=None, seed=0, epoch=0, **settings):
    examples = Examples(np.arange(len(labels)), np.array(labels), groups and np.array(groups))
    batches = Batches(examples, MemberSettings(**settings), seed)
    batches.start_epoch(epoch)
    return np.stack([batches[step][0][0] for step in range(len(batches))])


@given(st.integers(1, 200), st.integers(1, 70), st.sampled_from([None, 0, 1]))
def test_an_epoch_has_every_example_in_equal_batches(count, batch_size, seed):
    times = np.bincount(drawn([0] * count, seed=seed, batch_size=batch_size).ravel(), minlength=count)
    assert set(times) <= {1, 2}
    assert times.sum() < count + batch_size


def test_the_order_follows_from_the_seed_and_the_epoch():
    orders = [drawn([0] * 64, seed=seed, epoch=epoch).tobytes() for seed, epoch in [(0, 3), (0, 3), (0, 4), (1, 3)]]
    assert orders[0] == orders[1]
    assert len(set(orders)) == 3


@pytest.mark.parametrize(
    ("balance", "shares"), [("none", [81, 9, 10]), ("classes", [45, 5, 50]), ("groups", [37.5, 12.5, 50])]
)
def test_balance_lifts_rare_classes_and_small_groups(balance, shares):
    groups = [0] * 810 + [1] * 90 + [2] * 100
    chosen = drawn([0] * 900 + [1] * 100, groups, balance=balance, batch_size=100).ravel()
    assert np.bincount(np.array(groups)[chosen]) / 10 == pytest.approx(shares, abs=2)


@pytest.mark.parametrize(
    ("losses", "rate"), [([3, 2, 1, 0], 1), ([1, 2, 2], 1), ([1, 2, 2, 2], 0.3), ([1] * 7, 0.09), ([1] * 99, 1e-6)]
)
def test_a_plateau_cuts_the_rate_down_to_a_floor(losses, rate):
    assert plateau_rate(1, [{"val_loss": loss} for loss in losses]) == pytest.approx(rate)
