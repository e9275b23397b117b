"""A loaded version. Its methods give the pipeline each step: prepare an image, score its tiles, build its answer."""

import html
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, Self

from numpy.typing import NDArray

from histovote.arrays import Pixels
from histovote.errors import ModelError, UsageError
from histovote.imaging.decode import Source, read_image
from histovote.imaging.resample import check_mpp, given_mpp
from histovote.imaging.windows import Windows, cut_windows
from histovote.model.answers import ResultBuilder, with_failures
from histovote.model.card import CARD_FILE, Card, card_bytes, digest_of, parse_card, stored_card
from histovote.model.explain import Evidence, build_evidence, check_choice, check_size
from histovote.model.fusion import check_rule
from histovote.model.image_stats import ImageStats, image_stats
from histovote.model.integrity import check_files, self_test
from histovote.model.members import COLOURS_KEY, Encoded, Heads, Members, class_maps_of
from histovote.model.results import Identity, Result, Results
from histovote.model.scores import ClassMaps, Scorer, Scores
from histovote.model.verdicts import Judgement, SlideJudgement, judge, judge_slide
from histovote.names import Device, DeviceChoice, FusionRule
from histovote.runtime.cpu import Outputs
from histovote.runtime.engine import on_device
from histovote.runtime.streams import stream_images
from histovote.runtime.work import BatchSizer, Stage

_STATS_KEYS = {field.name: f"image.{field.name}" for field in fields(ImageStats)}
_LOADING = threading.Lock()


