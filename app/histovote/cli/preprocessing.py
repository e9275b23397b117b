"""The options that say what a network made elsewhere expects to be done to pixels."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from histovote.registry.onnx_import.settings import Preprocessing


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


_OPTIONS = [
    click.option(
        "--preprocess",
        type=click.Choice(["imagenet", "unit", "signed", "raw", "caffe"]),
        help="How the network's training scaled pixels. imagenet: as torchvision and timm do; unit: 0..1; "
        "signed: -1..1; raw: 0..255; caffe: BGR less ImageNet's mean, as Keras's ResNet50 and VGG16 do.",
    ),
    click.option("--mean", metavar="R,G,B", callback=_triple, help="Subtracted from pixels in 0..1 (raw: 0..255)."),
    click.option("--std", metavar="R,G,B", callback=_triple, help="What pixels are then divided by."),
    click.option("--bgr", is_flag=True, help="It takes blue first. --mean and --std are then in that order too."),
]


def preprocessing_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def read_preprocessing(preprocess: str | None, mean: Any, std: Any, bgr: bool) -> "Preprocessing | None":
    from histovote.registry.onnx_import.settings import PREPROCESSING

    changes = {key: value for key, value in {"mean": mean, "std": std, "bgr": bgr}.items() if value}
    if bgr and not (mean or std) and preprocess in (None, "imagenet"):
        raise click.UsageError("With --bgr, give --preprocess unit, signed or raw, or --mean and --std, blue first.")
    if (mean or std) and preprocess not in (None, "unit", "raw"):
        raise click.UsageError(f"--preprocess {preprocess} has a mean and a std of its own.")
    return replace(PREPROCESSING[preprocess or "unit"], **changes) if preprocess or changes else None
