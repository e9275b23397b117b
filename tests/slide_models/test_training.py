"""Training from a table, and `evaluate`, `compare`, `calibrate` and the registry on what it makes."""

import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import histovote
from histovote.cli.main import main
from histovote.errors import HistovoteError
from tests.slide_models.made import make_bag, write_cohort, write_features


def command(registry, *words, code=0):
    done = CliRunner().invoke(main, [*map(str, words), "--registry", str(registry)])
    assert done.exit_code == code, (done.output, done.exception)
    return done.output


def test_figures_are_by_patient_and_the_stored_report_names_nobody(cohort):
    assert cohort.focal.metrics["patients"] == 40
    assert cohort.focal.metrics["auc"] > 0.95
    assert cohort.risk.metrics["c_index"] > 0.65
    page = (cohort.risk.report / "report.html").read_text(encoding="utf-8")
    assert "Kaplan-Meier" in page
    assert "log-rank" in page
    assert not (cohort.focal.report / "predictions.csv").exists()
    assert '"p1"' not in (cohort.focal.version.folder / "card.json").read_text(encoding="utf-8")


def test_labels_that_are_shuffled_give_chance(cohort):
    """One shuffle of 80 labels strays by about 0.08 either way, so several are averaged."""
    shuffles = (np.random.default_rng(seed).permutation(cohort.table.kind.to_numpy()) for seed in range(3))
    tables = (cohort.table[["slide"]].assign(kind=kinds) for kinds in shuffles)
    runs = [histovote.train(table, slides=cohort.slides, target="kind", folds=5) for table in tables]
    assert np.mean([each.metrics["auc"] for each in runs]) == pytest.approx(0.5, abs=0.1)
    assert "better than chance" in repr(runs[0])
    assert runs[0].version is None


def test_sites_are_held_out_first_and_a_site_that_predicts_the_label_is_named(tmp_path):
    random, sites = np.random.default_rng(0), np.arange(48) // 4
    looks = 2 * random.standard_normal((12, 16), np.float32)
    for n, site in enumerate(sites):
        write_features(tmp_path / f"s{n}.h5", make_bag(n) + looks[site])
    table = pd.DataFrame({"slide": [f"s{n}" for n in range(48)], "site": sites, "kind": sites % 2})
    done = histovote.train(table, slides=tmp_path, target="kind")
    by_site, by_patient = done.metrics["tests"]
    assert done.metrics["split"] == "sites held out"
    assert done.metrics["auc"] == by_site["auc"] < 0.8 < 0.95 < by_patient["auc"]
    assert "The site alone predicts the label" in done.metrics["caveats"][0]
    assert done.to_frame().query("test == 'sites held out'").groupby("site").fold.nunique().max() == 1


def test_all_that_is_left_out_is_named_and_the_test_part_trains_nothing(tmp_path):
    table = write_cohort(tmp_path / "features", 28).assign(split=["train"] * 20 + ["test"] * 8)
    table.loc[0, "kind"], table.loc[1, "slide"], table.loc[20, "split"], table.loc[5, "kind"] = (
        None,
        "lost",
        "val",
        "FOCAL",
    )
    (tmp_path / "features/s4.h5").write_bytes(b"not HDF5")
    table.to_excel(book := tmp_path / "table.xlsx", index=False)
    options = "--slides", tmp_path / "features", "--target", "Kind", "--name", "m", "--out", tmp_path / "report"
    said = command(tmp_path / "registry", "train", book, *options)
    for line in ("label is missing, which were left out (1): s0", "no file, which were left out (1): lost"):
        assert line in said
    assert "no row, which were left out (1): s1" in said
    assert "s4.h5 (" in said
    assert "also in the test part, which were left out (1): s20" in said
    assert list(pd.read_csv(tmp_path / "report/predictions.csv").patient) == ["p10", "p11", "p12", "p13"]
    assert histovote.load("m", tmp_path / "registry").card.data["patients"] == 10
    assert "lost" not in (tmp_path / "registry/m/1/report/report.json").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"kind": np.arange(80) // 4 * 0.37}, {}, "continuous numbers"),
        ({"kind": ["a"] * 80}, {}, "two or more"),
        ({"kind": ["a"] * 76 + ["b"] * 4}, {}, "2 with the class 'b'"),
        ({"kind": ["a", "b", "b"] * 26 + ["a"] * 2}, {}, "A patient has one label"),
        ({"split": "holdout"}, {}, "not train, validation or test"),
        ({"died": 2}, {"target": None, "survival": "months,died"}, "Write 1 for an event"),
        ({"died": 0}, {"target": None, "survival": "months,died"}, "0 with an event"),
        ({"months": -1}, {"target": None, "survival": ("months", "died")}, "0 or more"),
        ({"slide": [f"x{n}" for n in range(80)]}, {}, "None of the table's slides"),
        ({}, {"target": "grade"}, "no header with a column 'grade'"),
        ({}, {"survival": "months,died"}, "either classes"),
        ({}, {"slides": None}, "slides="),
        ({}, {"epochs": 3}, "Leave out epochs="),
        ({}, {"encoders": "kather-resnet18"}, "another encoder"),
    ],
)
def test_what_cannot_train_is_refused_with_its_cause(cohort, change, options, message):
    with pytest.raises(HistovoteError, match=message):
        histovote.train(cohort.table.assign(**change), **{"slides": cohort.slides, "target": "kind"} | options)


