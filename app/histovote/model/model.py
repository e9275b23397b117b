"""A loaded version. Its methods give the pipeline each step: prepare an image, score its tiles, build its answer."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, Self

from histovote.arrays import Pixels
from histovote.errors import ModelError
from histovote.imaging.decode import Source, read_image
from histovote.imaging.resample import check_mpp
from histovote.imaging.windows import Windows, cut_windows
from histovote.model.card import Card, card_bytes, digest_of, read_card_and_digest
from histovote.model.explain.maps import Evidence, EvidenceBuilder, check_choice, check_size
from histovote.model.fusion import check_rule
from histovote.model.integrity import check_files, self_test
from histovote.model.members import Members
from histovote.model.result_dicts import ResultBuilder, ResultDict, with_failures
from histovote.model.results import Identity, Result
from histovote.model.scores import Scores
from histovote.model.scoring import Scorer
from histovote.model.verdicts import Judgement, judge
from histovote.names import Device, DeviceChoice, FusionRule
from histovote.runtime.engine import Engine, on_device
from histovote.runtime.streams import stream_images
from histovote.runtime.work import BatchSizer, Stage


class Model:
    """An ensemble, ready to classify. Any thread may call it."""

    def __init__(self, folder: Path, card: Card, device: DeviceChoice = "auto", digest: str | None = None) -> None:
        """Load a draft in training, whose files are not checked. `open` is for published versions."""
        self.folder = folder
        self.card = card
        self.digest = digest or digest_of(card_bytes(card))
        self.identity = Identity(name=card.name, version=card.version, digest=self.digest)
        hashes = card.files if digest else None
        self.engine: Engine = on_device(partial(Members, folder, card, hashes=hashes), device)
        self.device: Device = self.engine.device
        self._scorer = Scorer(folder, card)
        self._sizers = {kind: BatchSizer(self.device) for kind in ("all", "cascade", "maps")}

    @classmethod
    def open(cls, folder: Path, device: DeviceChoice = "auto") -> Self:
        """Load the version in `folder`, if its files match their hashes and its members pass the self-test."""
        card, digest = read_card_and_digest(folder)
        check_files(folder, card)
        model = cls(folder, card, device, digest)
        try:
            self_test(model.engine, card)
            model._scorer.check_probes(model.engine)
        except BaseException:
            model.close()
            raise
        return model

    @property
    def classes(self) -> list[str]:
        return self.card.classes

    def close(self) -> None:
        """Free the members' memory."""
        self.engine = _ClosedEngine(self.device)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Model {self.card.name}@{self.card.version} on {self.device}: {', '.join(self.classes)}>"

    def predict(
        self,
        sources: Source | Iterable[Source],
        *,
        fusion: FusionRule | None = None,
        mpp: float | None = None,
        cascade: bool = False,
        grid: bool = False,
    ) -> list[Result]:
        """A result for each image, in order: always a list, for one image too.

        An image is a path, encoded bytes, a Pillow image or an RGB array; an `[N,H,W,3]` array is N images. One that
        can't be used gets a result with an `error`. `mpp` overrides the files' own scale, `cascade` lets the
        cheapest member answer alone when it is sure, and `grid` adds each window's answer.
        """
        return list(self.stream(sources, fusion=fusion, mpp=mpp, cascade=cascade, grid=grid))

    def stream(
        self,
        sources: Source | Iterable[Source],
        *,
        fusion: FusionRule | None = None,
        mpp: float | None = None,
        cascade: bool = False,
        grid: bool = False,
    ) -> Iterator[Result]:
        """As `predict`, but results come as they are ready, and memory does not grow with the number of images."""
        finish, mpp = self.result_builder(fusion, grid), None if mpp is None else check_mpp(mpp)

        def results() -> Iterator[ResultDict]:
            outcomes = stream_images(self.stage(cascade), sources, lambda _, image: self.prepare(image, mpp), finish)
            with closing(outcomes):
                for outcome in outcomes:
                    yield from with_failures(outcome)

        return (Result.model_validate(fields) for fields in results())

    def explain(
        self, source: Source, *, label: str | None = None, fusion: FusionRule | None = None, mpp: float | None = None
    ) -> Evidence:
        """One image's evidence maps for `label`, by default its likeliest class. Raises InputError."""
        finish, mpp = self.evidence_builder(label, fusion), None if mpp is None else check_mpp(mpp)
        (outcome,) = stream_images(
            self.maps_stage(), [source], lambda _, one: check_size(self.prepare(one, mpp)), finish
        )
        return outcome.only()

    def rule(self, fusion: str | None) -> FusionRule:
        """The fusion rule that was asked for, or else the card's."""
        return self.card.fusion if fusion is None else check_rule(fusion)

    def prepare(self, source: Source, mpp: float | None = None) -> Windows:
        """Decode an image and lay the model's windows over it. Raises InputError."""
        card, picture = self.card, read_image(source, mpp=mpp)
        is_tile = picture.pixels.shape[:2] == (card.tile_size, card.tile_size)
        return cut_windows(picture, card.tile_size, card.mpp, mpp, None if is_tile else card.image_mpp)

    def score(self, tiles: Pixels, cascade: bool = False) -> Scores:
        """Run the members on tiles of the model's size. A tile's scores don't depend on the others."""
        return self._scorer.score(self.engine, tiles, cascade)

    def judge(self, scores: Scores, fusion: FusionRule | None = None) -> Judgement:
        """Each tile's calibrated probabilities, conformal set and verdict."""
        return judge(scores, self.rule(fusion), self.card.trust)

    def stage(self, cascade: bool = False) -> Stage:
        """`score`, for the pipeline."""
        return Stage(partial(self.score, cascade=cascade), self._sizers["cascade" if cascade else "all"])

    def maps_stage(self) -> Stage:
        """The same, with the members' class maps."""
        return Stage(partial(self._scorer.score_with_maps, self.engine), self._sizers["maps"])

    def result_builder(self, fusion: FusionRule | None = None, grid: bool = False) -> ResultBuilder:
        return ResultBuilder(self.digest, self.rule(fusion), grid, self.card)

    def evidence_builder(self, label: str | None, fusion: FusionRule | None) -> EvidenceBuilder:
        check_choice(self.card, label)
        return EvidenceBuilder(self.card, self.identity, self.rule(fusion), label)


class _ClosedEngine:
    def __init__(self, device: Device) -> None:
        self.device = device

    def run(self, *_: Any, **__: Any) -> NoReturn:
        raise ModelError("model_closed", "This model has been closed. Load it again.")

    warm = run
