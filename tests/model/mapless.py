import onnx

from histovote.model.integrity import seal
from tests.synthetic import write_version


def write_version_without_a_map(folder, name="toy"):
    """The synthetic version, but its member `medium` has no class maps."""
    card = write_version(folder, name)
    graph = onnx.load(folder / "medium.onnx")
    graph.graph.output.remove(next(output for output in graph.graph.output if output.name == "class_maps"))
    onnx.save(graph, folder / "medium.onnx")
    return seal(folder, card)
