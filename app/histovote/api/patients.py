"""What `train`, `evaluate`, `calibrate` and `compare` do when they are given `slides`: they work on slide models."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from histovote.api.arguments import StrPath
from histovote.errors import UsageError
from histovote.model.slide_model import SlideModel
from histovote.names import DEFAULT_ENCODER, DeviceChoice
from histovote.progress import Progress
from histovote.registry import Registry
from histovote.slide_models import workflow
from histovote.slide_models.cases import Case, Cases, target_of
from histovote.slide_models.report import SlideEvaluation
from histovote.slide_models.sources import Reader
from histovote.training.workflow import TrainRequest

if TYPE_CHECKING:
    from distributed.deploy.cluster import Cluster


@dataclass(frozen=True)
class LabelledSlides:
    """A call's arguments for reading a table and its slides."""

    table: Any
    slides: StrPath | Iterable[StrPath] | None
    target: str | None
    survival: str | Sequence[str] | None
    columns: Mapping[str, str] | None
    mpp: float | None
    scheduler: "str | Cluster | None"
    device: DeviceChoice
    registry: Registry
    for_tiles: Mapping[str, object]
    """The call's other options, which must not be set."""

    def train(self, request: TrainRequest, names: Sequence[str]) -> SlideEvaluation:
        store = self.registry.encoders
        reader = Reader([store.get(name) for name in dict.fromkeys(names or [DEFAULT_ENCODER])], None, self.device)
        source = self._source(target_of(self.target, self.survival))
        with Progress() as progress:
            cases = self._read(source, reader, progress)
            assert source.kind
            if names:
                source.kind = source.kind.joined(reader.kind.model_copy(update={"tile_um": None}), "The encoder")
            # A model takes slides too if its features are known to be those of encoders that are here.
            known = {each.digest: each for each in map(store.get, store.names())} if source.kind.tile_um else {}
            digests = (source.kind.digest or "").split("+")
            encoders = [known[digest] for digest in digests] if known.keys() >= set(digests) else []
            if not encoders:
                source.say("The features' encoder or scale is not known here, so the model takes only feature files.")
            return workflow.train(cases, source, encoders, request, progress)

    def evaluate(
        self, model: SlideModel, mapping: Mapping[str, str] | None, part: str | None, out: Path | None, private: bool
    ) -> SlideEvaluation:
        with Progress() as progress:
            cases, source = self._for(model, mapping, part or "test", progress)
            return workflow.evaluate(model, cases, source, out, private, progress)

    def calibrate(
        self, model: SlideModel, mapping: Mapping[str, str] | None, to: TrainRequest, coverage: float | None
    ) -> SlideEvaluation:
        with Progress() as progress:
            return workflow.calibrate(model, *self._for(model, mapping, "", progress), to, coverage, progress)

    def _for(
        self, model: SlideModel, mapping: Mapping[str, str] | None, part: str, progress: Progress
    ) -> tuple[list[Case], Cases]:
        card = model.card
        source = self._source(target_of(self.target, self.survival) if self.target or self.survival else card.target)
        if isinstance(source.target, str) != bool(card.classes):
            raise UsageError("bad_option", f"{model} predicts {', '.join(card.classes) or 'survival'}.")
        source.kind, source.spellings = card.features, {name: name for name in card.classes} | dict(mapping or {})
        return self._read(source, Reader.of(model.folder, card, self.device), progress, part), source

    def _source(self, target: str | tuple[str, str]) -> Cases:
        if self.slides is None:
            raise UsageError("no_slides", "A slide model needs slides.", "slides", "Give their folder with {}.")
        if option := next((name for name, value in self.for_tiles.items() if value), None):
            raise UsageError("bad_option", "That option is for tiles, and not for slides.", option, "Leave out {}.")
        return Cases(self.slides, target, self.columns, self.mpp, self.scheduler)

    def _read(self, source: Cases, reader: Reader, progress: Progress, part: str = "") -> list[Case]:
        return source.read(self.table, reader, self.registry.root / ".features", progress, part)
