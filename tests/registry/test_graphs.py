"""Nothing in a version may lead outside its folder."""

import onnx
import pytest
from onnx import TensorProto, helper

from histovote.errors import ModelError
from histovote.registry.graphs import external_tensors


def keep_weights_in(graph, location):
    """Move a graph's weights into weights.bin beside it, but have it name `location`."""
    model = onnx.load(graph)
    onnx.save(model, graph, save_as_external_data=True, location="weights.bin")
    for _, tensor in external_tensors(model):
        next(entry for entry in tensor.external_data if entry.key == "location").value = location
    graph.write_bytes(model.SerializeToString())


@pytest.mark.parametrize("location", ["weights.bin", "./weights.bin"])
def test_weights_may_lie_beside_the_graph(empty, draft, location):
    keep_weights_in(draft[0] / "small.onnx", location)
    assert "weights.bin" in empty.publish(*draft).card().files


@pytest.mark.parametrize("location", ["../weights.bin", "{}/weights.bin", "..\\weights.bin", "C:w", "a/../../w", "nul"])
def test_weights_may_not_lie_elsewhere(empty, draft, location):
    keep_weights_in(draft[0] / "small.onnx", location.format(draft[0]))
    with pytest.raises(ModelError, match="not a plain path"):
        empty.publish(*draft)


def outside():
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[1], data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="../weights.bin")
    return tensor


def holder():
    return helper.make_node("Constant", [], ["w"], value=outside())


@pytest.mark.parametrize(
    "fields",
    [
        {"graph": onnx.GraphProto(node=[holder()])},
        {"graph": onnx.GraphProto(sparse_initializer=[onnx.SparseTensorProto(values=outside())])},
        {"graph": onnx.GraphProto(node=[helper.make_node("If", [], [], a=onnx.GraphProto(initializer=[outside()]))])},
        {"functions": [onnx.FunctionProto(node=[holder()])]},
    ],
    ids=["attribute", "sparse", "branch", "function"],
)
def test_tensors_are_found_wherever_they_are(fields):
    with pytest.raises(ModelError, match="not a plain path"):
        list(external_tensors(onnx.ModelProto(**fields)))


@pytest.mark.parametrize("target", ["draft/small.onnx", "."])
def test_a_draft_may_hold_no_link(empty, draft, tmp_path, target):
    (draft[0] / "link").symlink_to(tmp_path / target)
    with pytest.raises(ModelError, match="is a link"):
        empty.publish(*draft)


def test_a_version_with_a_link_does_not_load(registry, tmp_path):
    graph = registry.resolve("toy").folder / "small.onnx"
    graph.symlink_to(graph.rename(tmp_path / "small.onnx"))
    with pytest.raises(ModelError, match="is a link"):
        registry.load("toy")


def test_removing_a_linked_version_spares_what_it_points_to(registry, draft):
    (registry.root / "toy/2").symlink_to(draft[0])
    registry.remove("toy@2")
    assert (draft[0] / "small.onnx").exists()
    assert registry.publish(*draft).number == 3
