"""The `default` recipe, as users run it."""

import csv
import shutil
import subprocess
import sys

import numpy as np
import pytest

from histovote.heads.cached_embedder import CachedEmbedder
from histovote.heads.head import fit_head
from tests.synthetic import CLASSES, make_mosaic, make_tiles, write_dataset

TINY = ["--encoder", "tiny"]
BY_SLIDE = ["--group-by", r"slide(\d)"]


@pytest.fixture(autouse=True)
def _tiny(add_encoder, monkeypatch):
    add_encoder("tiny", float32=0)
    monkeypatch.setattr("histovote.heads.train._PASSES", 220)


def test_a_small_set_gives_a_whole_model(train, tiles, registry, add_encoder):
    add_encoder("other", float32=1)
    described = ["--set", "organ=colon", "--set", "class_descriptions.tumor=Carcinoma"]
    done = train(tiles, *TINY, "--encoder", "other", *BY_SLIDE, "--mpp", 0.5, *described)
    assert "Published lab@1" in done.stdout

    new, labels = make_tiles(5, size=32, seed=7)
    with registry.load("lab", "cpu") as model:
        results, card = model.predict(new), model.card
        maps = model.engine.run(make_mosaic([["lympho", "empty"]] * 2, 16)[None], [0], ["class_maps"])
    assert [result.label for result in results] == [CLASSES[label] for label in labels]
    assert sum(result.verdict == "confident" for result in results) >= 15
    assert list(results[0].members) == ["tiny", "other"]
    assert (card.trust.tiles, card.trust.coverage, card.metrics["tiles"]) == (120, 0.99, 120)
    assert card.trust.rejection.probes and card.metrics["split"] == "by group"
    assert (card.organ, card.class_descriptions) == ("colon", {"tumor": "Carcinoma"})
    assert card.members[0].encoder.licence == "CC0"
    lympho = maps[0]["class_maps"][0, :, :, CLASSES.index("lympho")]
    assert lympho[:, :4].mean() > lympho[:, 4:].mean()
    assert not list((registry.root / ".runs").rglob("*.npy"))


def test_a_second_run_embeds_nothing_and_gives_the_same_model(train, tiles, registry, monkeypatch):
    train(tiles, *TINY)
    monkeypatch.setattr(CachedEmbedder, "compute", lambda *_: pytest.fail("An embedding was not cached."))
    train(tiles, *TINY)
    first, second = (version.card() for version in registry.versions("lab"))
    assert first.files["tiny.head.onnx"] == second.files["tiny.head.onnx"]


def test_random_labels_are_reported_at_chance(train, tiles, registry, tmp_path):
    paths = sorted(tiles.rglob("*.png"))
    labels = np.random.default_rng(0).permutation(len(paths)) % 2
    lines = [f"{path},{'ab'[label]}" for path, label in zip(paths, labels, strict=True)]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label", *lines]))
    train(tmp_path / "labels.csv", *TINY, "--set", "views=4", "--set", "penalty=1e-5")
    metrics = registry.resolve("lab").card().metrics
    assert metrics["accuracy"] < 0.65
    assert metrics["confident"] < 0.15


def test_folds_test_every_tile_once_with_heads_that_never_saw_it(train, tiles, registry, tmp_path, monkeypatch):
    sizes = []
    monkeypatch.setattr(
        "histovote.heads.train.fit_head", lambda rows, *more: sizes.append(len(rows)) or fit_head(rows, *more)
    )
    train(tiles, *TINY, *BY_SLIDE, "--folds", 3, "--out", tmp_path / "report")
    with (tmp_path / "report" / "predictions.csv").open(encoding="utf-8-sig") as file:
        paths = [row["path"] for row in csv.DictReader(file)]
    assert len(paths) == len(set(paths)) == 120
    assert sizes == [80] * 3
    assert "lab" not in registry.names()


def test_a_ready_made_test_part_is_only_tested(train, registry, tmp_path):
    write_dataset(tmp_path / "set" / "train", per_class=6, size=32)
    write_dataset(tmp_path / "set" / "test", per_class=3, size=32, seed=1)
    train(tmp_path / "set", *TINY, "--grades", "empty,stroma,lympho,tumor")
    card = registry.resolve("lab").card()
    assert (card.trust.tiles, card.trust.coverage, card.metrics["tiles"]) == (24, 0.95, 12)
    assert card.ordinal and card.classes == ["empty", "stroma", "lympho", "tumor"]


def test_classes_from_one_slide_are_split_by_tile_and_it_says_so(train, tmp_path):
    done = train(write_dataset(tmp_path / "set", per_class=6, size=32, groups=1), *TINY, *BY_SLIDE)
    assert "so they were split by tile" in done.stdout and "Published" in done.stdout


def test_a_class_needs_two_different_tiles(train, tmp_path):
    folder = write_dataset(tmp_path / "set", per_class=1, size=32)
    for path in list(folder.rglob("*.png")):
        shutil.copy(path, path.with_name("copy.png"))
    assert "only copies of one" in train(folder, *TINY).stderr


def test_int8_is_served_only_where_the_labels_stay(train, tiles, registry, add_encoder):
    add_encoder("close", float32=0, int8=0, float16=0)
    add_encoder("far", float32=0, int8=1)
    train(tiles, "--encoder", "close", "--encoder", "far")
    close, far = registry.resolve("lab").card().members
    assert set(close.graphs) == {"float32", "int8", "float16"} and close.graphs["int8"].gate.agreement == 1
    assert set(far.graphs) == {"float32"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--epochs", 3], "--epochs is a fine-tuning setting"),
        (["--set", "augment.jpeg=0"], "--recipe deep"),
        (["--set", "only=resnet18"], "--recipe deep"),
        (["--set", "split.validation=0.25"], "--recipe deep"),
        (["--set", "method=hve"], "--recipe deep"),
        (["--set", "view=2"], "Did you mean views"),
        (["--set", "class_descriptions.tumour=x"], "describes 'tumour'"),
        (["--recipe", "deep", *TINY], "--encoder is for heads"),
        (["--encoder", "uni"], "histovote encoders add"),
        (["--map", "a=b"], "only to those of a model that is adapted"),
        (["--from", "toy", "--folds", 3], "Leave out --folds"),
        (["--from", "toy", "--set", "penalty=1"], "These can: coverage"),
    ],
)
def test_a_setting_that_does_not_apply_says_so(train, tiles, arguments, cause):
    done = train(tiles, *arguments)
    assert done.exit_code and cause in done.stderr


def test_it_imports_no_training_framework():
    imports = "import histovote.heads.train, histovote.heads.adaptation.adapt, histovote_train.config"
    program = f"import sys; {imports}; assert not {{'keras', 'tensorflow', 'torch'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
