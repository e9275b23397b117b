"""`histovote models import`: add a pack, or ONNX classifiers made elsewhere."""

from pathlib import Path
from typing import Any

import click

from histovote.cli.options import registry_option
from histovote.cli.preprocessing import preprocessing_options, read_preprocessing
from histovote.cli.published import say_how_to_serve


@click.command("import")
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
    from histovote.registry import Registry
    from histovote.registry.pack import import_pack, is_pack

    store = Registry(registry)
    if any(map(is_pack, files)):
        if len(files) > 1:
            raise click.UsageError("Import one pack at a time.")
        if given := [key for key, value in options.items() if value is not None and value is not False]:
            raise click.UsageError(f"--{given[0].replace('_', '-')} is for ONNX files, and {files[0]} is a zip file.")
        version = import_pack(store, files[0], name)
    else:
        from histovote.registry.onnx_import.publish import import_onnx
        from histovote.registry.onnx_import.settings import Settings

        if name is None or options["classes"] is None:
            raise click.UsageError(f"{files[0]} is not a pack. To import it as ONNX, give --name and --classes.")
        classes = tuple(each.strip() for each in options.pop("classes").split(","))
        preprocessing = read_preprocessing(*(options.pop(key) for key in ("preprocess", "mean", "std", "bgr")))
        version = import_onnx(store, files, name, Settings(classes, preprocessing, **options))
    click.echo(f"{version} is in {store.root}.\nDigest: {version.digest()}")
    say_how_to_serve(version, store)
    if version.card().trust is None:
        click.echo(f"It is not calibrated. To fit that on labelled tiles: histovote calibrate DATA --model {version}")