class Model:
    """An ensemble, ready to classify. Any thread may call it."""

    def __init__(self, folder: Path, card: Card, device: DeviceChoice = "auto", digest: str | None = None) -> None:
        """A draft in training, whose files are not checked. `open` is for published versions, which have a digest."""
        self.folder = folder.absolute()
        self.card = card
        self.digest = digest or digest_of(card_bytes(card))
        self.identity = Identity(name=card.name, version=card.version, digest=self.digest)
        self._hashes, self._choice = card.files if digest else None, device
        self._engine: Members | None = None
        self._device: Device | None = None
        self._closed = False
        self._sizers: dict[str, BatchSizer] = {}
        if digest:
            check_files(folder, card, card.trust.files if card.trust else [])
        self._scorer = Scorer(folder, card)
        if not digest:
            self._load()

    @classmethod
    def open(cls, folder: Path, device: DeviceChoice = "auto", *, lazy: bool = False) -> Self:
        """Load the version in `folder`, if its files match their hashes and its members pass the self-test.

        With `lazy`, the networks are checked and loaded when they are first needed, which `score_encoded` never does.
        """
        if not isinstance(card := parse_card(data := stored_card(folder), str(folder / CARD_FILE)), Card):
            raise UsageError("slide_model", f"{folder} holds a slide model, which does not answer for tiles.")
        model = cls(folder, card, device, digest_of(data))
        if not lazy:
            model._load()
        return model

    def _load(self) -> Members:
        if self._closed:
            raise ModelError("model_closed", "This model has been closed. Load it again.")
        if self._hashes is not None:
            check_files(self.folder, self.card)
        members = on_device(partial(Members, self.folder, self.card, hashes=self._hashes), self._choice)
        if self._hashes is not None:
            self_test(members, self.card)
            self._scorer.check_probes(members)
        self._engine, self._device = members, members.device
        return members

    @property
    def engine(self) -> Members:
        if engine := self._engine:
            return engine
        with _LOADING:
            return self._engine or self._load()

    @property
    def device(self) -> Device:
        return self._device or self.engine.device

    @property
    def classes(self) -> list[str]:
        return self.card.classes

    def close(self) -> None:
        """Free the members' memory."""
        self._closed, self._engine = True, None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        where = f" on {self._device}" if self._device else ""
        return f"<Model {self.card.name}@{self.card.version}{where}: {', '.join(self.classes)}>"

    def _repr_html_(self) -> str:
        card, accuracy = self.card, self.card.metrics.get("accuracy")
        facts = {
            "For": card.organ,
            "Classes": ", ".join(card.classes),
            "Tiles": f"{card.tile_size} px" + (f" at {card.mpp:.3g} mpp" if card.mpp else ", with no scale"),
            "Members": f"{', '.join(member.name for member in card.members)}, by the {card.fusion} rule",
            "Device": self._device,
            "Accuracy": f"{accuracy:.1%} in its own test" if isinstance(accuracy, float) else None,
            "Warnings": "\n".join(card.warnings),
        }
        row = '<tr><th>{}</th><td style="text-align: left; white-space: pre-line">{}</td></tr>'
        rows = "".join(row.format(name, html.escape(text)) for name, text in facts.items() if text)
        return f"<b>{html.escape(card.name)}@{card.version}</b><table>{rows}</table>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle names the version's folder, which the process that loads it must see too."""
        if self._hashes is None:
            return Model, (self.folder, self.card, self._choice)
        return _unpickled, (self.folder, self.digest, self._choice)

    def predict(
        self,
        sources: Source | Iterable[Source],
        *,
        fusion: FusionRule | None = None,
        mpp: float | None = None,
        cascade: bool = False,
        grid: bool = False,
    ) -> Results:
        """A result for each image, in order: always a list, for one image too.

        An image is a path, encoded bytes, a Pillow image or an RGB array. Many are any iterable of those, a folder, an
        `[N,H,W,3]` array, or a data frame with the column `path`. One that can't be used gets a result with an
        `error`. `mpp` overrides the files' own scale, `cascade` lets the cheapest member answer alone when it is sure,
        and `grid` adds each window's answer.
        """
        found = list(self.stream(sources, fusion=fusion, mpp=mpp, cascade=cascade, grid=grid))
        index: Any = getattr(sources, "index", None) if hasattr(sources, "iloc") else None
        return Results(found, self.classes, index if index is not None and len(index) == len(found) else None)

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
        finish, mpp = self.result_builder(fusion, grid), given_mpp(sources, mpp)

        outcomes = stream_images(
            self.stage(cascade), sources, lambda _, image: self.prepare(image, mpp), finish, folders=True
        )
        return (Result.model_validate(each) for outcome in outcomes for each in with_failures(outcome))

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
        return cut_windows(read_image(source, mpp=mpp), self.card.tile_size, self.card.mpp, mpp, self.card.image_mpp)

    def score(self, tiles: Pixels, cascade: bool = False) -> Scores:
        """Run the members on tiles of the model's size. A tile's scores don't depend on the others."""
        return self._scorer.score(self.engine, tiles, cascade)

    def encode(self, tiles: Pixels, maps: bool = False) -> dict[str, NDArray[Any]]:
        """All that needs these tiles' pixels, a row a tile: the arrays of `needs`, and with `maps` of `map_needs`.

        A key names a network by its content. So a corrected model, or another head on the same encoders, has the same.
        """
        networks, stats = self.engine.encode(self._scorer.normalised(tiles), maps), image_stats(tiles)
        return {key: getattr(stats, name) for name, key in _STATS_KEYS.items()} | networks

    @property
    def needs(self) -> list[str]:
        """The keys that `score_encoded` reads."""
        of_networks = dict.fromkeys(key for keys in self._heads.keys for key in keys.values())
        return [*_STATS_KEYS.values(), COLOURS_KEY, *of_networks]

    @property
    def map_needs(self) -> list[str]:
        """The key of each member's class maps. Those of a head on an encoder name the head too."""
        return self._heads.map_keys

    @property
    def feature_keys(self) -> list[str]:
        """Those of `needs` that hold `[N,D]` features: one for each network."""
        found = (key for keys in self._heads.keys for name, key in keys.items() if name != "probabilities")
        return list(dict.fromkeys(found))

    def score_encoded(self, encoded: Encoded) -> Scores:
        """What `score` gives for the tiles that were encoded, by this model or one with the same `needs`."""
        return self._scorer.from_outputs(*self.outputs_of(encoded))

    def outputs_of(self, encoded: Encoded) -> tuple[list[Outputs], ImageStats]:
        """Each member's probabilities and features, and the tiles' image statistics."""
        stats = ImageStats(**{name: encoded[key] for name, key in _STATS_KEYS.items()})
        return self._heads.from_encoded({key: encoded[key] for key in self.needs}), stats

    def class_maps(self, encoded: Encoded) -> ClassMaps:
        """Every member's `[N,h,w,C]` maps. One that has none, or whose own were not encoded, gets one cell a tile."""
        return dict(enumerate(map(class_maps_of, self._heads.from_encoded(encoded))))

    @cached_property
    def _heads(self) -> Heads:
        return Heads(self.folder, self.card, self._hashes)

    def judge(self, scores: Scores, fusion: FusionRule | None = None) -> Judgement:
        """Each tile's calibrated probabilities, conformal set and verdict."""
        return judge(scores, self.rule(fusion), self.card.trust)

    def judge_slide(self, scores: Scores, fusion: FusionRule | None = None) -> SlideJudgement:
        """The same for all of a slide's tiles, with the reason if it is unlike the model's tissue as a whole."""
        return judge_slide(scores, self.rule(fusion), self.card.trust)

    def stage(self, cascade: bool = False) -> Stage:
        """`score`, for the pipeline."""
        return Stage(partial(self.score, cascade=cascade), self._sizer("cascade" if cascade else "all"))

    def maps_stage(self) -> Stage:
        """The same, with the members' class maps."""
        return Stage(partial(self._scorer.score_with_maps, self.engine), self._sizer("maps"))

    def _sizer(self, kind: str) -> BatchSizer:
        return self._sizers.setdefault(kind, BatchSizer(self.device))

    def result_builder(self, fusion: FusionRule | None = None, grid: bool = False) -> ResultBuilder:
        return ResultBuilder(self.digest, self.rule(fusion), grid, self.card)

    def evidence_builder(self, label: str | None, fusion: FusionRule | None) -> Callable[..., list[Evidence]]:
        check_choice(self.card, label)
        return partial(build_evidence, self.card, self.identity, self.rule(fusion), label)


def _unpickled(folder: Path, digest: str, device: DeviceChoice) -> Model:
    """A model of its own, which can be closed, on networks that a worker loads once for all its tasks."""
    model = object.__new__(Model)
    vars(model).update(vars(_loaded(folder, digest, device)))
    return model


@lru_cache(maxsize=2)
def _loaded(folder: Path, digest: str, device: DeviceChoice) -> Model:
    model = Model.open(folder, device)
    if model.digest != digest:
        raise ModelError("model_changed", f"The version in {folder} is not the one that was pickled.")
    return model
