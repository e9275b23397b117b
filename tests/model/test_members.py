import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import onnx
import onnx.utils
import pytest

from histovote.errors import DeviceError, ModelError, UsageError
from histovote.imaging.resample import resize
from histovote.model.card import Encoder, Graph, Member
from histovote.model.integrity import seal
from histovote.model.members import served_precisions
from histovote.model.model import Model
from histovote.runtime import engine as engines
from histovote.runtime.cpu import CpuGraph
from histovote.runtime.cuda import why_no_gpu
from tests.synthetic import make_tiles, write_version

TILES = make_tiles(14)[0]

without_gpu = pytest.mark.skipif(why_no_gpu() is None, reason="there is a GPU")


@pytest.mark.parametrize("count", [0, 1, 3, 55])
def test_each_member_answers_as_its_graph_does(model, count):
    outputs = model.engine.run(TILES[:count])
    for member, output in zip(model.card.members, outputs, strict=True):
        expected = CpuGraph(model.folder / member.graphs["float32"].file).run(TILES)
        assert list(output) == ["probabilities", "features"]
        for name, values in output.items():
            np.testing.assert_allclose(values, expected[name][:count], rtol=1e-4, atol=1e-7)


def test_members_and_outputs_can_be_chosen(model):
    last, first = model.engine.run(TILES[:2, ::-1], graphs=[2, 0], outputs=["features", "absent"])
    assert (list(last), last["features"].shape, first["features"].shape) == (["features"], (2, 32), (2, 16))
    assert model.engine.run(TILES, graphs=[]) == []
    assert model.engine.run(TILES, outputs=["absent"]) == [{}, {}, {}]


def test_threads_may_share_an_engine(model):
    expected = model.engine.run(TILES)[1]["features"]
    with ThreadPoolExecutor(8) as callers:
        found = list(callers.map(lambda start: model.engine.run(TILES[start:])[1]["features"], range(32)))
    for start, features in enumerate(found):
        np.testing.assert_allclose(features, expected[start:], rtol=1e-4, atol=1e-7)


def test_each_device_takes_its_own_fast_precision(model):
    extras = [["int8", "float16"], ["int8"], ["float16"]]
    members = [
        member.model_copy(update={"graphs": member.graphs | dict.fromkeys(keys, Graph(file="other.onnx"))})
        for member, keys in zip(model.card.members, extras, strict=True)
    ]
    card = model.card.model_copy(update={"members": members})
    assert served_precisions(card, "cpu") == ["int8", "int8", "float32"]
    assert served_precisions(card, "cuda") == ["float16", "float32", "float16"]


def test_a_closed_engine_says_so(model):
    closed = Model(model.folder, model.card, "cpu")
    closed.engine.warm()
    closed.close()
    closed.close()
    with pytest.raises(ModelError, match="has been closed"):
        closed.score(TILES)


def keep_weights_apart(path):
    onnx.save(onnx.load(path), path, save_as_external_data=True, location=f"{path.stem}.weights", size_threshold=64)


@pytest.mark.parametrize("harm", ["zeroed", "truncated", "deleted"])
def test_what_was_verified_is_what_runs(tmp_path, harm):
    card = write_version(tmp_path)
    for member in card.members:
        keep_weights_apart(tmp_path / member.graphs["float32"].file)
    seal(tmp_path, card)
    script = """
import pathlib, sys
from histovote.model.model import Model
from tests.synthetic import make_tiles
folder, harm, tiles = pathlib.Path(sys.argv[1]), sys.argv[2], make_tiles(2)[0]
model = Model.open(folder, "cpu")
before = model.score(tiles).members
for path in folder.iterdir():
    with path.open("r+b") as file:
        {"zeroed": lambda: file.write(bytes(path.stat().st_size)), "truncated": file.truncate}.get(harm, path.unlink)()
assert (model.score(tiles).members == before).all()
"""
    subprocess.run([sys.executable, "-c", script, tmp_path, harm], check=True)


def test_weights_that_change_after_the_check_are_refused(tmp_path, monkeypatch):
    card = write_version(tmp_path)
    keep_weights_apart(tmp_path / "small.onnx")
    seal(tmp_path, card)
    weights = tmp_path / "small.weights"
    changed = weights.read_bytes()[::-1]
    monkeypatch.setattr("histovote.model.model.check_files", lambda *_: weights.write_bytes(changed))
    with pytest.raises(ModelError, match=r"small\.weights does not match its hash"):
        Model.open(tmp_path, "cpu")


def test_weights_that_the_card_does_not_list_are_never_read(tmp_path, monkeypatch):
    card = write_version(tmp_path)
    keep_weights_apart(tmp_path / "small.onnx")
    card = seal(tmp_path, card)
    del card.files["small.weights"]
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Exception, match=r"small\.weights"):
        Model(tmp_path, card, "cpu", "sha256:0").score(TILES)


