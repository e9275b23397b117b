from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from histovote.errors import InputError, UsageError
from histovote.evaluation.comparison import Candidate, Correctness, compare_all
from tests.evaluation.made import make_predictions

FOLDS = {"folds": np.arange(600) // 60, "trained": np.full(600, 540)}


def pair(**fields):
    return [make_predictions(600, skill=skill, seed=seed, **fields) for seed, skill in enumerate((1.5, 1.8))]


def candidates(predictions):
    return [Candidate(str(number), Correctness.of(each)) for number, each in enumerate(predictions)]


def right(predictions):
    return (predictions.labels[:, 0] == predictions.truth).astype(float)


def test_groups_are_paired_as_scipy_would():
    predictions = pair(groups=20)
    (found,) = compare_all(candidates(predictions))
    first, second = (right(each).reshape(20, -1).mean(axis=1) for each in predictions)
    expected = stats.ttest_rel(second, first)
    assert (found.pairing, found.pairs) == ("groups", 20)
    assert (found.t, found.t_p, *found.interval) == pytest.approx((*expected, *expected.confidence_interval()))
    assert found.wilcoxon_p == pytest.approx(stats.wilcoxon((second - first).round(9)).pvalue, rel=0.2)


def test_folds_allow_for_shared_training_tiles():
    predictions = pair(groups=20, **FOLDS)
    (found,) = compare_all(candidates(predictions))
    plain = stats.ttest_rel(*(right(each).reshape(10, -1).mean(axis=1) for each in reversed(predictions)))
    assert (found.pairing, found.pairs, found.uncorrected_t_p) == ("runs", 10, pytest.approx(plain.pvalue))
    assert found.t == pytest.approx(plain.statistic / np.sqrt(1 + 10 / 9))
    assert compare_all(candidates(predictions), "groups")[0].pairs == 20


def test_tiles_get_mcnemars_test_and_a_warning():
    (found,) = compare_all(candidates(pair()))
    assert found.wilcoxon_p == pytest.approx(2 * stats.binom.cdf(found.losses, found.wins + found.losses, 0.5))
    assert "not independent" in found.notes[0]


def test_the_order_of_the_tiles_does_not_matter():
    first = make_predictions()
    arrays = {name: values for name, values in vars(first).items() if isinstance(values, np.ndarray)}
    second = replace(first, **{name: values[::-1] for name, values in arrays.items()})
    (found,) = compare_all(candidates([first, second]))
    assert (found.wins, found.losses, found.t, found.wilcoxon_p) == (0, 0, None, 1)


def test_several_comparisons_are_adjusted():
    first, second, third = candidates([*pair(), make_predictions(600, skill=1.6, seed=5)])
    alone = sorted(compare_all([first, other])[0].t_p for other in (second, third))
    together = sorted(each.t_p for each in compare_all([first, second, third]))
    assert together == pytest.approx([2 * alone[0], max(2 * alone[0], alone[1])])


def test_what_is_not_paired_is_refused():
    with pytest.raises(InputError, match="not tested on the same tiles"):
        compare_all(candidates([make_predictions(200), make_predictions(201)]))
    with pytest.raises(UsageError, match="only by tiles"):
        compare_all(candidates(pair()), "groups")


@pytest.mark.parametrize("groups", [None, 20])
def test_answers_survive_saving(tmp_path, groups):
    predictions = [replace(each, copies=each.ids[np.arange(600) // 2]) for each in pair(groups=groups)]
    read = []
    for number, each in enumerate(predictions):
        (tmp_path / "answers.npz").write_bytes(Correctness.of(each).to_bytes())
        read.append(Candidate(str(number), Correctness.read(tmp_path / "answers.npz")))
    found, expected = compare_all(read)[0], compare_all(candidates(predictions))[0]
    assert (found.pairs, found.t) == (groups or 300, pytest.approx(expected.t))
