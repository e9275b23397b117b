"""Options that several commands share."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from histovote.names import DEFAULT_MODEL, DEVICES, FUSION_RULES

if TYPE_CHECKING:
    from histovote.registry import Registry
    from histovote.registry.import_settings import Preprocessing

EXISTING = click.Path(exists=True, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)
EXISTING_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
ANY_PATH = click.Path(readable=False, path_type=Path)
"""For inputs that each get an error of their own."""
COUNT = click.IntRange(min=1)
SIDE = click.IntRange(8, 4096)


def _opened(_context: click.Context, _option: click.Parameter, root: Path | None) -> "Registry":
    from histovote.registry import Registry

    return Registry(root)


paths_argument = click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=ANY_PATH)
_registry_option = partial(
    click.option,
    "--registry",
    type=FOLDER,
    envvar="HISTOVOTE_REGISTRY",
    show_envvar=True,
    help="The registry folder.  [default: the user's data folder]",
)
registry_option = _registry_option()
opened_registry_option = _registry_option(callback=_opened)
device_option = click.option(
    "--device",
    type=click.Choice(DEVICES),
    default="auto",
    envvar="HISTOVOTE_DEVICE",
    show_envvar=True,
    help="Where models run. auto takes the GPU when it works.",
)
model_option = click.option(
    "--model",
    "ref",
    metavar="REF",
    default=DEFAULT_MODEL,
    envvar="HISTOVOTE_MODEL",
    show_envvar=True,
    help="name, name@3 or name@alias.",
)
fusion_option = click.option(
    "--fusion", type=click.Choice(FUSION_RULES), help="How members are combined.  [default: the model's rule]"
)
mpp_option = click.option("--mpp", type=float, metavar="X", help="Micrometres per pixel, in place of the file's.")
cascade_option = click.option("--cascade", is_flag=True, help="Let the cheapest member answer alone when it is sure.")
scheduler_option = click.option("--scheduler", metavar="ADDRESS", help="Spread the slides over this Dask cluster.")
format_option = click.option("--format", "form", type=click.Choice(["table", "json"]), default="table")


def _pairs(_: click.Context, option: click.Parameter, pairs: Sequence[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for pair in pairs:
        key, sign, value = (text.strip() for text in pair.partition("="))
        # A column may have no heading, which leaves it out, or any heading.
        if not (key and sign) or (option.name == "mapping" and (not value or "=" in value)):
            raise click.BadParameter(f"{pair!r} is not one {option.metavar}.")
        if found.setdefault(key.lower(), value) != value:
            raise click.BadParameter(f"{key!r} is given twice.")
    return found


def _together(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda command: reduce(lambda decorated, option: option(decorated), reversed(options), command)


grades_option: Callable[[Any], Any] = click.option(
    "--grades",
    metavar="LOWEST,...,HIGHEST",
    callback=lambda _, __, text: tuple(filter(None, map(str.strip, (text or "").split(",")))),
    help="The classes are grades, in this order. The report then has weighted kappa.",
)
reading_options = _together(
    click.option(
        "--group-by", metavar="REGEX", help="Finds each tile's slide or patient in its path: the first capture group."
    ),
    click.option(
        "--exclude",
        metavar="GLOB",
        multiple=True,
        help="Leave out the paths below DATA that match, as in '*/label/*'. Repeat it for more.",
    ),
    click.option(
        "--column",
        "columns",
        metavar="ROLE=HEADER",
        multiple=True,
        callback=_pairs,
        help="Which column holds the path, label, group, mpp, split, slide, patient or site. Repeat it for more.",
    ),
)
labelled_options = _together(
    reading_options,
    click.option(
        "--map",
        "mapping",
        metavar="DATA_CLASS=MODEL_CLASS",
        multiple=True,
        callback=_pairs,
        help="Count one of the data's classes as one of the model's, as in norm=mucosa. Repeat it for more.",
    ),
    mpp_option,
    click.option(
        "--slides",
        type=EXISTING,
        metavar="DIR",
        help="For a slide model: slides, or feature files. With train --from: slides to measure the change on.",
    ),
    click.option("--target", metavar="COLUMN", help="The column of each slide's class."),
    click.option("--survival", metavar="TIME,EVENT", help="The columns of follow-up, and of 1 for an event or 0."),
    scheduler_option,
    registry_option,
    device_option,
)
"""Those of `api.arguments.Labelled`."""
classifying_options = _together(model_option, fusion_option, mpp_option, registry_option, device_option)
scanning_options = _together(
    click.option(
        "--region",
        type=EXISTING,
        help="Read only these annotations: a GeoJSON or XML file, or a folder of them named after the slides.",
    ),
    click.option(
        "--min-tissue",
        type=click.FloatRange(0, 1),
        default=0.5,
        metavar="SHARE",
        help="How much of a slide's tile must be tissue. 0 takes glass too.",
    ),
    scheduler_option,
    click.option("--force", is_flag=True, help="Do finished slides again, from their pixels."),
)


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


preprocessing_options = _together(
    click.option(
        "--preprocess",
        type=click.Choice(["imagenet", "unit", "signed", "raw", "caffe"]),
        help="How the network's training scaled pixels. imagenet: as torchvision and timm do; unit: 0..1; "
        "signed: -1..1; raw: 0..255; caffe: BGR less ImageNet's mean, as Keras's ResNet50 and VGG16 do.",
    ),
    click.option("--mean", metavar="R,G,B", callback=_triple, help="Subtracted from pixels in 0..1 (raw: 0..255)."),
    click.option("--std", metavar="R,G,B", callback=_triple, help="What pixels are then divided by."),
    click.option("--bgr", is_flag=True, help="It takes blue first. --mean and --std are then in that order too."),
)


def pop_preprocessing(options: dict[str, Any]) -> "Preprocessing | None":
    """Take `preprocessing_options` out of a command's."""
    from histovote.registry.import_settings import PREPROCESSING

    preprocess, mean, std, bgr = map(options.pop, ("preprocess", "mean", "std", "bgr"))
    changes = {key: value for key, value in {"mean": mean, "std": std, "bgr": bgr}.items() if value}
    if bgr and not (mean or std) and preprocess in (None, "imagenet"):
        raise click.UsageError("With --bgr, give --preprocess unit, signed or raw, or --mean and --std, blue first.")
    if (mean or std) and preprocess not in (None, "unit", "raw"):
        raise click.UsageError(f"--preprocess {preprocess} has a mean and a std of its own.")
    return replace(PREPROCESSING[preprocess or "unit"], **changes) if preprocess or changes else None
