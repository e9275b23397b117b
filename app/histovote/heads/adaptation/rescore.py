"""An adapted model's scores from what an earlier model made of the same tiles, with no pixels and no networks."""

from collections.abc import Sequence

from histovote.errors import UsageError
from histovote.heads.adaptation.kernel_head import kernel_heads_graph
from histovote.model.card import read_card_and_digest
from histovote.model.ood.image_stats import ImageStats
from histovote.model.scores import Scores
from histovote.model.scoring import Scorer
from histovote.registry import Version
from histovote.registry.graphs import read_graph
from histovote.runtime.cpu import CpuGraph, Outputs


class Rescorer:
    """For `version`, if it is the model with the digest `earlier`, or was adapted from that in one or more steps."""

    def __init__(self, version: Version, earlier: str) -> None:
        card, digest = read_card_and_digest(version.folder)
        line = [*(step["digest"] for step in card.data.get("adaptations", [])), digest]
        if earlier not in line:
            raise UsageError("not_adapted", f"{version} was not adapted from the model that these tiles were run on.")
        steps = range(line.index(earlier), len(line) - 1)
        graphs = (read_graph(version.folder / member.graphs["float32"].file) for member in card.members)
        self._heads = [CpuGraph(kernel_heads_graph(graph, steps)) for graph in graphs] if steps else []
        self._scorer = Scorer(version.folder, card)

    def score(self, outputs: Sequence[Outputs], stats: ImageStats) -> Scores:
        """`outputs` are the earlier model's `engine.run(tiles)`, and `stats` the tiles' `image_stats`."""
        adapted = [
            output | {"probabilities": graph.feed(output, ["adapted"])["adapted"]}
            for graph, output in zip(self._heads, outputs, strict=False)
        ]
        return self._scorer.from_outputs(adapted or outputs, stats)
