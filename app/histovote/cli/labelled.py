"""What the commands that take labelled tiles share."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from histovote.cli.options import group_by_option
from histovote.errors import UsageError
from histovote.names import DeviceChoice, FusionRule
from histovote.progress import Progress

if TYPE_CHECKING:
    from histovote.data.labelled import LabelledTiles
    from histovote.evaluation.predictions import Predictions
    from histovote.registry import Version


def _parse_map(_: click.Context, __: click.Parameter, pairs: Sequence[str]) -> dict[str, str]:
    mapping: dict[str, str] = {}
    for pair in pairs:
        ours, _sign, theirs = (text.strip() for text in pair.partition("="))
        if not (ours and theirs) or "=" in theirs:
            raise click.BadParameter(f"{pair!r} is not one DATA_CLASS=MODEL_CLASS, such as norm=mucosa.")
        if mapping.setdefault(ours.lower(), theirs) != theirs:
            raise click.BadParameter(f"{ours!r} is mapped twice.")
    return mapping


map_option: Callable[[Any], Any] = click.option(
    "--map",
    "mapping",
    metavar="OURS=THEIRS",
    multiple=True,
    callback=_parse_map,
    help="Count one of the data's classes as one of the model's, as in norm=mucosa. Repeat it for more.",
)


def _parse_columns(_: click.Context, __: click.Parameter, pairs: Sequence[str]) -> dict[str, str]:
    columns: dict[str, str] = {}
    for pair in pairs:
        role, sign, heading = (text.strip() for text in pair.partition("="))
        if not sign:
            raise click.BadParameter(f"{pair!r} is not ROLE=HEADER, such as label=grade.")
        if columns.setdefault(role.lower(), heading) != heading:
            raise click.BadParameter(f"{role!r} is given twice.")
    return columns


_column_option: Callable[[Any], Any] = click.option(
    "--column",
    "columns",
    metavar="ROLE=HEADER",
    multiple=True,
    callback=_parse_columns,
    help="Which column of a CSV holds the path, label, group, mpp or split. Repeat it for more.",
)
_exclude_option: Callable[[Any], Any] = click.option(
    "--exclude",
    metavar="GLOB",
    multiple=True,
    help="Leave out the paths below DATA that match, as in '*/label/*'. Repeat it for more.",
)
grades_option: Callable[[Any], Any] = click.option(
    "--grades",
    metavar="LOWEST,...,HIGHEST",
    callback=lambda _, __, text: tuple(filter(None, map(str.strip, (text or "").split(",")))),
    help="The classes are grades, in this order. The report then has weighted kappa.",
)


def reading_options(command: Any) -> Any:
    """--group-by, --exclude and --column, which a command passes on to `read_tiles`."""
    return group_by_option(_exclude_option(_column_option(command)))


def read_tiles(path: Path, part: str | None, mpp: float | None, **reading: Any) -> "LabelledTiles":
    """Read the tiles, by default their test part, and say how they were read. `reading` is for `read_labelled`."""
    from histovote.data.labelled import read_labelled

    data = read_labelled(path, **reading)
    if part is None and data.parts:
        part = next((name for name in ("test", "validation") if name in data.parts), None)
    if part and part != "all":
        data = data.part(part)
    if mpp is not None:
        data = data.at_scale(mpp)
    for note in data.notes:
        click.echo(note, err=True)
    return data


def score_version(
    version: "Version",
    data: "LabelledTiles",
    device: DeviceChoice,
    progress: Progress,
    fusion: FusionRule | None = None,
    skip_unreadable: bool = False,
) -> "Predictions":
    advance = progress.step(f"Classifying with {version}", len(data))
    from histovote.evaluation.scoring import score_labelled

    with version.open(device) as model:
        return score_labelled(model, data, fusion=fusion, skip_unreadable=skip_unreadable, progress=advance)


def check_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError("unwritable", f"Can't write the report in {folder}: {error.strerror}.") from error
