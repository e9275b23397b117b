"""A fitted head as a member of the card, at each precision that may be served."""

from pathlib import Path

from histovote.arrays import Floats, Indices
from histovote.heads.cached_embedder import CachedEmbedder
from histovote.heads.linear import LinearHead
from histovote.model.card import Gate, Graph, Member
from histovote.training.precision_gate import compare_labels, passes


def write_member(folder: Path, embedder: CachedEmbedder, head: LinearHead, int8: Gate | None) -> Member:
    """`int8` is that graph's gate, unless the head was fitted on it or it has none."""
    encoder, file = embedder.encoder, f"{embedder.encoder.name}.head.onnx"
    (folder / file).write_bytes(head.graph(embedder.output, embedder.has_map).SerializeToString())
    graphs = {
        precision: Graph(file=file, encoder_file=encoder_file, gate=int8 if precision == "int8" else None)
        for precision, encoder_file in embedder.files.items()
    }
    return Member(
        name=encoder.name,
        graphs={precision: graph for precision, graph in graphs.items() if not graph.gate or passes(graph.gate)},
        description=f"A linear head on {len(head.weights):,} features",
        encoder=encoder.for_card().model_copy(update={"input_size": embedder.input_size}),
    )


def measure_gate(head: LinearHead, exact: Floats, cheap: Floats, fits: Indices, labels: Indices) -> Gate:
    """How the head's out-of-fold labels change with embeddings of a lower precision."""
    expected, found = (head.probabilities(embeddings, fits).argmax(1) for embeddings in (exact, cheap))
    return compare_labels(found, expected, labels)
