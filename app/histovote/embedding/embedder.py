"""A loaded encoder. Its methods give the pipeline each step, as a `Model`'s do."""

import logging
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np

from histovote.arrays import Floats, Pixels
from histovote.errors import InputError, ModelError, UsageError
from histovote.imaging.decode import Source
from histovote.imaging.picture import Header
from histovote.imaging.windows import Windows, cut_windows
from histovote.model.integrity import self_test_tiles
from histovote.model.members import FAST_PRECISION
from histovote.names import Device, DeviceChoice, Precision
from histovote.registry.encoder import StoredEncoder, lowest_cosine
from histovote.registry.version import runtime_errors
from histovote.runtime.engine import Engine, on_device, shared_engine
from histovote.runtime.streams import stream_images
from histovote.runtime.work import BatchSizer, Finished, PreparedImage, Stage

log = logging.getLogger(__name__)

MIN_COSINE = 0.9996
"""What a cheaper precision must have kept on the check tiles to be used unasked. The aim is 0.999 on every tile, and
the worst of hundreds is a little over twice as far off as the worst of those few."""

SELF_TEST_COSINE = 0.999

MAX_TILE_PIXELS = 4096 * 4096


class Embedder:
    """An encoder, ready to embed. Any thread may call it."""

    def __init__(
        self, encoder: StoredEncoder, device: DeviceChoice = "auto", precision: Precision | None = None
    ) -> None:
        """Load an encoder, if its files match their hashes. By default, at the cheapest precision that is close."""
        record = encoder.record
        if precision and precision not in record.graphs:
            raise UsageError("bad_precision", f"{record.name} has no {precision} graph: {', '.join(record.graphs)}.")
        self.name, self.digest = record.name, encoder.digest
        self.input_size, self.embedding_size = record.input_size, record.embedding_size
        with runtime_errors(f"the encoder {record.name}"):
            self.precision, engine = on_device(partial(_load, encoder, precision), device)
        self.engine: Engine | None = engine
        self.device: Device = engine.device
        self._sizer = BatchSizer(self.device)

    def close(self) -> None:
        """Free the encoder's memory, unless a model is using it."""
        self.engine = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Embedder {self.name} on {self.device}, {self.precision}: {self.embedding_size} numbers>"

    def embed(self, sources: Source | Iterable[Source]) -> Floats:
        """`[N,D]`: the embedding of each whole image, resized to the encoder's input.

        Images are given as to `Model.predict`. One that can't be used raises an InputError that names it.
        """
        parts = [np.empty((0, self.embedding_size), np.float32)]
        with closing(self.stream(sources)) as outcomes:
            for outcome in outcomes:
                for number, (name, error) in sorted(outcome.errors.items()):
                    raise InputError(error.code, f"Can't embed {name or f'image {number}'}. {error.message}")
                parts.append(outcome.rows)
        return np.concatenate(parts)

    def stream(self, sources: Source | Iterable[Source]) -> Generator[Finished[Floats], None, None]:
        """The same, some images at a time and with each one's own error, so that memory does not grow."""
        return stream_images(self.stage(), sources, self.prepare, self.finish)

    def prepare(self, _: int, header: Header) -> Windows:
        """Decode an image as one window. Raises InputError."""
        if header.pixel_count > MAX_TILE_PIXELS:
            height, width = header.size
            raise InputError(
                "too_large",
                f"The image has {width:,} x {height:,} pixels, too many to be resized to one tile. "
                "Embed it as a slide, with a folder as the output.",
            )
        # The scale is not used, so a faulty one is no reason to refuse the image.
        return cut_windows(replace(header, scale=None).decode(), self.input_size, None)

    def stage(self) -> Stage:
        return Stage(self._run, self._sizer)

    @staticmethod
    def finish(_: list[PreparedImage], embeddings: Floats) -> Floats:
        return embeddings

    def _run(self, tiles: Pixels) -> Floats:
        if self.engine is None:
            raise ModelError("model_closed", "This encoder has been closed. Load it again.")
        embeddings = _embed(self.engine, tiles)
        if not np.isfinite(embeddings).all():
            raise ModelError("bad_encoder", f"{self.name} gave NaN or infinity in {self.precision}.")
        return embeddings


def _embed(engine: Engine, tiles: Pixels) -> Floats:
    return engine.run(tiles, None, ["embedding"])[0]["embedding"]


def _load(encoder: StoredEncoder, asked: Precision | None, device: Device) -> tuple[Precision, Engine]:
    record, fast = encoder.record, FAST_PRECISION[device]
    is_close = fast in record.graphs and (record.graphs[fast].cosine or 0) >= MIN_COSINE
    precision = asked or (fast if is_close else "float32")
    engine = shared_engine(encoder.graph(precision), record.input_size, device)
    if not record.expected or asked not in (None, "float32"):
        return precision, engine
    found = _embed(engine, self_test_tiles(record.input_size)[1:2])
    if lowest_cosine(found, np.array([record.expected], np.float32)) >= SELF_TEST_COSINE:
        return precision, engine
    problem = f"The encoder {record.name} does not give the embeddings that it gave when it was added"
    if precision == "float32":
        raise ModelError("self_test_failed", f"{problem}, on {device}.")
    log.warning("%s, in %s on %s. Using float32.", problem, precision, device)
    del engine
    return _load(encoder, "float32", device)
