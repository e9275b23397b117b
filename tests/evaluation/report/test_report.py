import csv
import json
import re
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score

from histovote.colours import class_colours
from histovote.evaluation.predictions import Predictions
from histovote.evaluation.report import figure_lines, stored_page, write_report
from tests.evaluation.made import make_predictions

HISTORY = {"m0": [{"epoch": n, "loss": 1 / n, "accuracy": 1 - 0.5 / n, "val_loss": np.nan} for n in range(1, 301)]}


def report(folder, predictions, **options):
    summary = write_report(folder, predictions, **{"title": "A title"} | options)
    return summary, json.loads((folder / "report.json").read_text()), (folder / "report.html").read_text()


def rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_files_agree(tmp_path):
    predictions = make_predictions(groups=20)
    summary, found, page = report(tmp_path, predictions, history=HISTORY, private=False)
    accuracy = (predictions.labels[:, 0] == predictions.truth).mean()
    assert summary["accuracy"] == found["metrics"]["model"]["accuracy"]["value"] == pytest.approx(accuracy)
    assert float(rows(tmp_path / "metrics.csv")[0]["value"]) == pytest.approx(accuracy)
    assert np.mean([row["truth"] == row["label"] for row in rows(tmp_path / "predictions.csv")]) == accuracy
    assert sum(int(row["tiles"]) for row in rows(tmp_path / "confusion.csv") if row["predictor"] == "model") == 200
    assert all(f"{accuracy:.1%}" in text for text in (page, figure_lines(summary)[1]))
    assert "Learning curves" in page
    assert not re.search(r"https?:|<script|<link|\bnan\b", page)
    assert json.loads(json.dumps(summary, allow_nan=False)) == summary


def test_a_papers_baseline_is_shown_apart_from_the_members(tmp_path):
    predictions = make_predictions(predictors=("model", "rule:product", "member:m0", "baseline:plain", "colour"))
    summary, _, page = report(tmp_path, predictions)
    assert (list(summary["members"]), list(summary["baselines"])) == (["m0"], ["plain"])
    assert "Baseline plain" in page


def test_withheld_answers_count_as_wrong_only_as_served(tmp_path):
    predictions = make_predictions(
        100, skill=20, verdicts=np.array(["confident"] * 90 + ["rejected"] * 6 + ["mixed"] * 4)
    )
    summary, _, _ = report(tmp_path, predictions)
    assert [summary[key] for key in ("accuracy", "strict_accuracy", "rejected", "coverage")] == [1, 0.9, 0.06, 1]


@pytest.mark.parametrize(
    ("tiles", "classes", "members", "groups"), [(1, 2, 1, 1), (1000, 8, 10, 10), (30_000, 9, 2, 3000), (900, 60, 3, 90)]
)
def test_a_private_report_is_small_and_names_nothing(tmp_path, tiles, classes, members, groups):
    _, found, page = report(tmp_path, make_predictions(tiles, classes, members, groups), history=HISTORY)
    files = [path.read_bytes() for path in tmp_path.iterdir()]
    assert sum(map(len, files)) < 400_000
    assert not any(word in data for data in files for word in (b"SMITH", b"JONES", b"<img"))
    assert found["metrics"]["model"]["detail"]
    assert f"Member m{members - 1}" in page
    assert (tmp_path / "answers.npz").exists()


def test_users_text_stays_text(tmp_path):
    nasty = "=1+<script>alert(1)</script>"
    predictions = make_predictions(20, 2, skill=0, paths=tuple(f"{nasty}{n}" for n in range(20)))
    predictions = replace(predictions, classes=(nasty, "b"), groups=(nasty,) * 20)
    _, _, page = report(
        tmp_path, predictions, title=nasty, notes=[nasty], history={nasty: HISTORY["m0"]}, private=False
    )
    assert "<script" not in page
    assert not any(cell.startswith("=") for f in tmp_path.glob("*.csv") for row in rows(f) for cell in row.values())


@pytest.mark.parametrize(
    ("fields", "caveat"),
    [
        ({"groups": None, "grouped": False, "trained": np.full(200, 9)}, "in both training and test"),
        ({"groups": None, "grouped": False}, "the intervals are too narrow"),
        ({"grouped": False, "trained": np.full(200, 9)}, "came from the same slides"),
        ({"grouped": False}, None),
        ({"groups": 4}, "Only 4 slides or patients"),
        ({"seen": np.ones(200, bool)}, "on all of these tiles"),
        ({"seen": np.arange(200) < 50}, "On the other 150"),
        ({"skill": -1}, "Colour alone scores"),
        ({"truth": np.arange(200) % 3 % 2}, "No tile of class2"),
        ({"truth": np.where(np.arange(200) < 15, np.arange(200) % 3, np.arange(200) % 3 % 2)}, "class2 are from only"),
        ({"coverage": 0.99, "plausible": np.eye(3, dtype=bool)[np.arange(200) % 2]}, "not the 99% that the model"),
        ({"coverage": 0.99, "plausible": np.eye(3, dtype=bool)[np.maximum(np.arange(200), 4) % 3]}, None),
        ({}, None),
    ],
)
def test_caveats(tmp_path, fields, caveat):
    summary, _, page = report(tmp_path, make_predictions(**{"groups": 20, "grouped": True} | fields))
    assert len(summary["caveats"]) == bool(caveat)
    assert caveat in page if caveat else "Read this first" not in page


