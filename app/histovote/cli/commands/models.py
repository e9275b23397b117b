"""`histovote models`: list, promote, verify, pack, import and remove versions."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from histovote.cli.options import (
    device_option,
    format_option,
    preprocessing_options,
    read_preprocessing,
    registry_option,
)
from histovote.cli.printing import echo_table, printable, say_how_to_serve
from histovote.errors import ModelError, NotFoundError
from histovote.names import DeviceChoice

if TYPE_CHECKING:
    from histovote.registry import Registry

_MOVE_DEFAULT = "To promote a version, or roll back to one: histovote models alias NAME default VERSION"


class _Commands(click.Group):
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        # For `promote`, click's own guess is `remove`.
        if cmd_name in ("promote", "rollback"):
            raise click.UsageError(f"No such command {cmd_name!r}. {_MOVE_DEFAULT}", ctx)
        return super().get_command(ctx, cmd_name)


@click.group(cls=_Commands)
def models() -> None:
    """List, promote, verify, carry and remove model versions.

    REF is name@3, name@alias, or name alone for the alias `default`.
    """


def _registry(root: Path | None) -> "Registry":
    from histovote.registry import Registry

    return Registry(root)


@models.command("list")
@format_option
@registry_option
def list_(form: str, registry: Path | None) -> None:
    """List every version, with its aliases."""
    from histovote.registry.listing import list_versions

    store = _registry(registry)
    rows = list_versions(store)
    if form == "json":
        click.echo(json.dumps([row.model_dump(mode="json") for row in rows], indent=2))
        return
    cells = [
        (
            f"{row.name}@{row.version}" if row.version else row.name,
            ", ".join(row.aliases),
            "bundled" if row.bundled else f"{row.created.astimezone():%Y-%m-%d %H:%M}" if row.created else "",
            row.problem or (", ".join(row.classes) or "survival") + " (slide model)" * (row.kind == "slide"),
        )
        for row in rows
    ]
    echo_table([("VERSION", "ALIASES", "CREATED", "CLASSES"), *cells])
    click.echo(f"\nRegistry: {store.root}", err=True)


@models.command()
@click.argument("ref")
@format_option
@registry_option
def show(ref: str, form: str, registry: Path | None) -> None:
    """Describe a version. --format json prints its whole card."""
    from histovote.model.card import CARD_FILE
    from histovote.registry.listing import describe_version

    store = _registry(registry)
    version = store.resolve(ref)
    lines = describe_version(store, version)
    if form == "json":
        click.echo((version.folder / CARD_FILE).read_bytes(), nl=False)
    else:
        echo_table(lines)


@models.command()
@click.argument("name")
@click.argument("alias")
@click.argument("version", type=click.IntRange(min=1), required=False)
@click.option("--delete", is_flag=True, help="Drop the alias. It takes no VERSION.")
@registry_option
def alias(name: str, alias: str, version: int | None, delete: bool, registry: Path | None) -> None:
    """Promote or roll back: point an alias at a version.

    The version is checked first, and a running service follows.

    To promote version 2 of lab: histovote models alias lab default 2
    """
    from histovote.registry.version import DEFAULT_ALIAS

    if delete == (version is not None):
        raise click.UsageError(f"Give either a VERSION or --delete. {_MOVE_DEFAULT}")
    store = _registry(registry)
    before = store.aliases(name).get(alias)
    if version is None:
        store.remove_alias(name, alias)
    else:
        store.set_alias(name, alias, version)
    now = f"version {version}" if version else "deleted"
    click.echo(f"{name}@{alias} is {now}" + (f" (it was {before})." if before not in (None, version) else "."))
    if version and before is None and alias != DEFAULT_ALIAS:
        click.echo(f"That alias is new. Plain {name} still means {name}@{DEFAULT_ALIAS}, which has not moved.")


@models.command()
@click.argument("refs", metavar="[REF]...", nargs=-1)
@registry_option
@device_option
def verify(refs: tuple[str, ...], registry: Path | None, device: DeviceChoice) -> None:
    """Check hashes, paths and the self-test: of every version and alias, or of those named."""
    store = _registry(registry)
    passed = []
    for ref, problem in _checked(store, list(refs) or _every_ref(store), device):
        click.echo(printable(f"FAILED  {ref}: {problem}" if problem else f"ok      {ref}"))
        passed.append(not problem)
    if not all(passed):
        raise ModelError("verify_failed", f"{passed.count(False)} of {len(passed)} failed.")


def _every_ref(store: "Registry") -> list[str]:
    refs = []
    for name in store.names():
        refs.append(name)  # It fails where the default is missing, or the folder or its index can't be read.
        try:
            refs += map(str, store.versions(name))
            refs += (f"{name}@{alias}" for alias in store.aliases(name) if alias != "default")
        except ModelError:
            continue
    return refs


def _checked(store: "Registry", refs: list[str], device: DeviceChoice) -> Iterator[tuple[str, str | None]]:
    seen = set()
    for ref in refs:
        try:
            version = store.resolve(ref)
            if (ref := str(version)) not in seen:
                seen.add(ref)
                version.verify(device)
                yield ref, None
        except (ModelError, NotFoundError) as error:
            yield ref, error.message


@models.command()
@click.argument("ref")
@click.option("--out", "-o", type=click.Path(path_type=Path), help="A file or a folder.  [default: NAME-VERSION.zip]")
@click.option("--force", is_flag=True, help="Replace the file if it exists.")
@registry_option
def pack(ref: str, out: Path | None, force: bool, registry: Path | None) -> None:
    """Write a version as one file, for `models import` elsewhere."""
    from histovote.registry.pack import write_pack

    version = _registry(registry).resolve(ref)
    path = out or Path()
    if path.is_dir():
        path /= f"{version.name}-{version.number}.zip"
    write_pack(version, path, overwrite=force)
    click.echo(f"Packed {version} into {path} ({path.stat().st_size / 1e6:.1f} MB).\nDigest: {version.digest()}")


@models.command("import")
@click.argument(
    "files", metavar="FILE...", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
@click.option("--name", help="The model's name.  [default for a pack: its own]")
@click.option("--classes", metavar="A,B,...", help="ONNX: the class names, in the order of its scores.")
@preprocessing_options
@click.option("--tile-size", type=int, metavar="PIXELS", help="ONNX: the side it was trained at, if it takes any size.")
@click.option("--mpp", type=float, metavar="X", help="ONNX: the micrometres per pixel of its input.")
@click.option("--output", metavar="NAME", help="ONNX: the output with the class scores, if several fit.")
@click.option("--scores", type=click.Choice(["logits", "probabilities"]), help="ONNX: what those are, if unclear.")
@registry_option
def import_(files: tuple[Path, ...], name: str | None, registry: Path | None, **options: Any) -> None:
    """Add a pack, or ONNX classifiers made elsewhere, as a version.

    Several ONNX files become the members of one ensemble.

    \b
    histovote models import lab-3.zip
    histovote models import net.onnx --name lab --classes benign,tumor --preprocess imagenet
    """
    from histovote.registry.pack import import_pack, is_pack

    store = _registry(registry)
    if any(map(is_pack, files)):
        if len(files) > 1:
            raise click.UsageError("Import one pack at a time.")
        if given := [key for key, value in options.items() if value is not None and value is not False]:
            raise click.UsageError(f"--{given[0].replace('_', '-')} is for ONNX files, and {files[0]} is a zip file.")
        version = import_pack(store, files[0], name)
    else:
        from histovote.registry.import_settings import ImportSettings
        from histovote.registry.onnx_import import import_onnx

        if name is None or options["classes"] is None:
            raise click.UsageError(f"{files[0]} is not a pack. To import it as ONNX, give --name and --classes.")
        classes = tuple(each.strip() for each in options.pop("classes").split(","))
        preprocessing = read_preprocessing(*(options.pop(key) for key in ("preprocess", "mean", "std", "bgr")))
        version = import_onnx(store, files, name, ImportSettings(classes, preprocessing, **options))
    click.echo(f"{version} is in {store.root}.\nDigest: {version.digest()}")
    say_how_to_serve(version, store)
    if version.any_card().trust is None:
        click.echo(f"It is not calibrated. To fit that on labelled tiles: histovote calibrate DATA --model {version}")


@models.command()
@click.argument("ref")
@click.option("--all", "whole", is_flag=True, help="REF is a name: remove all of its versions and aliases.")
@click.option("--yes", is_flag=True, help="Don't ask before --all.")
@registry_option
def remove(ref: str, whole: bool, yes: bool, registry: Path | None) -> None:
    """Delete a version that no alias points to. Its number is never used again."""
    store = _registry(registry)
    if not whole:
        click.echo(f"Removed {store.remove(ref)}.")
        return
    if "@" in ref:
        raise click.UsageError("--all takes a model's name, without @.")
    versions = ", ".join(map(str, store.versions(ref)))
    if not yes:
        click.confirm(f"Delete {versions} for good?", abort=True)
    store.remove_model(ref)
    click.echo(f"Removed {versions}.")
