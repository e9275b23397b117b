import csv
import json
import re
from dataclasses import replace

import numpy as np
import pytest

from histovote.evaluation.predictions import Predictions
from histovote.evaluation.report import summary_lines, write_report
from tests.evaluation.made import make_outcomes

HISTORY = {"m0": [{"epoch": n, "loss": 1 / n, "accuracy": 1 - 0.5 / n, "val_loss": np.nan} for n in range(1, 301)]}


def report(folder, outcomes, **options):
    summary = write_report(folder, outcomes, **{"title": "A title"} | options)
    return summary, json.loads((folder / "report.json").read_text()), (folder / "report.html").read_text()


def rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_files_agree(tmp_path):
    outcomes = make_outcomes(groups=20)
    summary, found, page = report(tmp_path, outcomes, history=HISTORY, private=False)
    accuracy = (outcomes.labels[:, 0] == outcomes.truth).mean()
    assert summary["accuracy"] == found["metrics"]["model"]["accuracy"]["value"] == pytest.approx(accuracy)
    assert float(rows(tmp_path / "metrics.csv")[0]["value"]) == pytest.approx(accuracy)
    assert np.mean([row["truth"] == row["label"] for row in rows(tmp_path / "predictions.csv")]) == accuracy
    assert sum(int(row["tiles"]) for row in rows(tmp_path / "confusion.csv") if row["predictor"] == "model") == 200
    assert all(f"{accuracy:.1%}" in text for text in (page, summary_lines(summary)[1]))
    assert "Learning curves" in page
    assert not re.search(r"https?:|<script|<link|\bnan\b", page)
    assert json.loads(json.dumps(summary, allow_nan=False)) == summary


def test_a_papers_baseline_is_shown_apart_from_the_members(tmp_path):
    outcomes = make_outcomes(predictors=("model", "rule:product", "member:m0", "baseline:plain", "colour"))
    summary, _, page = report(tmp_path, outcomes)
    assert (list(summary["members"]), list(summary["baselines"])) == (["m0"], ["plain"])
    assert "Baseline plain" in page


def test_withheld_answers_count_as_wrong_only_as_served(tmp_path):
    outcomes = make_outcomes(100, skill=20, verdicts=np.array(["confident"] * 90 + ["rejected"] * 6 + ["mixed"] * 4))
    summary, _, _ = report(tmp_path, outcomes)
    assert [summary[key] for key in ("accuracy", "strict_accuracy", "rejected", "coverage")] == [1, 0.9, 0.06, 1]


@pytest.mark.parametrize(
    ("tiles", "classes", "members", "groups"), [(1, 2, 1, 1), (1000, 8, 10, 10), (30_000, 9, 2, 3000), (900, 60, 3, 90)]
)
def test_a_private_report_is_small_and_names_nothing(tmp_path, tiles, classes, members, groups):
    _, found, page = report(tmp_path, make_outcomes(tiles, classes, members, groups), history=HISTORY)
    files = [path.read_bytes() for path in tmp_path.iterdir()]
    assert sum(map(len, files)) < 400_000
    assert not any(word in data for data in files for word in (b"SMITH", b"JONES", b"<img"))
    assert found["metrics"]["model"]["detail"]
    assert f"Member m{members - 1}" in page
    assert (tmp_path / "answers.npz").exists()


def test_users_text_stays_text(tmp_path):
    nasty = "=1+<script>alert(1)</script>"
    outcomes = make_outcomes(20, 2, skill=0, paths=tuple(f"{nasty}{n}" for n in range(20)))
    outcomes = replace(outcomes, classes=(nasty, "b"), groups=(nasty,) * 20)
    _, _, page = report(tmp_path, outcomes, title=nasty, notes=[nasty], history={nasty: HISTORY["m0"]}, private=False)
    assert "<script" not in page
    assert not any(cell.startswith("=") for f in tmp_path.glob("*.csv") for row in rows(f) for cell in row.values())


@pytest.mark.parametrize(
    ("fields", "caveat"),
    [
        ({"groups": None, "grouped": False}, "per tile and likely high"),
        ({"grouped": False, "trained": np.full(200, 9)}, "ignored the groups"),
        ({"grouped": False}, "only if none of these groups"),
        ({"groups": 4}, "Only 4 independent groups"),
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
    summary, _, page = report(tmp_path, make_outcomes(**{"groups": 20, "grouped": True} | fields))
    assert len(summary["caveats"]) == bool(caveat)
    assert caveat in page if caveat else "Read this first" not in page


def test_backticks_in_a_note_become_code_and_nothing_else_does(tmp_path):
    _, _, page = report(tmp_path, make_outcomes(), notes=["No `<b>` is <i>confident</i>."])
    assert "No <code>&lt;b&gt;</code> is &lt;i&gt;confident" in page


def test_folds_name_the_classes_that_they_lack(tmp_path):
    folds = np.where(np.arange(200) % 3 == 2, 0, np.arange(200) % 2)
    summary, found, _ = report(tmp_path, make_outcomes(folds=folds))
    assert "Lacking       fold 2 has no class2" in summary_lines(summary)
    assert [(run["name"], run["lacks"]) for run in found["runs"]] == [("fold 1", []), ("fold 2", ["class2"])]


def test_repeating_the_same_tiles_does_not_narrow_the_interval(tmp_path):
    once = make_outcomes()
    again = Predictions.pool([replace(once, repeats=np.full(200, repeat)) for repeat in range(5)])
    first, second = (report(tmp_path, outcomes)[0] for outcomes in (once, again))
    assert (second["tiles"], len(second["runs"])) == (200, 5)
    assert second["accuracy_interval"] == first["accuracy_interval"]
