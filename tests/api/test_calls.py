import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import histovote
from histovote.errors import UsageError
from histovote.registry import Registry
from tests.synthetic import CLASSES, make_tiles, write_dataset

QUICK = {"encoders": "kather-mobilenetv2", "settings": {"views": 1, "split": {"folds": 2}, "organ": 'a "colon"'}}


def named(labels):
    return np.array(CLASSES)[labels]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    tiles, labels = make_tiles(6, CLASSES[:3])
    root = tmp_path_factory.mktemp("unused") / "registry"
    return histovote.train(tiles, labels=named(labels), groups=np.arange(18) % 2, registry=root, **QUICK), root


def test_arrays_train_a_model_that_is_not_published(trained):
    done, root = trained
    tiles, labels = make_tiles(2, CLASSES[:3], seed=5)
    assert [result.label for result in done.model.predict(tiles)] == list(named(labels))
    assert done.model.card.organ == 'a "colon"' and done.metrics["groups"] == 2
    assert not root.exists()


def test_it_can_be_published_later(trained, tmp_path):
    version = trained[0].publish("lab", tmp_path)
    assert str(version) == "lab@1"
    assert histovote.load("lab", tmp_path).classes == trained[0].model.classes


def test_a_result_gives_tables_and_shows_itself(trained):
    done = trained[0]
    frame = done.to_frame()
    assert len(frame) == 18 and (frame.truth == frame.label).mean() == pytest.approx(done.metrics["accuracy"])
    assert done.confusion().loc["tumor"].sum() == 6
    assert "Accuracy" in repr(done) and "<table" in done._repr_html_()


def test_a_folder_and_its_data_frame_are_evaluated_alike(registry, tmp_path, monkeypatch):
    paths = sorted(write_dataset(tmp_path / "tiles", 3).rglob("*.png"))
    frame = pd.DataFrame({"path": paths, "label": [path.parent.name for path in paths]})
    monkeypatch.chdir(tmp_path)
    first, second = (histovote.evaluate(data, "toy", registry=registry.root) for data in ("tiles", frame))
    assert first.metrics["tiles"] == 12 and first.metrics["accuracy"] == second.metrics["accuracy"] > 0.9
    assert [path.name for path in tmp_path.iterdir()] == ["tiles"]
    assert histovote.compare(first, second).to_frame().difference.tolist() == [0]


def test_results_keep_a_data_frames_index(registry, tmp_path):
    paths = sorted(write_dataset(tmp_path / "tiles", 5).rglob("*.png"))
    frame = pd.DataFrame({"path": map(str, paths), "label": [path.parent.name for path in paths]})
    frame = frame.sample(frac=0.9, random_state=0)
    for done in (histovote.evaluate(frame, "toy", registry=registry.root), histovote.train(frame, **QUICK)):
        assert done.to_frame().path.reindex(frame.index).tolist() == frame.path.tolist()
    with pytest.raises(UsageError, match="Did you mean encoders="):
        histovote.train(frame, encoder="kather-resnet18")
    with pytest.raises(histovote.HistovoteError, match="working directory"):
        histovote.train(frame.assign(path=[path.name for path in paths[:18]]))


def test_a_loaded_model_is_calibrated_and_compared_and_stays_open(registry):
    tiles, labels = make_tiles(12, seed=7)
    model = registry.load("toy")
    done = histovote.calibrate(tiles, model, labels=named(labels), registry=registry.root)
    assert str(done.version) == "toy@2" and len(done.to_frame()) == done.metrics["tiles"]
    [found] = histovote.compare(model, done, data=tiles, labels=named(labels))
    assert (found.first, found.second, found.pairs) == ("toy@1", "toy@2", 48)
    assert model.predict(tiles[0])[0].label == "tumor"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "images with labels="),
        ({"labels": ["a", "b"]}, "4 images, 2 labels"),
        ({"labels": list("abab"), "parent": "toy", "folds": 2}, "Leave out"),
    ],
)
def test_a_wrong_call_names_its_cause(tmp_path, options, cause):
    with pytest.raises(UsageError, match=cause):
        histovote.train(make_tiles(1)[0], "lab", registry=tmp_path, **options)
    assert "lab" not in Registry(tmp_path).names()


def test_the_quick_commands_import_no_heavy_library():
    code = (
        "import sys, histovote, histovote.cli.main;"
        "histovote.load().predict(b''); import histovote.service.app;"
        "print(*{'pandas', 'scipy', 'sklearn', 'h5py', 'onnx'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_blas_has_one_thread_while_a_model_trains_and_is_then_given_back(monkeypatch):
    def threads():
        return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}

    monkeypatch.setattr("histovote.api.train.train_heads", lambda *_: threads())
    tiles, labels = make_tiles(2, CLASSES[:2])
    with threadpool_limits(2, "blas"):
        assert histovote.train(tiles, labels=named(labels)) == {1}
        assert 2 in threads()
