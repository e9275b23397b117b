"""Embed image files into one HDF5 file."""

import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import h5py

from histovote.embedding.embedder import Embedder
from histovote.embedding.hdf5 import append, create_file
from histovote.errors import HistovoteError, InputError
from histovote.files import replacing, writing
from histovote.progress import Advance, ignore
from histovote.runtime.streams import source_name


def embed_tiles(
    embedder: Embedder, paths: Sequence[Path], out: str | os.PathLike[str], progress: Advance = ignore
) -> list[tuple[Path, InputError]]:
    """Write `features` and `paths`, in order. Returns the images that can't be used, which get no row.

    If no image can be used, `out` is left as it was.
    """
    out, failures = Path(out), []
    with writing(out, HistovoteError):
        out.parent.mkdir(parents=True, exist_ok=True)
        with replacing(out) as draft, create_file(draft, embedder, {}) as file:
            names = file.create_dataset("paths", (0,), h5py.string_dtype(), maxshape=(None,))
            with closing(embedder.stream(paths)) as outcomes:
                for outcome in outcomes:
                    failures += [(paths[number], error) for number, (_, error) in sorted(outcome.errors.items())]
                    if outcome.numbers:
                        append(file["features"], outcome.rows)
                        append(names, [source_name(paths[number]) for number in outcome.numbers])
                    progress(len(outcome.numbers) + len(outcome.errors))
            if failures and not len(names):
                path, error = failures[0]
                raise InputError(error.code, f"No image could be embedded. {source_name(path)}: {error.message}")
    return failures