def test_files_of_two_encoders_do_not_train_one_model(tmp_path):
    table = write_cohort(tmp_path, 12)
    write_features(tmp_path / "s7.h5", make_bag(7), encoder="virchow")
    with pytest.raises(HistovoteError, match=r"s7 has features of another encoder.*virchow.*uni"):
        histovote.train(table, slides=tmp_path, target="kind")


def test_evaluate_compare_and_calibrate(cohort, tmp_path):
    table = write_cohort(tmp_path / "new", 48, seed=1)
    table.replace({"Focal": "focal", "Plain": "none"}).to_csv(listed := tmp_path / "new.csv", index=False)
    new, registry = ("--slides", tmp_path / "new", "--map", "none=Plain"), tmp_path / "registry"
    cohort.focal.publish("focal", registry)
    said = command(registry, "evaluate", listed, "--model", "focal", *new, "--out", tmp_path / "report")
    assert "24 patients" in said
    assert "trained the model" not in said
    again = histovote.evaluate(cohort.table, cohort.risk, slides=cohort.slides)
    assert "40 of these 40 patients trained the model" in again.metrics["caveats"][0]

    assert "Published focal@2" in command(registry, "calibrate", listed, "--model", "focal", *new, "--coverage", "0.9")
    before, after = (histovote.load(f"focal@{number}", registry) for number in (1, 2))
    assert (after.card.trust.patients, after.card.trust.coverage) == (24, 0.9)
    assert after.predict(make_bag(9999, 4)).members == before.predict(make_bag(9999, 4)).members

    (found,) = json.loads(command(registry, "compare", "focal:mean", "focal", "--format", "json"))
    assert found["second_value"] == pytest.approx(cohort.focal.metrics["auc"])
    assert found["difference"] == pytest.approx(found["second_value"] - found["first_value"])
    assert "Difference  +0.000" in command(registry, "compare", "focal@1", "focal@2", "--data", listed, *new)
    assert histovote.compare("risk:mean", cohort.risk, registry=cohort.registry)[0].figure == "c_index"
    with pytest.raises(HistovoteError, match="not tested on the same patients"):
        histovote.compare(cohort.focal, tmp_path / "report")


def test_the_registry_lists_packs_and_verifies_slide_models(cohort, tmp_path):
    assert "survival (slide model)" in command(cohort.registry, "models", "list")
    assert "16 numbers a tile from uni" in command(cohort.registry, "models", "show", "focal")
    command(cohort.registry, "models", "pack", "risk", "--out", tmp_path / "risk.zip")
    command(tmp_path, "models", "import", tmp_path / "risk.zip")
    command(tmp_path, "models", "alias", "risk", "trial", "1")
    assert histovote.load("risk@trial", tmp_path).predict(make_bag(1)) == cohort.risk.model.predict(make_bag(1))
    assert "ok      risk" in command(tmp_path, "models", "verify", "risk")
    (tmp_path / "risk/1/slide.onnx").write_bytes((cohort.focal.version.folder / "slide.onnx").read_bytes())
    assert "does not match its hash" in command(tmp_path, "models", "verify", "risk", code=1)


def test_commands_for_tiles_say_what_a_slide_model_is_for(cohort, tmp_path):
    (tmp_path / "a.png").touch()
    assert "histovote slide" in command(cohort.registry, "predict", tmp_path / "a.png", "--model", "focal", code=2)


def test_a_rare_class_that_is_often_missed_is_named_wherever_warnings_are_shown(cohort, tmp_path):
    rare = np.arange(72) % 6 == 0
    for n in range(72):
        write_features(tmp_path / f"features/s{n}.h5", make_bag(n) + 0.03 * rare[n])
    table = pd.DataFrame({"slide": [f"s{n}" for n in range(72)], "kind": np.where(rare, "lobular", "ductal")})
    done = histovote.train(table, "m", slides=tmp_path / "features", target="kind", registry=tmp_path / "registry")
    found = done.to_frame().query("truth == label == 'lobular'")
    page, shown = (
        (done.report / "report.html").read_text("utf-8"),
        command(tmp_path / "registry", "models", "show", "m"),
    )
    for text in (repr(done), page, shown):
        assert f"it found only {len(found)} of 12 patients with lobular (patients held out)." in " ".join(text.split())
    assert "often misses" not in repr(cohort.focal) + repr(cohort.risk)