def test_colour_alone_is_no_warning_where_all_tiles_are_of_one_class(tmp_path):
    predictions = make_predictions(groups=20, grouped=True)
    predictions.truth[:] = predictions.labels[:] = 0
    assert "Colour alone" not in " ".join(report(tmp_path, predictions)[0]["caveats"])


@pytest.mark.parametrize(("colour", "warned"), [(93, True), (80, False)])
def test_colour_alone_is_a_warning_when_it_scores_nearly_as_well(tmp_path, colour, warned):
    predictions = make_predictions(groups=20, grouped=True)
    wrong = np.arange(200)[:, None] >= 2 * np.array([99, 99, 99, 99, colour])
    predictions.labels[:] = (predictions.truth[:, None] + wrong) % 3
    assert (f"Colour alone scores {colour}.0%" in " ".join(report(tmp_path, predictions)[0]["caveats"])) == warned


def test_backticks_in_a_note_become_code_and_nothing_else_does(tmp_path):
    _, _, page = report(tmp_path, make_predictions(), notes=["No `<b>` is <i>confident</i>."])
    assert "No <code>&lt;b&gt;</code> is &lt;i&gt;confident" in page


def test_folds_name_the_classes_that_they_lack(tmp_path):
    folds = np.where(np.arange(200) % 3 == 2, 0, np.arange(200) % 2)
    summary, found, _ = report(tmp_path, make_predictions(folds=folds))
    assert "Lacking       fold 2 has no class2" in figure_lines(summary)
    assert [(run["name"], run["lacks"]) for run in found["runs"]] == [("fold 1", []), ("fold 2", ["class2"])]


def test_repeating_the_same_tiles_does_not_narrow_the_interval(tmp_path):
    once = make_predictions()
    again = Predictions.pool([replace(once, repeats=np.full(200, repeat)) for repeat in range(5)])
    first, second = (report(tmp_path, predictions)[0] for predictions in (once, again))
    assert (second["tiles"], len(second["runs"])) == (200, 5)
    assert second["accuracy_interval"] == first["accuracy_interval"]


def test_an_external_cohort_is_not_said_to_leak(tmp_path):
    summary, _, _ = report(tmp_path, make_predictions())
    assert summary["split"] == "unknown"
    assert not re.search("training|likely high", " ".join(summary["caveats"]))


@pytest.mark.parametrize(("skill", "order"), [(1.5, (0, 1, 2, 3)), (1.5, (2, 0, 3, 1)), (-2, (0, 1, 2, 3))])
def test_weighted_kappa_follows_the_order_of_the_grades(tmp_path, skill, order):
    predictions = make_predictions(classes=4, skill=skill, grades=tuple(f"class{label}" for label in order))
    summary, _, page = report(tmp_path, predictions)
    expected = cohen_kappa_score(predictions.truth, predictions.labels[:, 0], labels=order, weights="quadratic")
    low, high = summary["weighted_kappa_interval"]
    assert summary["weighted_kappa"] == pytest.approx(expected, abs=1e-6)
    assert low < expected < high
    assert all(f"{expected:.3f}" in text for text in (page, "".join(figure_lines(summary))))
    assert "weighted_kappa" in {row["metric"] for row in rows(tmp_path / "metrics.csv")}


def test_a_case_gets_the_class_of_its_mean_probabilities(tmp_path):
    first = np.array([0.9, 0.4, 0.4, 0.6, 0.6, 0.1, 0.2, 0.9], np.float32)
    probabilities = np.repeat(np.column_stack([first, 1 - first])[:, None], 5, axis=1)
    truth, groups = np.array([0, 0, 0, 0, 0, 0, 1, 0]), tuple("aaabbbcc")
    predictions = make_predictions(8, 2, truth=truth, probabilities=probabilities, labels=probabilities.argmax(2))
    assert report(tmp_path, predictions)[0]["case_accuracy"] is None
    twice = Predictions.pool([replace(predictions, groups=groups, repeats=np.full(8, n)) for n in range(2)])
    summary, _, page = report(tmp_path, twice)
    assert [summary[key] for key in ("accuracy", "cases", "case_accuracy", "weighted_kappa")] == [0.625, 4, 0.75, None]
    assert "some slides or patients are several cases" in page


def test_the_page_has_the_cards_words_and_the_classes_colours(tmp_path, model):
    about = {
        "organ": "colon",
        "class_descriptions": {"class1": "a <second> class"},
        "metrics": {"caveats": ["No fat."]},
    }
    card = model.card.model_copy(update=about)
    _, _, page = report(tmp_path / "new", make_predictions(card=card))
    report(tmp_path / "old", make_predictions())
    for text in (page, stored_page(tmp_path / "old", card).decode()):
        assert all(words in text for words in ("colon", "a &lt;second&gt; class", "No fat."))
        assert ".c0 {{ color: rgb({} {} {}); }}".format(*class_colours(1)[0]) in text
    (tmp_path / "new/report.json").write_text("{}")
    assert stored_page(tmp_path / "new", card).decode() == page
