import numpy as np
import pytest

from histovote.calibration.fit import (
    fit_calibration,
    fit_temperature,
    fit_threshold,
    fit_trust,
    shortfalls,
    tiles_needed,
)
from histovote.data.tile_store import DiskArray
from histovote.errors import UsageError
from histovote.model.fusion import softmax
from histovote.model.model import Model
from histovote.model.scores import Scores
from histovote.names import FUSION_RULES
from tests.synthetic import CLASSES, make_tiles


def honest(count, rng):
    """Logits whose softmax is the true chance of each label."""
    logits = rng.normal(0, 3, (count, 6)).astype(np.float32)
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(1)


def hard_tiles(per_class, seed):
    """Tiles that are part one tissue and part the next, labelled as either, so that mistakes are certain."""
    rng = np.random.default_rng(seed)
    tiles, labels = make_tiles(per_class, CLASSES[:3], seed=seed)
    others, other_labels = np.roll(tiles, 1, axis=0), np.roll(labels, 1)
    widths = np.where(rng.random(len(tiles)) < 0.3, rng.integers(0, 64, len(tiles)), 0)
    mixed = np.where(np.arange(64)[:, None] < widths[:, None, None, None], others, tiles)
    return mixed, np.where(widths + rng.normal(0, 5, len(tiles)) > 32, other_labels, labels)


def refitted(model, folder, tiles, labels, **options):
    for name in model.card.run_files:
        (folder / name).write_bytes((model.folder / name).read_bytes())
    trust = fit_trust(model, tiles, labels, folder, **{"passes": 300} | options)
    return Model(folder, model.card.model_copy(update={"trust": trust}), "cpu")


@pytest.mark.parametrize("temperature", [0.3, 1, 4])
def test_the_true_temperature_is_found(temperature):
    logits, labels = honest(20_000, np.random.default_rng(0))
    assert fit_temperature(logits * temperature, labels) == pytest.approx(temperature, rel=0.03)


@pytest.mark.parametrize("count", [5, 500])
def test_tiles_with_no_mistakes_earn_only_as_much_certainty_as_their_number(count):
    logits = np.tile(np.array([5, 0], np.float32), (count, 1))
    temperature = fit_temperature(logits, np.zeros(count, int))
    assert softmax(logits / temperature)[0, 1] == pytest.approx(0.5 / (count + 1), rel=0.01)


@pytest.mark.parametrize(("coverage", "count"), [(0.99, 99), (0.99, 500), (0.9, 30)])
def test_sets_cover_new_tiles_as_often_as_promised(coverage, count):
    rng, covered = np.random.default_rng(0), []
    for _ in range(300):
        logits, labels = honest(count + 300, rng)
        probabilities = softmax(logits)
        threshold = fit_threshold(probabilities[:count], labels[:count], coverage)
        hits = (probabilities[np.arange(len(labels)), labels] >= threshold) | (logits.argmax(1) == labels)
        covered.append(hits[count:].mean())
    assert coverage <= np.mean(covered) <= coverage + 0.6 * (1 - coverage)


def test_sets_cover_even_when_the_probabilities_are_far_too_sure():
    logits, labels = honest(20_000, np.random.default_rng(0))
    probabilities = softmax(3 * logits)
    threshold = fit_threshold(probabilities[::2], labels[::2], 0.95)
    assert (probabilities[np.arange(len(labels)), labels][1::2] >= threshold).mean() == pytest.approx(0.95, abs=0.008)


@pytest.mark.parametrize(("coverage", "needed"), [(0.99, 99), (0.95, 19), (0.9, 9), (0.999, 999)])
def test_too_few_tiles_give_no_threshold(coverage, needed):
    logits, labels = honest(needed, np.random.default_rng(0))
    assert tiles_needed(coverage) == needed
    assert fit_threshold(softmax(logits), labels, coverage) is not None
    assert fit_threshold(softmax(logits[1:]), labels[1:], coverage) is None


@pytest.mark.parametrize("coverage", [0, 1, 99, float("nan")])
def test_coverage_is_a_share(coverage):
    with pytest.raises(UsageError, match="between 0 and 1"):
        tiles_needed(coverage)


