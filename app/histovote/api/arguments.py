"""What the calls share: labelled tiles from paths, arrays or data frames, and a model from its name or itself."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from PIL import Image

from histovote.data.labelled import LabelledTiles, read_labelled
from histovote.errors import UsageError, refuse_unknown
from histovote.imaging.decode import Source, read_image
from histovote.model.model import Model
from histovote.model.slide_model import SlideModel
from histovote.names import DeviceChoice
from histovote.progress import Progress
from histovote.recipes.workflow import Trained
from histovote.registry import Registry, Version
from histovote.registry.encoder import EncoderStore

if TYPE_CHECKING:
    import pandas as pd

    from histovote.slide_models.cases import Cases

StrPath: TypeAlias = str | os.PathLike[str]
Tiles: TypeAlias = "StrPath | pd.DataFrame | Iterable[Source]"
"""A folder of class folders; a table of paths and labels, as a file or a data frame; or images, beside `labels`."""
AnyModel: TypeAlias = str | Model | SlideModel | Trained

UNPUBLISHED = "unpublished"


@dataclass(frozen=True)
class Labelled:
    """Labelled tiles or slides, with the options for reading them that `train`, `evaluate` and the others share."""

    data: Any
    labels: Iterable[object] | None = None
    groups: Iterable[object] | None = None
    mapping: Mapping[str, str] | None = None
    group_by: str | None = None
    exclude: Sequence[str] = ()
    columns: Mapping[str, str] | None = None
    grades: Sequence[str] = ()
    mpp: float | None = None
    slides: StrPath | Iterable[StrPath] | None = None
    target: str | None = None
    survival: str | Sequence[str] | None = None
    scheduler: Any = None
    device: DeviceChoice = "auto"
    registry: StrPath | None = None

    @classmethod
    def of(cls, data: Any, options: Mapping[str, Any]) -> Self:
        refuse_unknown(options.keys() - {each.name for each in fields(cls)})
        return cls(data, **options)

    def are_slides(self, *models: Version) -> bool:
        return bool(self.slides or self.target or self.survival or any(each.is_slide_model for each in models))

    @contextmanager
    def tiles(self, part: str | None) -> Iterator[LabelledTiles]:
        """Read the tiles, by default their test part, and say how they were read."""
        with ExitStack() as stack:
            data = self.data
            if self.labels is not None:
                scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="histovote-"))
                data = _table_of(data, self.labels, self.groups, Path(scratch))
            elif self.groups is not None or not (isinstance(data, str | os.PathLike) or hasattr(data, "columns")):
                raise UsageError("no_labels", "Give a folder or a table of tiles, or else images with labels=.")
            tiles = read_labelled(data, self.group_by, exclude=self.exclude, columns=self.columns, grades=self.grades)
            if part is None and tiles.parts:
                part = next((name for name in ("test", "validation") if name in tiles.parts), None)
            if part and part != "all":
                tiles = tiles.part(part)
            if self.mpp is not None:
                tiles = tiles.at_scale(self.mpp)
            for note in tiles.notes:
                Progress().say(note)
            yield tiles

    @contextmanager
    def cases(self, model: SlideModel | None, for_tiles: Mapping[str, object]) -> Iterator["Cases"]:
        """The table and its slides, for `model` or a new one. `for_tiles` are a call's options that must not be set."""
        from histovote.slide_models.cases import Cases, target_of

        stated = self.target or self.survival
        target = model.card.target if model and not stated else target_of(self.target, self.survival)
        if self.slides is None:
            raise UsageError("no_slides", "A slide model needs slides.", "slides", "Give their folder with {}.")
        unused = {name: getattr(self, name) for name in ("labels", "groups", "group_by", "exclude", "grades")}
        refuse(unused | dict(for_tiles), "That option is for tiles, and not for slides.")
        with Progress() as progress:
            reading = Registry(self.registry), self.device, self.columns, self.mapping, self.mpp, self.scheduler
            yield Cases(self.data, self.slides, target, progress, *reading)


def refuse(options: Mapping[str, object], cause: str) -> None:
    """Raise UsageError for the first of them that is set."""
    for option, value in options.items():
        if value is not None and (hasattr(value, "shape") or value):
            raise UsageError("bad_option", cause, option, "Leave out {}.")


def _table_of(images: Any, labels: Iterable[object], groups: Iterable[object] | None, scratch: Path) -> "pd.DataFrame":
    """Images that are in memory get files in `scratch`."""
    import pandas as pd

    def path_of(number: int, image: Source) -> str:
        if isinstance(image, str | os.PathLike):
            return os.fspath(image)
        Image.fromarray(read_image(image).pixels).save(file := scratch / f"{number}.bmp")
        return str(file)

    if isinstance(images, str | os.PathLike | pd.DataFrame):
        raise UsageError("bad_option", "labels= goes with a list or an array of images, not a folder or a table.")
    columns: dict[str, list[object]] = {"path": [path_of(*each) for each in enumerate(images)], "label": list(labels)}
    columns |= {} if groups is None else {"group": list(groups)}
    if len({len(values) for values in columns.values()}) > 1:
        counts = ", ".join(f"{len(values):,} {name.replace('path', 'image')}s" for name, values in columns.items())
        raise UsageError("bad_option", f"Each image needs one of each, but there are {counts}.")
    return pd.DataFrame(columns)


def version_of(model: AnyModel, registry: Registry) -> Version:
    if isinstance(model, str):
        return registry.resolve(model)
    loaded = model.model if isinstance(model, Trained) else model
    return Version(loaded.card.name, loaded.card.version, loaded.folder)


def opened(model: AnyModel, registry: Registry, device: DeviceChoice) -> AbstractContextManager[Model]:
    """A model that the caller has loaded stays open."""
    if isinstance(model, str):
        return registry.load(model, device)
    loaded = model.model if isinstance(model, Trained) else model
    return nullcontext(loaded) if isinstance(loaded, Model) else version_of(model, registry).open(device)


def report_folder(out: StrPath | None) -> Path | None:
    """Made now, so that a folder that can't be written fails before the work."""
    if out is None:
        return None
    try:
        Path(out).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise UsageError("unwritable", f"Can't write the report in {out}: {error.strerror}.") from error
    return Path(out)


def destination(name: str | None, registry: StrPath | None) -> tuple[str, Registry]:
    """Where a new version goes. With no name it is not published."""
    name, models = (UNPUBLISHED, _Unpublished(Registry(registry))) if name is None else (name, Registry(registry))
    models.check_publishable(name)
    return name, models


class _Unpublished(Registry):
    """Holds new versions until the process ends. Encoders and earlier models come from the user's registry."""

    def __init__(self, users: Registry) -> None:
        super().__init__(Path(_scratch().name))
        self._users = users

    @property
    def encoders(self) -> EncoderStore:
        return self._users.encoders

    def resolve(self, ref: str) -> Version:
        return self._users.resolve(ref)


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="histovote-")
