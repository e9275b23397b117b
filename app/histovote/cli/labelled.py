"""The options of the commands that take labelled tiles."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from histovote.cli.options import group_by_option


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
    help="Which column holds the path, label, group, mpp, split, slide, patient or site. Repeat it for more.",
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
    return group_by_option(_exclude_option(_column_option(command)))


def slide_options(command: Any) -> Any:
    """For slide models, whose data is a table with a row for each slide."""
    folder = click.Path(exists=True, path_type=Path)
    for option in (
        click.option("--scheduler", metavar="ADDRESS", help="Embed the slides on this Dask cluster."),
        click.option("--survival", metavar="TIME,EVENT", help="The columns of follow-up, and of 1 for an event or 0."),
        click.option("--target", metavar="COLUMN", help="The column of each slide's class."),
        click.option("--slides", type=folder, metavar="DIR", help="For a slide model: slides, or feature files."),
    ):
        command = option(command)
    return command