def test_trust_holds_on_new_tiles_under_every_rule_and_the_cascade(model, tmp_path):
    tiles, labels = hard_tiles(200, seed=1)
    fitted = refitted(model, tmp_path, DiskArray.write(tmp_path, [tiles]), labels, coverage=0.98)
    tiles, labels = hard_tiles(400, seed=2)
    full, in_turn = fitted.score(tiles), fitted.score(tiles, cascade=True)
    assert 0.5 < in_turn.alone.mean() < 0.95
    assert in_turn.alone.mean() == pytest.approx(fitted.card.trust.cascade.share, abs=0.06)
    for rule in FUSION_RULES:
        accuracies = []
        for scores in (full, in_turn):
            judged = fitted.judge(scores, rule)
            accuracies.append((judged.labels == labels).mean())
            assert judged.plausible[np.arange(len(labels)), labels].mean() >= 0.965
            assert judged.probabilities.max(1).mean() == pytest.approx(accuracies[-1], abs=0.025)
            assert (judged.verdicts == "rejected").mean() <= 0.005
        assert accuracies[0] < 0.98
        assert accuracies[1] >= accuracies[0] - 0.005


@pytest.mark.parametrize(("per_class", "coverage"), [(3, 0.9), (5, 0.95), (15, 0.98), (50, 0.99)])
def test_few_tiles_get_verdicts_at_the_coverage_that_they_support(model, tmp_path, per_class, coverage):
    tiles, labels = make_tiles(per_class)
    fitted = refitted(model, tmp_path, tiles, labels)
    assert fitted.card.trust.coverage == coverage
    assert {result.verdict for result in fitted.predict(make_tiles(2, seed=1)[0], mpp=0.5)} == {"confident"}
    said = f"for {coverage:.0%} of tiles" in " ".join(shortfalls(fitted.card.trust, fitted.card, labels))
    assert said == (coverage < 0.99)


def test_probabilities_alone_can_be_calibrated(model):
    tiles, labels = make_tiles(50)
    members = model.score(tiles).members
    sure = fit_calibration(Scores.of(members), labels, "product").rules["product"]
    members[::5] = np.roll(members[::5], 1, axis=2)
    unsure = fit_calibration(Scores.of(members), labels, "product").rules["product"]
    assert unsure.temperature > 2 * sure.temperature


def test_the_members_run_on_no_more_copies_than_allowed(model, tmp_path):
    tiles, labels = make_tiles(25)
    counts = []
    fit_trust(model, tiles, labels, tmp_path, passes=200, progress=counts.append)
    assert len(tiles) + 150 < sum(counts) <= len(tiles) + 202


def test_a_fit_is_repeatable(model, tmp_path):
    tiles, labels = make_tiles(10)
    fits = [
        (fit_trust(model, tiles, labels, tmp_path, passes=200), (tmp_path / "trust.npz").read_bytes()) for _ in range(2)
    ]
    assert fits[0] == fits[1]


@pytest.mark.parametrize("count", [1, 8])
def test_a_handful_of_tiles_gives_what_it_can_and_says_what_is_missing(model, tmp_path, count):
    tiles, labels = (part[:count] for part in make_tiles(2))
    fitted = refitted(model, tmp_path, tiles, labels, coverage=0.99)
    results = fitted.predict([*make_tiles(1, seed=1)[0], tiles[0][..., [0, 2, 1]]], cascade=True)
    assert [result.verdict for result in results] == ["uncertain"] * 4 + ["rejected"]
    assert all(result.plausible is None for result in results)
    notes = " ".join(shortfalls(fitted.card.trust, fitted.card, labels))
    assert "99% coverage needs 99" in notes
    assert "colour and focus alone" in notes
    assert ("no stroma, lympho, empty" in notes) == (count == 1)


@pytest.mark.parametrize(
    ("blue", "brown", "said"),
    [
        (10, 0, "looks only for brown"),
        (0, 10, "does not look for brown"),
        (10, 10, "no tile is rejected for its stain"),
    ],
)
def test_a_model_calibrated_on_other_stains_accepts_them_and_says_which_it_rejects(model, tmp_path, blue, brown, said):
    def stained(seed):
        tiles, labels = make_tiles(15, CLASSES[:3], seed=seed)
        tiles[: 3 * blue : 3] = tiles[: 3 * blue : 3][..., [1, 0, 2]]
        tiles[2 : 3 * brown : 3, :6] = (190, 160, 120)
        return tiles, labels

    fitted = refitted(model, tmp_path, *stained(0))
    assert not fitted.score(stained(1)[0]).rejections.any()
    assert said in " ".join(shortfalls(fitted.card.trust, fitted.card, stained(0)[1]))
