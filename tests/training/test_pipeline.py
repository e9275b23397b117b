"""`histovote train` as users run it, on tiles that the tests make."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from histovote.cli.main import main
from histovote.data.labelled import read_labelled
from histovote.data.seen import write_seen_keys
from histovote.errors import InputError
from histovote.recipes.dataset import make_splits, store_dataset
from histovote.recipes.workflow import RUNS_FOLDER, work_folder
from histovote.registry import Registry
from histovote_train.config import load_recipe
from histovote_train.pipeline import without_seen
from tests.serving import encode, form
from tests.synthetic import CLASSES, make_tiles, write_dataset

SIZE = 32
RECIPE = """
weights = "random"
stages = 1
epochs = 12
batch_size = 16
rate = 0.01
schedule = "cosine"
coverage = 0.9
split = { validation = 0.25, test = 0.15 }
augment.flips = true
members.small.backbone = "mobilenetv4"
members.large.backbone = "resnet18"
"""
QUICK = ["--epochs", "1", "--set", "only=small", "--set", "precisions=[]"]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "recipe.toml").write_text(RECIPE)
    return write_dataset(folder / "tiles", per_class=40, size=SIZE, groups=8), folder / "recipe.toml"


@pytest.fixture
def command(inputs, tmp_path):
    tiles, recipe = map(str, inputs)
    return ["train", tiles, "--recipe", recipe, "--name", "lab", "--registry", str(tmp_path / "registry")]


def run(*arguments):
    return CliRunner().invoke(main, [str(each) for each in arguments], catch_exceptions=False)


def test_a_killed_run_resumes_then_exports_publishes_serves_and_predicts(command, tmp_path, serve):
    command += ["--group-by", r"slide(\d)", "--mpp", "0.5"]
    program = [sys.executable, "-c", "from histovote.cli.main import main; main()"]
    with subprocess.Popen([*program, *command], stderr=subprocess.PIPE, text=True) as first:
        line = next(line for line in first.stderr if "epoch 3/12" in line)
        first.kill()
    assert line.endswith("left\n")
    assert "lab" not in Registry(tmp_path / "registry").names()

    done = run(*command)

    assert done.exit_code == 0, done.output
    assert "small: resuming after epoch" in done.stderr
    assert "small: epoch 1/12" not in done.stderr
    assert "Published lab@1" in done.stdout
    assert not (tmp_path / "registry" / RUNS_FOLDER / "lab").exists()

    tiles, labels = make_tiles(5, size=SIZE, seed=7)
    client = serve(tmp_path / "registry", model="lab").client
    results = client.post("/api/v1/predict", files=form(map(encode, tiles))).json()["results"]
    assert sum(result["label"] == CLASSES[label] for result, label in zip(results, labels, strict=True)) >= 18
    assert list(results[0]["members"]) == ["small", "large"]
    assert set(results[0]["fused"]) == {"product", "mean", "majority"}
    assert results[0]["scale"] == {"mpp": 0.5, "source": "assumed", "windows": 1}
    assert any(result["verdict"] == "confident" for result in results)
    card = Registry(tmp_path / "registry").resolve("lab").card()
    assert card.classes == list(CLASSES)
    assert sum(card.data["tiles"].values()) == 160


def test_a_second_version_is_not_served_until_it_is_promoted(command, tmp_path):
    run(*command, *QUICK)
    done = run(*command, *QUICK, "--out", tmp_path / "report")
    assert "histovote models alias lab default 2" in done.stdout
    assert Registry(tmp_path / "registry").resolve("lab").number == 1
    assert "slide" in (tmp_path / "report" / "predictions.csv").read_text()
    assert not any(b"slide0_" in path.read_bytes() for path in (tmp_path / "registry").rglob("*") if path.is_file())


def test_a_member_starts_from_a_published_one_and_is_tested_on_an_external_set(command, tmp_path):
    run(*command, *QUICK)
    other = write_dataset(tmp_path / "other", per_class=3, classes=CLASSES[:2], size=SIZE)
    min(other.iterdir()).rename(other / "theirs")
    changes = [
        "weights=lab@1/small",
        f"external.far.path={other}",
        f"external.far.map.theirs={CLASSES[0]}",
        "organ=gut",
    ]

    done = run(*command, *QUICK, *(f"--set={change}" for change in changes))

    card = Registry(tmp_path / "registry").resolve("lab@2").card()
    assert (card.organ, card.recipe["members"]["small"]["weights"]) == ("gut", "lab@1/small")
    assert card.metrics["external"]["far"]["tiles"] == 6
    assert "On 6 images of far" in done.stdout
    assert str(tmp_path) not in card.model_dump_json()
    assert "left out" not in done.stdout
    assert "no fine-tuned member 'big'" in run(*command, "--set", "weights=lab@1/big").stderr


def test_tiles_that_a_parent_has_seen_are_never_held_out(inputs, tmp_path):
    recipe = load_recipe(inputs[1])
    dataset = store_dataset(read_labelled(inputs[0]), recipe, tmp_path)
    parent = SimpleNamespace(folder=tmp_path, card=lambda: SimpleNamespace(data={}))
    split = make_splits(dataset, recipe)[0]

    write_seen_keys(tmp_path, dataset.summary.keys[[*split.validation[:3], split.test[0]]])
    kept = without_seen(split, dataset, recipe, parent)
    assert (list(kept.validation), list(kept.test)) == (list(split.validation[3:]), list(split.test[1:]))

    write_seen_keys(tmp_path, dataset.summary.keys)
    with pytest.raises(InputError, match="already seen"):
        without_seen(split, dataset, recipe, parent)


def test_folds_test_every_tile_once_and_publish_nothing(command, tmp_path):
    done = run(*command, *QUICK, "--folds", 2, "--group-by", r"slide(\d)", "--out", tmp_path / "report")
    assert done.exit_code == 0, done.output
    assert len((tmp_path / "report" / "predictions.csv").read_text().splitlines()) == 1 + 160
    assert json.loads((tmp_path / "report" / "report.json").read_text())
    assert "lab" not in Registry(tmp_path / "registry").names()


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["--name", "../up"], "name"),
        (["--name", "kather-crc"], "bundled"),
        (["--set", "method=magic"], "No method"),
        (["--set", "members.large.backbone=alexnet"], "No backbone"),
    ],
)
def test_wrong_usage_is_refused_before_any_training(command, more, cause):
    done = run(*command, *more)
    assert done.exit_code == 2
    assert cause in done.stderr
    assert "epoch" not in done.stderr


def test_what_the_data_lacks_is_said_before_training_and_ctrl_c_says_how_to_carry_on(command, monkeypatch):
    def interrupted(run):
        raise KeyboardInterrupt

    monkeypatch.setattr("histovote_train.pipeline.find_method", lambda name: interrupted)
    done = run(*command, "--set", "coverage=0.99")
    assert done.exit_code == 130
    for advice in ("--mpp", "--group-by", "--set coverage=0.95", "run the same command"):
        assert advice in done.stderr


def test_two_runs_cant_share_a_name(command, tmp_path):
    with work_folder(Registry(tmp_path / "registry"), "lab"):
        assert "Another run is training lab" in run(*command).stderr


def test_a_failed_run_leaves_no_pixels_behind(command, tmp_path):
    assert run(*command, *QUICK, "--set", "optimizer=sgd", "--set", "rate=1e30").exit_code == 1
    assert not list((tmp_path / "registry").rglob("*.npy"))
