"""`histovote models`: list, promote, verify, pack, import and remove versions."""

import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from histovote.cli import options
from histovote.cli.printing import echo_table, printable, say_how_to_serve
from histovote.errors import ModelError, NotFoundError, as_flag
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


@models.command("list")
@options.format_option
@options.opened_registry_option
def list_(form: str, registry: "Registry") -> None:
    """List every version, with its aliases."""
    from histovote.registry.listing import list_versions

    rows = list_versions(registry)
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
    click.echo(f"\nRegistry: {registry.root}", err=True)


@models.command()
@click.argument("ref")
@options.format_option
@options.opened_registry_option
def show(ref: str, form: str, registry: "Registry") -> None:
    """Describe a version. --format json prints its whole card."""
    from histovote.model.card import CARD_FILE
    from histovote.registry.listing import describe_version

    version = registry.resolve(ref)
    lines = describe_version(registry, version)
    if form == "json":
        click.echo((version.folder / CARD_FILE).read_bytes(), nl=False)
    else:
        echo_table(lines)


@models.command()
@click.argument("name")
@click.argument("alias")
@click.argument("version", type=options.COUNT, required=False)
@click.option("--delete", is_flag=True, help="Drop the alias. It takes no VERSION.")
@options.opened_registry_option
def alias(name: str, alias: str, version: int | None, delete: bool, registry: "Registry") -> None:
    """Promote or roll back: point an alias at a version.

    The version is checked first, and a running service follows.

    To promote version 2 of lab: histovote models alias lab default 2
    """
    from histovote.registry.version import DEFAULT_ALIAS

    if delete == (version is not None):
        raise click.UsageError(f"Give either a VERSION or --delete. {_MOVE_DEFAULT}")
    before = registry.aliases(name).get(alias)
    if version is None:
        registry.remove_alias(name, alias)
    else:
        registry.set_alias(name, alias, version)
    now = f"version {version}" if version else "deleted"
    click.echo(f"{name}@{alias} is {now}" + (f" (it was {before})." if before not in (None, version) else "."))
    if version and before is None and alias != DEFAULT_ALIAS:
        click.echo(f"That alias is new. Plain {name} still means {name}@{DEFAULT_ALIAS}, which has not moved.")


@models.command()
@click.argument("refs", metavar="[REF]...", nargs=-1)
@options.opened_registry_option
@options.device_option
def verify(refs: tuple[str, ...], registry: "Registry", device: DeviceChoice) -> None:
    """Check hashes, paths and the self-test: of every version and alias, or of those named."""
    checked, failed = set(), 0
    for ref in refs or _every_ref(registry):
        try:
            version = registry.resolve(ref)
            if (ref := str(version)) not in checked:
                version.verify(device)
                click.echo(printable(f"ok      {ref}"))
        except (ModelError, NotFoundError) as error:
            click.echo(printable(f"FAILED  {ref}: {error}"))
            failed += 1
        checked.add(ref)
    if failed:
        raise ModelError("verify_failed", f"{failed} of {len(checked)} failed.")


def _every_ref(registry: "Registry") -> list[str]:
    refs = []
    for name in registry.names():
        refs.append(name)  # It fails where the default is missing, or the folder or its index can't be read.
        with suppress(ModelError):
            refs += map(str, registry.versions(name))
            refs += (f"{name}@{alias}" for alias in registry.aliases(name) if alias != "default")
    return refs


@models.command()
@click.argument("ref")
@click.option("--out", "-o", type=click.Path(path_type=Path), help="A file or a folder.  [default: NAME-VERSION.zip]")
@click.option("--force", is_flag=True, help="Replace the file if it exists.")
@options.opened_registry_option
def pack(ref: str, out: Path | None, force: bool, registry: "Registry") -> None:
    """Write a version as one file, for `models import` elsewhere."""
    from histovote.registry.pack import write_pack

    version = registry.resolve(ref)
    path = out or Path()
    if path.is_dir():
        path /= f"{version.name}-{version.number}.zip"
    write_pack(version, path, overwrite=force)
    click.echo(f"Packed {version} into {path} ({path.stat().st_size / 1e6:.1f} MB).\nDigest: {version.digest()}")


@models.command("import")
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=options.EXISTING_FILE)
@click.option("--name", help="The model's name.  [default for a pack: its own]")
@click.option("--classes", metavar="A,B,...", help="ONNX: the class names, in the order of its scores.")
@options.preprocessing_options
@click.option("--tile-size", type=int, metavar="PIXELS", help="ONNX: the side it was trained at, if it takes any size.")
@click.option("--mpp", type=float, metavar="X", help="ONNX: the micrometres per pixel of its input.")
@click.option("--output", metavar="NAME", help="ONNX: the output with the class scores, if several fit.")
@click.option("--scores", type=click.Choice(["logits", "probabilities"]), help="ONNX: what those are, if unclear.")
@options.opened_registry_option
def import_(files: tuple[Path, ...], name: str | None, registry: "Registry", **given: Any) -> None:
    """Add a pack, or ONNX classifiers made elsewhere, as a version.

    Several ONNX files become the members of one ensemble.

    \b
    histovote models import lab-3.zip
    histovote models import net.onnx --name lab --classes benign,tumor --preprocess imagenet
    """
    from histovote.registry.pack import import_pack, is_pack

    if any(map(is_pack, files)):
        if len(files) > 1:
            raise click.UsageError("Import one pack at a time.")
        if unused := [key for key, value in given.items() if value is not None and value is not False]:
            raise click.UsageError(f"{as_flag(unused[0])} is for ONNX files, and {files[0]} is a zip file.")
        version = import_pack(registry, files[0], name)
    else:
        from histovote.registry.import_settings import ImportSettings
        from histovote.registry.onnx_import import import_onnx

        if name is None or given["classes"] is None:
            raise click.UsageError(f"{files[0]} is not a pack. To import it as ONNX, give --name and --classes.")
        classes = tuple(each.strip() for each in given.pop("classes").split(","))
        preprocessing = options.pop_preprocessing(given)
        version = import_onnx(registry, files, name, ImportSettings(classes, preprocessing, **given))
    click.echo(f"{version} is in {registry.root}.\nDigest: {version.digest()}")
    say_how_to_serve(version, registry)
    if version.any_card().trust is None:
        click.echo(f"It is not calibrated. To fit that on labelled tiles: histovote calibrate DATA --model {version}")


@models.command()
@click.argument("ref")
@click.option("--all", "whole", is_flag=True, help="REF is a name: remove all of its versions and aliases.")
@click.option("--yes", is_flag=True, help="Don't ask before --all.")
@options.opened_registry_option
def remove(ref: str, whole: bool, yes: bool, registry: "Registry") -> None:
    """Delete a version that no alias points to. Its number is never used again."""
    if not whole:
        click.echo(f"Removed {registry.remove(ref)}.")
        return
    if "@" in ref:
        raise click.UsageError("--all takes a model's name, without @.")
    versions = ", ".join(map(str, registry.versions(ref)))
    if not yes:
        click.confirm(f"Delete {versions} for good?", abort=True)
    registry.remove_model(ref)
    click.echo(f"Removed {versions}.")
