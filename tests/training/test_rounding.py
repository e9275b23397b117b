import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from histovote_train.rounding import round_filters, weight_steps


def in_steps(weights):
    return weights / weight_steps(weights)[:, None, None, None]


@given(st.integers(0, 999), st.integers(1, 70), st.integers(1, 3), st.sampled_from([0, 1, -5]))
def test_no_two_neighbouring_products_can_overflow_16_bits(seed, channels, side, offset):
    rng = np.random.default_rng(seed)
    inputs = rng.standard_normal((20, 1)) + 0.01 * rng.standard_normal((20, channels))
    rounded = round_filters(in_steps(rng.standard_normal((4, channels, side, side)) + offset), inputs.T @ inputs)
    products = 255 * rounded.transpose(0, 2, 3, 1).reshape(4, -1).astype(int)
    assert np.abs(products[:, 1:] + products[:, :-1]).max(initial=0) <= np.iinfo(np.int16).max
    assert np.abs(rounded).max() > 50


def test_feedback_beats_plain_rounding_on_correlated_inputs():
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((500, 8)) @ rng.standard_normal((8, 200)) + 0.1 * rng.standard_normal((500, 200))
    weights = in_steps(rng.standard_normal((16, 200, 1, 1)))

    def error(rounded):
        return (inputs @ (rounded - weights)[:, :, 0, 0].T).std()

    assert error(round_filters(weights, inputs.T @ inputs)) < 0.6 * error(np.rint(weights))


def test_an_input_that_never_varies_gets_plain_rounding():
    weights = in_steps(np.random.default_rng(0).standard_normal((4, 6, 1, 1)))
    np.testing.assert_array_equal(round_filters(weights, np.zeros((6, 6))), np.rint(weights))
