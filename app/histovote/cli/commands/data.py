"""`histovote data`: fetch public tiles, and check your own."""

from pathlib import Path
from typing import Any

import click

from histovote.cli import options
from histovote.progress import Progress


@click.group()
def data() -> None:
    """Fetch or check labelled tiles."""


@data.command("list")
def list_sets() -> None:
    """List the public sets that `get` knows."""
    from histovote.data.downloads import PUBLIC_SETS

    for name, public in PUBLIC_SETS.items():
        click.echo(f"{name}: {public.description}\n  {public.credit}\n  {public.url} ({public.size / 1e6:.0f} MB)")


@data.command()
@click.argument("name")
@click.option("--out", type=options.FOLDER, help="A new or empty folder.  [default: ./NAME]")
@click.option("--from", "source", metavar="FILE|URL", help="The zip file, already downloaded, or a mirror of it.")
def get(name: str, out: Path | None, source: str | None) -> None:
    """Download, check and unpack a public set, such as kather2016."""
    from histovote.data.downloads import PUBLIC_SETS, get_set

    if name not in PUBLIC_SETS:
        raise click.BadParameter(f"there is no set {name!r}. Choose from {', '.join(PUBLIC_SETS)}.", param_hint="NAME")
    public, folder = PUBLIC_SETS[name], out or Path(name)
    with Progress() as progress:
        count = get_set(public, folder, source, progress)
    click.echo(f"{count:,} tiles are in {folder}. To split them by slide: --group-by '{public.group_by}'")
    click.echo(f"Credit: {public.credit}")


@data.command()
@click.argument("path", metavar="DATA", type=options.EXISTING)
@options.reading_options
@options.grades_option
@click.option("--all", "everything", is_flag=True, help="Name every copy and every unreadable tile.")
def check(path: Path, everything: bool, **reading: Any) -> None:
    """Show how DATA is read: its classes, slides or patients, copies and unreadable tiles."""
    with Progress() as progress:
        from histovote.data.check import copy_lines, count_lines
        from histovote.data.labelled import read_labelled
        from histovote.data.tile_store import LISTED

        labelled = read_labelled(path, **reading)
        progress.say("\n".join([*count_lines(labelled), *labelled.notes]), err=False)
        lines = copy_lines(labelled, progress, len(labelled) if everything else LISTED)
    click.echo("\n".join(lines))
