import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as reference
from sklearn.calibration import calibration_curve

from histovote.evaluation.metrics import BINS, Bootstrap, compute_metrics
from histovote.model.fusion import softmax


def measured(truth, probabilities, units=None):
    classes = [str(label) for label in range(probabilities.shape[1])]
    bootstrap = Bootstrap(np.arange(len(truth)) if units is None else units)
    return compute_metrics(classes, truth, probabilities, probabilities.argmax(axis=1), bootstrap)


def answers(random, tiles, classes, skill=1.5, tied=False):
    truth = np.append(np.arange(classes), random.integers(classes, size=tiles))
    logits = random.normal(size=(len(truth), classes)) + skill * np.eye(classes)[truth]
    return truth, softmax((logits.round() if tied else logits).astype(np.float32))


@settings(max_examples=15)
@given(st.integers(0, 999), st.integers(5, 300), st.integers(2, 6), st.booleans())
def test_figures_agree_with_scikit_learn(seed, tiles, classes, tied):
    truth, probabilities = answers(np.random.default_rng(seed), tiles, classes, tied=tied)
    labels, found = probabilities.argmax(axis=1), measured(truth, probabilities)
    ppv, sensitivity, f1, _ = reference.precision_recall_fscore_support(truth, labels, zero_division=0)
    sides = [(truth != label, labels != label) for label in range(classes)]
    expected = {
        "sensitivity": sensitivity,
        "ppv": ppv,
        "f1": f1,
        "jaccard": reference.jaccard_score(truth, labels, average=None),
        "specificity": [reference.recall_score(*side) for side in sides],
        "npv": [reference.precision_score(*side) for side in sides],
        "auc": reference.roc_auc_score(np.eye(classes)[truth], probabilities, average=None),
    }
    for rate, values in expected.items():
        assert [each[rate].value or 0 for each in found.detail.per_class.values()] == pytest.approx(values, abs=1e-6)
        assert found.macro[rate].value == pytest.approx(np.mean(values), abs=1e-6)
    assert [found.accuracy.value, found.balanced_accuracy.value, found.log_loss.value, found.brier.value] == (
        pytest.approx(
            [
                reference.accuracy_score(truth, labels),
                reference.balanced_accuracy_score(truth, labels),
                reference.log_loss(truth, probabilities),
                reference.brier_score_loss(truth, probabilities, scale_by_half=False),
            ],
            abs=1e-5,
        )
    )
    assert found.detail.confusion == reference.confusion_matrix(truth, labels).tolist()
    normalised = reference.confusion_matrix(truth, labels, normalize="true")
    np.testing.assert_allclose(found.detail.normalised_confusion, normalised, atol=1e-4)
    curve = np.column_stack(reference.roc_curve(truth == 0, probabilities[:, 0], drop_intermediate=False)[:2])
    assert all(np.abs(curve - point).max(axis=1).min() < 1e-4 for point in found.detail.roc["0"])


def test_calibration_agrees_with_scikit_learn():
    truth, probabilities = answers(np.random.default_rng(0), 2000, 4)
    found = measured(truth, probabilities)
    right, claimed = calibration_curve(probabilities.argmax(axis=1) == truth, probabilities.max(axis=1), n_bins=BINS)
    bins = found.detail.reliability
    assert [each.accuracy for each in bins] == pytest.approx(right, abs=1e-4)
    assert found.ece.value == pytest.approx(np.average(abs(right - claimed), weights=[b.tiles for b in bins]), abs=1e-5)


def test_classes_without_tiles_are_left_out_of_means():
    found = measured(np.array([0, 0, 1, 1]), np.eye(3, dtype=np.float32)[[0, 2, 1, 1]])
    assert found.balanced_accuracy.value == 0.75
    assert found.detail.per_class["2"]["sensitivity"].value is None
    assert found.detail.per_class["2"]["auc"].value is None


def test_no_mistake_is_not_certainty():
    truth = np.arange(20) % 2
    found = measured(truth, np.eye(2, dtype=np.float32)[truth])
    assert (found.accuracy.low, found.accuracy.high) == (pytest.approx(0.839, abs=1e-3), 1)
    assert found.detail.per_class["0"]["sensitivity"].low < found.accuracy.low
    assert found.macro["auc"].low is None


def test_one_group_gives_no_interval():
    truth, probabilities = answers(np.random.default_rng(0), 50, 2)
    assert measured(truth, probabilities, np.zeros(52, np.intp)).accuracy.low is None


@pytest.mark.parametrize(("by_group", "least", "most"), [(True, 0.9, 0.99), (False, 0.3, 0.75)])
def test_only_intervals_by_group_cover_the_truth(by_group, least, most):
    random, groups = np.random.default_rng(0), np.repeat(np.arange(10), 50)
    bootstrap = Bootstrap(groups if by_group else np.arange(500))
    studies = [bootstrap.share(random.random(500) < random.beta(4, 1, 10)[groups]) for _ in range(300)]
    assert least < np.mean([each.low <= 0.8 <= each.high for each in studies]) < most


def test_auc_interval_is_that_of_a_plain_bootstrap():
    random = np.random.default_rng(0)
    truth, probabilities = answers(random, 1200, 2, skill=1)
    draws = random.integers(len(truth), size=(300, len(truth)))
    plain = np.quantile(
        [reference.roc_auc_score(truth[rows], probabilities[rows, 1]) for rows in draws], [0.025, 0.975]
    )
    auc = measured(truth, probabilities).detail.per_class["1"]["auc"]
    assert [auc.low, auc.high] == pytest.approx(plain, abs=0.008)
