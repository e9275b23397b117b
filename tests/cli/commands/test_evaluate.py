import json
import resource
import shutil
import subprocess
import sys

import pytest
from click.testing import CliRunner

from histovote.cli.main import main
from histovote.data.duplicates import exact_keys
from histovote.data.labelled import read_labelled
from histovote.data.seen import write_seen_keys
from histovote.data.tile_store import store_tiles
from histovote.errors import HistovoteError
from histovote.evaluation.report import write_report
from tests.evaluation.made import make_predictions
from tests.synthetic import MPP, TILE_SIZE, write_dataset, write_version


@pytest.fixture
def tiles(tmp_path):
    folder = write_dataset(tmp_path / "tiles", per_class=6)
    shutil.move(min((folder / "01_TUMOR").iterdir()), folder / "02_STROMA")
    return folder


@pytest.fixture
def run(registry):
    def invoke(*arguments):
        return CliRunner().invoke(
            main, [*map(str, arguments), "--registry", str(registry.root)], catch_exceptions=False
        )

    return invoke


def test_evaluate_writes_a_report_with_the_mistake(run, tiles, tmp_path):
    result = run("evaluate", tiles, "--model", "toy", "--group-by", r"slide(\d)", "--out", tmp_path / "out")
    assert result.exit_code == 0
    assert "24 tiles of 4 slides or patients" in result.stdout
    assert "Accuracy      95.8%" in result.stdout
    page = (tmp_path / "out/report.html").read_text()
    assert (page.count("data:image/jpeg"), page.count("slide0_0000.png")) == (1, 1)


def test_a_report_in_the_registry_is_private(run, tiles, registry):
    assert run("evaluate", tiles, "--model", "toy", "--out", registry.root / ".reports").exit_code == 0
    assert not any(b"slide0" in path.read_bytes() for path in (registry.root / ".reports").iterdir())


def test_classes_are_mapped(run, tiles):
    (tiles / "02_STROMA").rename(tiles / "MUS")
    refused = run("evaluate", tiles, "--model", "toy")
    assert (refused.exit_code, "--map, as in mus=CLASS" in refused.stderr) == (1, True)
    assert "95.8%" in run("evaluate", tiles, "--model", "toy", "--map", "MUS=stroma").stdout


@pytest.mark.parametrize("options", [["--map", "mus"], ["--map", "tumor=x"], ["--part", "test"], ["--mpp", "0"]])
def test_wrong_usage(run, tiles, options):
    assert run("evaluate", tiles, "--model", "toy", *options).exit_code == 2


def test_an_unreadable_tile_costs_the_others_nothing(run, tiles):
    (tiles / "01_TUMOR/broken.png").touch()
    result = run("evaluate", tiles, "--model", "toy")
    assert (result.exit_code, "24 tiles" in result.stdout, "broken.png" in result.stderr) == (1, True, True)


def test_only_a_ready_made_test_part_is_used(run, tmp_path):
    write_dataset(tmp_path / "data/train", per_class=2)
    write_dataset(tmp_path / "data/test", per_class=1, seed=1)
    assert "  4 tiles" in run("evaluate", tmp_path / "data", "--model", "toy").stdout
    assert " 12 tiles" in run("evaluate", tmp_path / "data", "--model", "toy", "--part", "all").stdout


def test_evaluate_needs_no_training_library(tiles, registry):
    hidden = "import sys; sys.modules.update(dict.fromkeys(['tensorflow', 'keras', 'matplotlib']))"
    command = [sys.executable, "-c", f"{hidden}; from histovote.cli.main import main; main()", "evaluate", tiles]
    done = subprocess.run([*command, "--model", "toy", "--registry", registry.root], capture_output=True, text=True)
    assert "95.8%" in done.stdout, done.stderr


def test_a_model_knows_its_training_tiles(run, tiles, registry, tmp_path):
    known = store_tiles(read_labelled(tiles).subset(range(10)), tmp_path, TILE_SIZE, MPP)
    card = write_version(tmp_path / "draft", "trained")
    write_seen_keys(tmp_path / "draft", exact_keys(known[:]))
    registry.publish(tmp_path / "draft", card)
    assert "trained or tuned on 10 of these 24 tiles" in run("evaluate", tiles, "--model", "trained").stdout
    assert "on 10 of these tiles, which favours it" in run("compare", "toy", "trained", "--data", tiles).stdout


def test_compare_reads_folders_and_stored_reports(run, registry, tmp_path):
    write_report(tmp_path / "weak", make_predictions(groups=10, skill=1), title="weak")
    write_report(tmp_path / "draft/report", make_predictions(groups=10, skill=3, seed=1), title="strong")
    registry.publish(tmp_path / "draft", write_version(tmp_path / "draft", "strong"))
    (found,) = json.loads(run("compare", tmp_path / "weak", "strong", "--format", "json").stdout)
    assert (found["pairing"], found["wins"], found["t_p"] < 0.01) == ("groups", 10, True)
    assert "10 groups: 10 better" in run("compare", "strong@1:colour", "strong:m0").stdout
    assert "Choose from model, product, m0" in run("compare", "strong", "strong:m9").stderr
    assert "--data" in run("compare", "strong", "toy").stderr


def test_compare_on_new_tiles(run, tiles):
    result = run("compare", "toy:small", "toy", "--data", tiles, "--group-by", r"slide(\d)")
    assert (result.exit_code, "4 groups" in result.stdout) == (0, True)


@pytest.mark.parametrize("limit", [100, 20_000])
def test_a_full_disk_keeps_the_earlier_report(run, tiles, tmp_path, limit):
    out = tmp_path / "out"
    write_report(out, make_predictions(), title="earlier", private=False)
    earlier = {path.name: path.read_bytes() for path in out.iterdir()}
    old = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, old[1]))
    try:
        with pytest.raises(HistovoteError, match="Can't write to"):
            write_report(out, make_predictions(seed=1), title="later")
        result = run("evaluate", tiles, "--model", "toy", "--out", out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, old)
    assert (result.exit_code, "Can't write to" in result.stderr) == (1, True)
    assert {path.name: path.read_bytes() for path in out.iterdir()} == earlier


def test_grades_and_cases_are_reported(run, tiles, model):
    options = ["evaluate", tiles, "--model", "toy", "--group-by", r"slide(\d)", "--grades"]
    lines = run(*options, ", ".join(reversed(model.classes))).stdout
    assert ("weighted kappa 0.9" in lines, "By case" in lines) == (True, True)
    refused = run(*options, "tumor,stroma")
    assert (refused.exit_code, "List them all with --grades" in refused.stderr) == (2, True)
