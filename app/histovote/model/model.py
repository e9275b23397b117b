"""A loaded version, and the one path from an image to its result: prepare, score, judge, describe."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from histovote.arrays import Floats, Pixels
from histovote.errors import ModelError
from histovote.imaging.decode import Source, read_image
from histovote.imaging.resample import check_mpp
from histovote.imaging.windows import Windows, cut_windows
from histovote.model.card import Card, card_bytes, digest_of, read_card_and_digest
from histovote.model.describe import Prepared, describe
from histovote.model.explain.maps import Evidence, explain
from histovote.model.fusion import check_rule
from histovote.model.integrity import check_files, self_test
from histovote.model.members import Members
from histovote.model.results import Identity, Result
from histovote.model.scores import Scores
from histovote.model.scoring import Scorer
from histovote.model.streaming import answer_ahead, tile_batches
from histovote.model.verdicts import Judgement, judge
from histovote.names import Device, DeviceChoice, FusionRule
from histovote.runtime.engine import Engine, on_device


class Model:
    """An ensemble, ready to classify. Any thread may call it."""

    def __init__(
        self, folder: Path, card: Card, device: DeviceChoice | Engine = "auto", digest: str | None = None
    ) -> None:
        """Load a draft in training, whose files are not checked. `open` is for published versions.

        In place of a device, an Engine that already holds the members may be given.
        """
        self.folder = folder
        self.card = card
        self.digest = digest or digest_of(card_bytes(card))
        self.identity = Identity(name=card.name, version=card.version, digest=self.digest)
        hashes = card.files if digest else None
        engine = on_device(partial(Members, folder, card, hashes=hashes), device) if isinstance(device, str) else device
        self.device: Device = engine.device
        self._loaded: Scorer | None = Scorer(engine, folder, card)

    @classmethod
    def open(cls, folder: Path, device: DeviceChoice | Engine = "auto") -> Self:
        """Load the version in `folder`, if its files match their hashes and its members pass the self-test."""
        card, digest = read_card_and_digest(folder)
        check_files(folder, card)
        model = cls(folder, card, device, digest)
        try:
            self_test(model.engine, card)
            model._scorer.check_probes(np.zeros((1, card.tile_size, card.tile_size, 3), np.uint8))
        except BaseException:
            model.close()
            raise
        return model

    @property
    def engine(self) -> Engine:
        return self._scorer.engine

    @property
    def _scorer(self) -> Scorer:
        if (scorer := self._loaded) is None:
            raise ModelError("model_closed", "This model has been closed. Load it again.")
        return scorer

    @property
    def classes(self) -> list[str]:
        return self.card.classes

    def close(self) -> None:
        """Free the members' memory."""
        self._loaded = None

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
        rule = self.rule(fusion)
        if mpp is not None:
            check_mpp(mpp)
        answer = partial(self._answer, rule=rule, cascade=cascade, grid=grid)
        return (result for batch in answer_ahead(sources, partial(self.prepare, mpp=mpp), answer) for result in batch)

    def _answer(self, batch: Sequence[Prepared | Result], rule: FusionRule, cascade: bool, grid: bool) -> list[Result]:
        results = [item for item in batch if isinstance(item, Result)]
        if images := [item for item in batch if isinstance(item, Prepared)]:
            batches = tile_batches([image.windows for image in images])
            scores = Scores.join([self.score(tiles, cascade) for tiles in batches])
            results += self.describe(images, scores, fusion=rule, grid=grid)
        return sorted(results, key=lambda result: result.index)

    def explain(
        self, source: Source, *, label: str | None = None, fusion: FusionRule | None = None, mpp: float | None = None
    ) -> Evidence:
        """One image's evidence maps for `label`, by default its likeliest class. Raises InputError."""
        return explain(self, source, label, fusion, mpp)

    def rule(self, fusion: str | None) -> FusionRule:
        """The fusion rule that was asked for, or else the card's."""
        return self.card.fusion if fusion is None else check_rule(fusion)

    def prepare(self, source: Source, mpp: float | None = None) -> Windows:
        """Decode an image and lay the model's windows over it. Raises InputError."""
        card, picture = self.card, read_image(source)
        is_tile = picture.pixels.shape[:2] == (card.tile_size, card.tile_size)
        return cut_windows(picture, card.tile_size, card.mpp, mpp, None if is_tile else card.image_mpp)

    def score(self, tiles: Pixels, cascade: bool = False) -> Scores:
        """Run the members on tiles of the model's size. A tile's scores don't depend on the others."""
        return self._scorer.score(tiles, cascade)

    def score_with_maps(self, tiles: Pixels) -> tuple[Scores, dict[int, Floats]]:
        """As `score`, with the `[N,h,w,C]` class maps of the members that have them, by their place in the card."""
        return self._scorer.score_with_maps(tiles)

    def judge(self, scores: Scores, fusion: FusionRule | None = None) -> Judgement:
        """Each tile's calibrated probabilities, conformal set and verdict."""
        return judge(scores, self.rule(fusion), self.card.trust)

    def describe(
        self, images: Sequence[Prepared], scores: Scores, *, fusion: FusionRule | None = None, grid: bool = False
    ) -> list[Result]:
        """A result for each image. `scores` holds their windows, image after image."""
        return describe(self.card, images, scores, self.rule(fusion), grid)
