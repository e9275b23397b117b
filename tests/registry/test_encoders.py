"""The store of encoders, and the sharing of their files between versions."""

import errno
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from histovote.errors import ModelError, NotFoundError, UsageError
from histovote.model.card import Card, Graph, Member
from histovote.registry import Registry
from histovote.registry.listing import describe_version
from histovote.registry.pack import import_pack, write_pack
from tests.registry.networks import SIZE, add_transformer
from tests.synthetic import make_tile


def publish_head(registry, encoder, draft, name="lab"):
    draft.mkdir()
    files = encoder.put_into(draft)
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["embedding", "w"], ["z"]), helper.make_node("Softmax", ["z"], ["probabilities"])],
        "head",
        [helper.make_tensor_value_info("embedding", TensorProto.FLOAT, ["N", 32])],
        [helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["N", 2])],
        [numpy_helper.from_array(np.eye(32, 2, dtype=np.float32), "w")],
    )
    onnx.save(helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)]), draft / "head.onnx")
    graphs = {"float32": Graph(file="head.onnx", encoder_file=files["float32"])}
    member = Member(name="head", encoder=encoder.for_card(), graphs=graphs)
    return registry.publish(draft, Card(name=name, classes=["a", draft.name], tile_size=SIZE, members=[member]))


def copies(registry, name="float32.weights"):
    return len({path.stat().st_ino for path in registry.root.rglob(name)})


@pytest.fixture
def encoder(empty, tmp_path):
    return add_transformer(empty, tmp_path, licence="CC-BY-NC-ND-4.0")


def test_versions_share_their_encoder_and_outlive_it(empty, encoder, tmp_path):
    versions = [publish_head(empty, encoder, tmp_path / f"draft{n}", f"lab{n % 2}") for n in range(3)]
    assert copies(empty) == 1
    assert copies(empty, "head.onnx") == 3
    assert ("encoder", "tiny, licence: CC-BY-NC-ND-4.0") in describe_version(empty, versions[0])
    empty.encoders.remove("tiny")
    assert empty.encoders.names() == []
    assert empty.load("lab0@2").predict(make_tile(size=SIZE))[0].status == "ok"


def test_packs_are_whole_and_share_again_when_imported(empty, encoder, tmp_path):
    other = Registry(tmp_path / "other")
    for number in range(3):
        write_pack(publish_head(empty, encoder, tmp_path / f"draft{number}"), tmp_path / f"{number}.zip")
        import_pack(other, tmp_path / f"{number}.zip").verify()
    assert len(other.versions("lab")) == 3
    assert copies(other) == 1


def test_a_damaged_copy_is_not_shared_with_a_new_version(empty, encoder, tmp_path):
    write_pack(publish_head(empty, encoder, tmp_path / "draft"), tmp_path / "lab.zip")
    (encoder.folder / "float32.weights").write_bytes(b"damaged")
    with pytest.raises(ModelError):
        empty.resolve("lab@1").verify()
    import_pack(empty, tmp_path / "lab.zip").verify()
    assert copies(empty) == 2


def test_a_disk_without_hard_links_gets_copies(empty, encoder, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "hardlink_to", refuse)
    publish_head(empty, encoder, tmp_path / "draft").verify()
    assert copies(empty) == 2


def test_a_bundled_encoder_is_copied_once_and_never_linked(empty, encoder, bundled, tmp_path):
    shutil.move(encoder.folder, bundled / "encoders" / "tiny")
    encoder = empty.encoders.get("tiny")
    for number in range(2):
        publish_head(empty, encoder, tmp_path / f"draft{number}")
    assert encoder.bundled and copies(empty) == 1
    assert (encoder.folder / "float32.weights").stat().st_nlink == 1
    assert empty.names() == ["lab"]
    with pytest.raises(UsageError, match="bundled"):
        empty.encoders.remove("tiny")


def test_a_model_may_be_called_encoders(empty, encoder, tmp_path):
    publish_head(empty, encoder, tmp_path / "draft", "encoders")
    assert (empty.names(), empty.encoders.names()) == (["encoders"], ["tiny"])
    empty.resolve("encoders").verify()


@pytest.mark.parametrize("name", ["tiny", "TINY", "../lab", "", "nul"])
def test_a_name_that_is_taken_or_unsafe_is_refused(empty, encoder, tmp_path, name):
    with pytest.raises(UsageError):
        add_transformer(empty, tmp_path, name, pooling="mean")
    assert empty.encoders.get("tiny") == encoder


@pytest.mark.parametrize("name", ["other", "../_encoders/tiny", ".", ""])
def test_an_unknown_name_lists_the_known_ones(empty, encoder, name):
    for action in (empty.encoders.get, empty.encoders.remove):
        with pytest.raises(NotFoundError, match="Encoders: tiny"):
            action(name)


def test_a_failed_addition_leaves_nothing(empty):
    def fill(folder):
        (folder / "float32.onnx").write_bytes(b"half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        empty.encoders.add("tiny", fill)
    assert not list(empty.root.rglob("*.onnx"))
    assert empty.encoders.names() == []
