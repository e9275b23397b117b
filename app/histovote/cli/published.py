"""What a command says once it has published a version."""

from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from histovote.registry import Registry, Version


def announce(version: "Version", registry: "Registry") -> None:
    from histovote.registry.refs import DEFAULT_ALIAS

    click.echo(f"Published {version}")
    if registry.aliases(version.name).get(DEFAULT_ALIAS) != version.number:
        click.echo(f"To serve it: histovote models alias {version.name} {DEFAULT_ALIAS} {version.number}")
