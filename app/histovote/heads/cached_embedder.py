"""An encoder as training uses it: at one precision and input size, behind the embedding cache."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from histovote.arrays import Floats, Pixels
from histovote.data.tile_store import AnyArray, DiskArray
from histovote.errors import ModelError
from histovote.heads.embedding_cache import EmbeddingCache
from histovote.heads.views import in_views
from histovote.imaging.resample import resize
from histovote.imaging.stain import StainTarget, normalise
from histovote.model.integrity import self_test_tiles
from histovote.names import DeviceChoice, Precision
from histovote.progress import Advance
from histovote.registry.encoder import StoredEncoder
from histovote.runtime.engine import Engine, load_engine, on_device
from histovote.runtime.graph_file import GraphFile
from histovote.runtime.threads import parallel_map

MIN_INPUT_SIZE, MAX_INPUT_SIZE = 128, 256


class CachedEmbedder:
    """The encoder's files are put into the `draft` version's folder, and run from there."""

    def __init__(
        self,
        encoder: StoredEncoder,
        draft: Path,
        registry_root: Path,
        tile_size: int,
        stain: StainTarget | None,
        device: DeviceChoice,
        precision: Precision | None = None,
    ) -> None:
        self.encoder = encoder
        self.files = encoder.put_into(draft)
        # The bundled encoders take any size, and their int8 graphs are close enough to train on.
        own_size, quantised = (
            min(max(tile_size, MIN_INPUT_SIZE), MAX_INPUT_SIZE),
            encoder.bundled and "int8" in self.files,
        )
        self.input_size = own_size if encoder.bundled else encoder.record.input_size
        self.precision: Precision = precision or ("int8" if quantised else "float32")
        self._device: DeviceChoice = "cpu" if self.precision == "int8" else device
        self._draft, self._stain = draft, stain
        identity = f"{encoder.digest} {self.precision} {self.input_size} {stain!r}"
        self._cache = EmbeddingCache(registry_root, encoder.name, identity)

        found = self._engine.run(self_test_tiles(self.input_size)[:1], None, ["pooled", "embedding", "feature_map"])[0]
        self.output = "pooled" if "pooled" in found else "embedding"
        """The encoder's output that the head takes."""
        self.has_map = "feature_map" in found and _averages_to(found["feature_map"], found[self.output])
        """Whether `feature_map` shows where in the tile that output comes from."""

    def embed(self, tiles: Pixels) -> Floats:
        return self._cache.get(tiles, self._compute)

    def store(self, tiles: AnyArray, views: int, path: Path, advance: Advance) -> DiskArray:
        """`[N * views, D]`: each tile's views, one after another."""

        def batches() -> Iterator[Floats]:
            for batch in in_views(tiles, views, 64 if self.encoder.bundled else 16):
                yield self.embed(batch)
                advance(len(batch))

        return DiskArray.write(path, batches())

    def unload(self) -> None:
        """Free the encoder's memory until it is next needed."""
        vars(self).pop("_engine", None)

    @cached_property
    def _engine(self) -> Engine:
        folder = self.files[self.precision].removesuffix(self.encoder.record.graphs[self.precision].file)
        hashes = {folder + name: digest for name, digest in self.encoder.record.files.items()}
        graph = GraphFile(self._draft, self.files[self.precision], hashes)
        return on_device(lambda device: load_engine([graph], self.input_size, device), self._device)

    def _compute(self, tiles: Pixels) -> Floats:
        size, stained = self.input_size, normalise(tiles, self._stain)
        resized = np.stack(parallel_map(lambda tile: resize(tile, size, size), stained))
        vectors = self._engine.run(resized, None, [self.output])[0][self.output]
        if not np.isfinite(vectors).all():
            raise ModelError("bad_encoder", f"The encoder {self.encoder.name} gives values that are not finite.")
        return vectors


def _averages_to(feature_map: Floats, vector: Floats) -> bool:
    mean = feature_map.mean((1, 2))
    return mean.shape == vector.shape and bool(np.abs(mean - vector).max() <= 1e-2 * np.abs(vector).max())
