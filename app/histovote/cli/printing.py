"""What several commands print: safe text, tables, and the message for a new version."""

import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from histovote.registry import Registry, Version


def printable(text: str) -> str:
    """File names and other people's cards may hold line breaks, or escape codes."""
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def echo_table(rows: Sequence[Sequence[str]]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def say_how_to_serve(version: "Version", registry: "Registry") -> None:
    """The command names the registry unless it is the usual one, so that it works as it is pasted."""
    from histovote.registry import Registry
    from histovote.registry.version import DEFAULT_ALIAS

    if registry.aliases(version.name).get(DEFAULT_ALIAS) == version.number:
        command = ["serve", *(["--workspace", "work"] if version.is_slide_model else ["--model", version.name])]
    else:
        command = ["models", "alias", version.name, DEFAULT_ALIAS, str(version.number)]
    if registry.root != Registry().root:
        command += ["--registry", str(registry.root)]
    click.echo(f"To serve it: histovote {shlex.join(command)}")
