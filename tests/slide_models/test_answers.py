"""`histovote slide` and `histovote.scan` with a slide model."""

import json

import numpy as np
import pandas as pd
import pytest

import histovote
from histovote.errors import HistovoteError
from tests.slide_models.made import make_bag, write_features, write_slide
from tests.slide_models.test_training import command


def test_every_slide_that_can_be_read_gets_figures_and_the_others_their_cause(cohort, tmp_path):
    folder, out = tmp_path / "new", tmp_path / "out"
    write_features(folder / "focal.h5", make_bag(5001, 3))
    write_features(folder / "bare.h5", make_bag(5002), placed=False)
    write_features(folder / "strange.h5", 5 * make_bag(5003) + 9)
    write_features(folder / "virchow.h5", make_bag(5004), encoder="virchow")
    write_features(folder / "coarse.h5", make_bag(5005), target_magnification=10)
    write_features(folder / "narrow.h5", make_bag(5006)[:, :8], placed=False)
    table = {"slide": ["focal", "bare", "coarse"], "patient": [*"aab"], "age": [61, 61, 7], "label": [*"xxy"]}
    pd.DataFrame(table).to_csv(tmp_path / "p.csv", index=False)
    words = "slide", folder, "--model", "focal", "--out", out, "--patients", tmp_path / "p.csv"
    assert "3 scanned, 0 skipped, 3 failed" in command(cohort.registry, *words, code=1)

    rows = pd.read_csv(out / "cohort.csv", index_col="slide")
    assert (rows.label["focal"], rows.label["bare"], rows.verdict["strange"]) == ("Focal", "Plain", "rejected")
    assert rows.loc["strange", ["prob_Focal", "prob_Plain"]].sum() == pytest.approx(1)
    assert "another scale" in rows.error["coarse"]
    assert all("another encoder" in rows.error[name] for name in ("virchow", "narrow"))
    together = cohort.focal.model.predict(np.vstack([make_bag(5001, 3), make_bag(5002)]))
    patients = pd.read_csv(out / "cohort.patients.csv", index_col="patient")
    assert patients.prob_Focal["a"] == pytest.approx(together.probabilities["Focal"], abs=1e-4)
    assert patients.status["b"] == "no_slides"
    assert (list(patients.age), list(patients.table_label)) == ([61, 7], ["x", "y"])
    with pytest.raises(HistovoteError, match=r"histovote\.scan"):
        cohort.focal.model.predict(folder / "focal.h5")

    top = json.loads((out / "focal.summary.json").read_text(encoding="utf-8"))["top_tiles"]
    assert {each["tile"] for each in top[:3]} == {0, 1, 2}
    tiles = json.loads((out / "focal.tiles.geojson").read_text(encoding="utf-8"))["features"]
    assert tiles[1]["geometry"]["coordinates"][0][:3] == [[256, 0], [512, 0], [512, 256]]
    assert tiles[1]["properties"]["classification"]["name"] == "for Focal"
    assert sum(abs(each["properties"]["measurements"]["share"]) for each in tiles) == pytest.approx(1)
    assert (out / "focal.map.png").is_file()
    assert list(pd.read_csv(out / "bare.tiles.csv")) == ["share"]
    assert "0 scanned, 3 skipped, 3 failed" in command(cohort.registry, *words, code=1)


def test_python_gives_risks_and_writes_nothing(cohort, tmp_path):
    files = [write_features(tmp_path / f"{name}.h5", make_bag(6000, focus)) for name, focus in (("a", 3), ("b", 0))]
    frame = histovote.scan(files, cohort.risk).to_frame()
    assert frame.risk[0] > frame.risk[1]
    one = histovote.scan(files[0], "risk", registry=cohort.registry)
    assert (one.summary.towards, one.tiles.share.idxmax() < 3, one.features.shape) == ("higher risk", True, (30, 16))
    assert "<img" in one._repr_html_()
    assert sorted(tmp_path.iterdir()) == files
    with pytest.raises(HistovoteError, match="Leave out cascade="):
        histovote.scan(files, cohort.risk, cascade=True)


def test_a_model_with_no_encoder_says_why_it_takes_no_slide(cohort, tmp_path):
    with pytest.raises(HistovoteError, match="Give it feature files"):
        histovote.scan(write_slide(tmp_path / "a.svs", True, 0), cohort.focal)


def test_a_tile_model_says_why_it_takes_no_feature_file(tmp_path):
    with pytest.raises(HistovoteError, match="It holds features, not pixels"):
        histovote.scan(write_features(tmp_path / "a.h5", make_bag(6000)))


def test_a_folder_holds_one_kind_of_result_and_knows_a_file_that_has_moved(cohort, tmp_path):
    file, out = write_features(tmp_path / "a.h5", make_bag(6000)), tmp_path / "out"
    first = histovote.scan(file, cohort.focal, out=out)
    (tmp_path / "moved").mkdir()
    again = histovote.scan(file.rename(tmp_path / "moved/a.h5"), cohort.focal, out=out)
    assert (again.status, again.name, again.summary.label) == ("skipped", "a", first.summary.label)
    assert len(again.tiles) == first.summary.tiles
    with pytest.raises(HistovoteError, match="holds the results of a slide model"):
        histovote.scan(write_slide(tmp_path / "a.svs", True, 0), out=out)
