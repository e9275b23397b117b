import numpy as np
import pytest

from histovote.model.card import Gate
from histovote.recipes.precision_gate import passes
from histovote_train.export import precision_check

LABELS = np.arange(100) % 2
# Each tile is filled with its number, and has a mark in one corner that shows how it was turned.
TILES = np.arange(100, dtype=np.uint8)[:, None, None, None] * np.ones((1, 4, 4, 3), np.uint8)
TILES[:, 0, 1] = 255


def classifier(wrong=lambda numbers, upright: False):
    def classify(tiles):
        numbers = tiles[:, 2, 2, 0]
        classify.views.append(tiles[0].tobytes())
        return np.eye(2)[numbers % 2 ^ wrong(numbers, tiles[:, 0, 1, 0] == 255)]

    classify.views = []
    return classify


def test_full_agreement_needs_one_look():
    same = classifier()
    assert precision_check(classifier(), TILES, LABELS)(same) == Gate(agreement=1, accuracy_change=0, tiles=100)
    assert len(same.views) == 1


def test_one_near_tie_counts_as_one_label_of_eight_views():
    cheap = classifier(lambda numbers, upright: (numbers == 3) & upright)
    gate = precision_check(classifier(), TILES, LABELS)(cheap)
    assert (gate.agreement, gate.accuracy_change) == (799 / 800, -1 / 800)
    assert len(set(cheap.views)) == 8
    assert passes(gate)


def test_a_tile_that_is_always_lost_counts_in_full():
    gate = precision_check(classifier(), TILES, LABELS)(classifier(lambda numbers, upright: numbers == 3))
    assert (gate.agreement, gate.accuracy_change) == (0.99, -0.01)
    assert not passes(gate)


def test_answers_that_are_not_finite_agree_with_nothing():
    assert precision_check(classifier(), TILES, LABELS)(lambda tiles: np.full((len(tiles), 2), np.nan)).agreement == 0


@pytest.mark.parametrize(
    ("agreement", "change", "expected"),
    [(0.99, -0.003, True), (1, 0.003, True), (0.989, 0, False), (0.995, -0.004, False), (0.995, 0.004, False)],
)
def test_limits(agreement, change, expected):
    assert passes(Gate(agreement=agreement, accuracy_change=change, tiles=1000)) is expected