def write_heads(folder, **fields):
    """The synthetic model's last member, cut into an encoder and two equal heads."""
    card = write_version(folder, trust=False, **fields)
    (folder / "encoder").mkdir()
    onnx.utils.extract_model(folder / "large.onnx", folder / "encoder" / "graph.onnx", ["tiles"], ["features"])
    onnx.utils.extract_model(folder / "large.onnx", folder / "head.onnx", ["features"], ["probabilities"])
    keep_weights_apart(folder / "encoder" / "graph.onnx")
    graphs = {"float32": Graph(file="head.onnx", encoder_file="encoder/graph.onnx")}
    heads = [Member(name=name, graphs=graphs, encoder=Encoder(name="e", digest="d", input_size=64)) for name in "ab"]
    return seal(folder, card.model_copy(update={"members": [heads[0], card.members[2], heads[1]]}))


@pytest.mark.parametrize("count", [0, 1, 9])
def test_a_head_on_an_encoder_answers_as_the_whole_network_does(tmp_path, count):
    write_heads(tmp_path)
    members = Model.open(tmp_path, "cpu").score(TILES[:count]).members
    assert members.shape == (count, 3, 4)
    np.testing.assert_allclose(members, members[:, [1, 1, 1]], atol=1e-6)


@pytest.mark.parametrize("count", [0, 9])
@pytest.mark.parametrize("write", [write_version, write_heads, partial(write_version, outputs=("probabilities",))])
def test_encoded_tiles_give_their_scores_and_maps_with_no_network(tmp_path, monkeypatch, write, count):
    write(tmp_path)
    model = Model.open(tmp_path, "cpu")
    encoded, expected = model.encode(TILES[:count], maps=True), model.score(TILES[:count])
    assert set(encoded) == {*model.needs, *model.map_needs} and set(model.encode(TILES[:1])) == set(model.needs)
    assert {len(values) for values in encoded.values()} == {count}

    monkeypatch.setattr("histovote.model.model.Members", None)
    light = Model.open(tmp_path, lazy=True)
    found = light.score_encoded(encoded)
    np.testing.assert_allclose(found.members, expected.members, atol=1e-6)
    np.testing.assert_array_equal(found.rejections, expected.rejections)
    assert [maps.shape[::3] for maps in light.class_maps(encoded).values()] == [(count, 4)] * 3


def test_keys_follow_the_networks_content(tmp_path):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        write_heads(tmp_path / name, name=name, seed=seed)
    first, same, other = (Model.open(tmp_path / name, lazy=True) for name in "abc")
    assert first.needs == same.needs and len(first.feature_keys) == 2
    assert not set(first.feature_keys) & set(other.needs)


def test_a_lazy_model_is_checked_when_it_first_needs_its_networks(tmp_path):
    write_version(tmp_path)
    (tmp_path / "small.onnx").write_bytes(b"")
    model = Model.open(tmp_path, "cpu", lazy=True)
    with pytest.raises(ModelError, match="does not match its hash"):
        model.score(TILES)


def test_tiles_are_resized_to_the_encoders_input(tmp_path):
    card = write_heads(tmp_path)
    larger = Model(tmp_path, card.model_copy(update={"tile_size": 96, "members": card.members[:1]}), "cpu")
    tiles = make_tiles(1, size=96)[0]
    expected = CpuGraph(tmp_path / "large.onnx").run(np.stack([resize(tile, 64, 64) for tile in tiles]))[
        "probabilities"
    ]
    np.testing.assert_allclose(larger.score(tiles).members[:, 0], expected, atol=1e-6)


def test_versions_share_an_encoder_of_the_same_bytes_until_the_last_is_closed(tmp_path):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        write_heads(tmp_path / name, seed=seed)
    before = len(engines._shared)
    models = [Model.open(tmp_path / name, "cpu") for name in "abc"]
    held = []
    for each in models:
        held.append(len(engines._shared) - before)
        each.close()
    assert [*held, len(engines._shared) - before] == [2, 2, 1, 0]


def test_an_unknown_device_is_refused(model):
    with pytest.raises(UsageError, match="No device is called 'gpu'"):
        Model(model.folder, model.card, "gpu")


@without_gpu
def test_auto_is_silent_without_a_gpu(model):
    script = "import pathlib; from histovote.model.model import Model; print(Model.open(pathlib.Path()).device)"
    done = subprocess.run([sys.executable, "-c", script], cwd=model.folder, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("cpu\n", "")


@without_gpu
def test_cuda_is_refused_without_a_gpu(model):
    with pytest.raises(DeviceError, match=r"Can't use the GPU: .*NVIDIA driver"):
        Model(model.folder, model.card, "cuda")


@without_gpu
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_gpu_that_does_not_work_is_never_taken(model, monkeypatch, caplog):
    monkeypatch.setattr(engines, "why_no_gpu", lambda: None)
    with caplog.at_level(logging.WARNING):
        assert Model(model.folder, model.card, "auto").device == "cpu"
    assert "Running on the CPU, since the GPU can't be used" in caplog.text
    assert "install histovote[cuda]" in caplog.text
    with pytest.raises(DeviceError, match="Can't use the GPU"):
        Model(model.folder, model.card, "cuda")


def test_work_that_is_too_quick_to_divide_gives_the_same_answers(model, monkeypatch):
    answers = []
    for seconds in (0, 1000):
        monkeypatch.setattr("histovote.runtime.cpu.QUICK_SECONDS", seconds)
        answers.append(model.engine.run(TILES))
    for divided, whole in zip(*answers, strict=True):
        for name, values in divided.items():
            np.testing.assert_allclose(whole[name], values, rtol=1e-4, atol=1e-7)
