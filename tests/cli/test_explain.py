import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from histovote.cli.main import main
from tests.model.mapless import write_version_without_a_map
from tests.synthetic import make_tile, write_version


@pytest.fixture
def explain(registry, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder, label in (("a", "tumor"), ("b", "stroma")):
        Path("tiles", folder).mkdir(parents=True)
        Image.fromarray(make_tile(label)).save(f"tiles/{folder}/x.tif")
    start = ["explain", "--registry", str(registry.root), "--model", "toy", "--device", "cpu"]
    return lambda *arguments: CliRunner().invoke(main, [*start, *arguments], catch_exceptions=False)


def written(folder="out"):
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*.png"))


def test_numbers_are_the_librarys(explain, model):
    done = explain("tiles/a/x.tif", "--label", "stroma", "--fusion", "mean", "--mpp", "0.6")
    expected = model.explain(Path("tiles/a/x.tif"), label="stroma", fusion="mean", mpp=0.6).record().model_dump()
    assert done.exit_code == 0
    assert {**json.loads(done.stdout), "model": None} == {**expected, "model": None}


def test_overlays_keep_the_folders_so_that_names_never_clash(explain, model):
    done = explain("tiles", "--out", "out", "--label", "tumor")
    assert done.exit_code == 0
    assert written() == ["a/x.tif.tumor.png", "b/x.tif.tumor.png"]
    assert [line.split()[:2] for line in done.stdout.splitlines()] == [["confident", "tumor"], ["confident", "stroma"]]
    expected = model.explain("tiles/b/x.tif", label="tumor").overlay()
    assert np.array_equal(Image.open("out/b/x.tif.tumor.png"), expected)


def test_a_bad_file_fails_alone(explain):
    done = explain("gone.png", "tiles")
    assert done.exit_code == 1
    assert [json.loads(line)["result"]["index"] for line in done.stdout.splitlines()] == [1, 2]
    assert "gone.png  (file_not_found" in done.stderr


def test_a_member_without_a_map_is_named_once(explain, registry, tmp_path):
    registry.publish(tmp_path / "draft", write_version_without_a_map(tmp_path / "draft", "partial"))
    done = explain("tiles", "--model", "partial", "--out", "out", "--members")
    assert done.stderr.count("'medium' can't give a map") == 1
    assert written()[:3] == ["a/x.tif.tumor.large.png", "a/x.tif.tumor.png", "a/x.tif.tumor.small.png"]


def test_a_rejected_images_overlay_is_marked(explain):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)).save("noise.png")
    assert explain("noise.png", "--out", "out", "--label", "tumor").stdout.startswith("rejected")
    assert written() == ["noise.png.rejected.tumor.png"]


def test_a_class_name_is_never_a_path(explain, registry, tmp_path):
    card = write_version(tmp_path / "draft", "odd").model_copy(update={"classes": ["../up", "b", "c", "d"]})
    registry.publish(tmp_path / "draft", card)
    assert explain("tiles/a/x.tif", "--model", "odd", "--out", "out").exit_code == 0
    assert written() == ["x.tif.%2E.%2Fup.png"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [(["--label", "fat"], "no class 'fat'"), (["--mpp", "0"], "mpp must be"), (["--out", "tiles/a"], "outside")],
)
def test_wrong_usage(explain, options, cause):
    done = explain("tiles", *options)
    assert (done.exit_code, done.stdout) == (2, "")
    assert cause in done.stderr


def test_a_folder_that_cannot_be_made_is_reported(explain):
    Path("taken").write_text("a file")
    done = explain("tiles/a/x.tif", "--out", "taken/out")
    assert done.exit_code == 1
    assert "Can't write taken" in done.stderr
