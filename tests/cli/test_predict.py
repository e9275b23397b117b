import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from PIL import Image

from histovote.cli.main import main
from histovote.spreadsheet import cell
from tests.synthetic import CLASSES, make_mosaic, make_tile, write_dataset, write_version


@pytest.fixture
def predict(registry, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(make_tile("tumor")).save("a.png")
    Image.fromarray(make_mosaic([["tumor", "stroma"]])).save("mosaic.tif")
    (tmp_path / "notes.txt").write_text("not an image")
    start = ["predict", "--registry", str(registry.root), "--model", "toy"]
    return lambda *arguments: CliRunner().invoke(main, [*start, *arguments], catch_exceptions=False)


@pytest.mark.parametrize(("lacks", "said"), [("trust", "histovote calibrate"), ("mpp", "resized to one tile")])
def test_what_a_model_lacks_is_said_once(predict, registry, tmp_path, lacks, said):
    registry.publish(tmp_path / "draft", write_version(tmp_path / "draft").model_copy(update={lacks: None}))
    assert predict("a.png", "a.png", "--model", "toy@2").output.count(said) == 1
    assert said not in predict("a.png").output


def test_jsonl_gives_the_models_results_in_order(predict, model):
    done = predict("mosaic.tif", "notes.txt", "a.png", "--format", "jsonl", "--fusion", "mean", "--grid")
    expected = model.predict(["mosaic.tif", "notes.txt", "a.png"], fusion="mean", grid=True)
    assert [json.loads(line) for line in done.stdout.splitlines()] == [result.model_dump() for result in expected]
    assert done.exit_code == 1
    assert "toy@1 on " in done.stderr


def test_folders_are_searched_and_junk_is_skipped(predict, tmp_path):
    write_dataset(tmp_path / "tiles", 2)
    (tmp_path / "tiles" / ".DS_Store").write_text("junk")
    done = predict("tiles", "--format", "csv")
    rows = list(csv.DictReader(io.StringIO(done.stdout)))
    assert done.exit_code == 0
    assert [row["label"] for row in rows] == [name for name in CLASSES for _ in range(2)]
    assert all(float(row[f"prob_{row['label']}"]) > 0.9 for row in rows)


def test_csv_has_shares_errors_and_windows(predict):
    rows = list(csv.DictReader(io.StringIO(predict("mosaic.tif", "gone.png", "--format", "csv", "--grid").stdout)))
    assert [(row["verdict"], row["label"], row["share_tumor"], row["x"], row["error_code"]) for row in rows] == [
        ("mixed", "", "0.5", "", ""),
        ("confident", "tumor", "", "0", ""),
        ("confident", "stroma", "", "64", ""),
        ("", "", "", "", "file_not_found"),
    ]


def test_the_table_explains_each_row(predict):
    lines = [" ".join(line.split()) for line in predict("a.png", "mosaic.tif", "notes.txt").stdout.splitlines()]
    assert lines[0] == "verdict label p file"
    assert lines[1].startswith("confident tumor 0.9")
    assert lines[2] == "mixed - - mosaic.tif (area: tumor 50%, stroma 50%)"
    assert lines[3].startswith("error - - notes.txt (not_an_image: ")
    assert predict("mosaic.tif", "--grid").stdout.splitlines()[-1].split() == ["tumor", "stroma"]


def test_the_cascade_shows_who_ran(predict):
    assert list(json.loads(predict("a.png", "--cascade", "--format", "jsonl").stdout)["members"]) == ["small"]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows allows no such name")
def test_file_names_stay_text(predict, tmp_path):
    name = '=1+1,"\n\x1b[2J.png'
    (tmp_path / "a.png").rename(name)
    assert next(csv.DictReader(io.StringIO(predict(name, "--format", "csv").stdout)))["source"] == f"'{name}"
    assert predict(name).stdout.splitlines()[1].endswith('=1+1,"\\n\\x1b[2J.png')


@pytest.mark.parametrize("text", ["=A1", "+1", "-1", "@SUM(A1)", "\t1", "\r1", "  =A1"])
def test_a_formula_is_defused(text):
    assert (cell(text), cell(f"a{text}")) == (f"'{text}", f"a{text}")


def test_a_folder_with_no_images_fails_without_costing_the_rest(predict, tmp_path):
    (tmp_path / "nothing").mkdir()
    for done, rows in ((predict("nothing"), 0), (predict("nothing", "a.png"), 2)):
        assert (done.exit_code, len(done.stdout.splitlines())) == (1, rows)
        assert "no images under nothing" in done.stderr


@pytest.mark.parametrize("arguments", [[], ["a.png", "--mpp", "0"], ["a.png", "--fusion", "median"]])
def test_wrong_usage_exits_with_2_and_prints_no_rows(predict, arguments):
    done = predict(*arguments)
    assert (done.exit_code, done.stdout) == (2, "")


def test_what_was_rejected_has_no_probabilities_in_the_csv(predict):
    Image.fromarray(make_tile()[..., [0, 2, 1]]).save("green.png")
    rows = list(csv.DictReader(io.StringIO(predict("green.png", "a.png", "--format", "csv", "--grid").stdout)))
    assert [row["verdict"] for row in rows] == ["rejected", "rejected", "confident", "confident"]
    assert [any(row[f"prob_{name}"] for name in CLASSES) for row in rows] == [False, False, True, True]
    assert [row["plausible"] for row in rows] == ["", "", "tumor", "tumor"]


def test_an_assumed_scale_is_said(predict):
    assert "2 images state no scale, so 0.5 mpp was assumed" in predict("a.png", "mosaic.tif").stderr
    assert "assumed" not in predict("a.png", "--mpp", "0.5").stderr


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("command", [["predict"], ["predict", "--format", "csv"], ["explain"]])
def test_a_full_disk_ends_in_one_plain_message(predict, registry, command):
    script = "from histovote.cli.main import main; main()"
    arguments = [sys.executable, "-c", script, *command, "a.png", "--registry", registry.root, "--model", "toy"]
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(arguments, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert done.stderr.endswith("Error: Can't write the output: No space left on device.\n")
    assert "Traceback" not in done.stderr
