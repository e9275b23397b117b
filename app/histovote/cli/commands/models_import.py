"""`histovote models import`: add a pack, or ONNX classifiers made elsewhere."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from histovote.cli.options import registry_option
from histovote.cli.published import say_how_to_serve

if TYPE_CHECKING:
    from histovote.registry.onnx_import.settings import Settings


def _triple(_context: click.Context, _option: click.Parameter, text: str | None) -> tuple[float, ...] | None:
    if text is None:
        return None
    try:
        values = tuple(map(float, text.strip("[]() ").replace(",", " ").split()))
    except ValueError:
        values = ()
    # "0,5 0,5 0,5" has six parts, so decimal commas are refused and never misread.
    if len(values) not in (1, 3):
        raise click.BadParameter("Give one number, or three with commas between them: 0.485,0.456,0.406.")
    return values * (3 // len(values))


@click.command("import")
@click.argument(
    "files", metavar="FILE...", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
@click.option("--name", help="The model's name.  [default for a pack: its own]")
@click.option("--classes", metavar="A,B,...", help="ONNX: the class names, in the order of its scores.")
@click.option(
    "--preprocess",
    type=click.Choice(["imagenet", "unit", "signed", "raw", "caffe"]),
    help="ONNX: how its training scaled pixels. imagenet: as torchvision and timm do; unit: 0..1; signed: -1..1; "
    "raw: 0..255; caffe: BGR less ImageNet's mean, as Keras's ResNet50 and VGG16 do.",
)
@click.option("--mean", metavar="R,G,B", callback=_triple, help="ONNX: subtracted from pixels in 0..1 (raw: 0..255).")
@click.option("--std", metavar="R,G,B", callback=_triple, help="ONNX: what pixels are then divided by.")
@click.option("--bgr", is_flag=True, help="ONNX: it takes blue first. --mean and --std are then in that order too.")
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

        if name is None or options["classes"] is None:
            raise click.UsageError(f"{files[0]} is not a pack. To import it as ONNX, give --name and --classes.")
        version = import_onnx(store, files, name, _settings(**options))
    click.echo(f"{version} is in {store.root}.\nDigest: {version.digest()}")
    say_how_to_serve(version, store)
    if version.card().trust is None:
        click.echo(f"It is not calibrated. To fit that on labelled tiles: histovote calibrate DATA --model {version}")


def _settings(classes: str, preprocess: str | None, mean: Any, std: Any, bgr: bool, **rest: Any) -> "Settings":
    from histovote.registry.onnx_import.settings import PRESETS, Settings

    changes = {key: value for key, value in {"mean": mean, "std": std, "bgr": bgr}.items() if value}
    if bgr and not (mean or std) and preprocess in (None, "imagenet"):
        raise click.UsageError("With --bgr, give --preprocess unit, signed or raw, or --mean and --std, blue first.")
    if (mean or std) and preprocess not in (None, "unit", "raw"):
        raise click.UsageError(f"--preprocess {preprocess} has a mean and a std of its own.")
    preprocessing = replace(PRESETS[preprocess or "unit"], **changes) if preprocess or changes else None
    return Settings(classes=tuple(name.strip() for name in classes.split(",")), preprocessing=preprocessing, **rest)
