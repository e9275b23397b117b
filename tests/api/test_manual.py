"""The manual's page on Python, run as it is written."""

import re
import shutil
from pathlib import Path

import pytest

from tests.slides.makers import write_svs
from tests.synthetic import make_mosaic, write_dataset

PAGE = (Path(__file__).parents[2] / "docs" / "python.md").read_text(encoding="utf-8")


def test_every_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    classes = ("stroma", "tumor")
    write_dataset(Path("tiles"), 4, classes, 150, groups=2)
    write_dataset(Path("new-tiles"), 2, classes, 150, seed=1)
    write_svs(tmp_path / "a.svs", make_mosaic([["tumor"] * 3, ["stroma"] * 3], 150))
    Path("slides").mkdir()
    shutil.copy("a.svs", "slides")
    Path("patients.csv").write_text("slide,patient,age\na,007,61\n", encoding="utf-8")
    before, names = set(Path().iterdir()), {}
    for block in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(block, names)

    assert set(Path().iterdir()) - before == {Path("models")}
    assert len(names["frame"]) == len(names["embeddings"].features) == 8
    assert names["results"].probabilities[names["frame"].verdict != "rejected"].sum(1) == pytest.approx(1, abs=0.01)
    assert (str(names["trained"].version), names["tested"].metrics["tiles"]) == ("lab@1", 4)
    assert names["adata"].shape == names["scan"].features.shape and len(names["scan"].tiles) == 6
    assert names["cohort"].to_frame("patient")[["patient", "age"]].to_numpy().tolist() == [["007", 61]]
