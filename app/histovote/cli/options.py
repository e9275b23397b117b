"""Options that several commands share."""

from pathlib import Path

import click

from histovote.names import DEFAULT_MODEL, DEVICES, FUSION_RULES

registry_option = click.option(
    "--registry",
    type=click.Path(file_okay=False, path_type=Path),
    envvar="HISTOVOTE_REGISTRY",
    show_envvar=True,
    help="The registry folder.  [default: the user's data folder]",
)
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
group_by_option = click.option(
    "--group-by", metavar="REGEX", help="Finds each tile's slide or patient in its path: the first capture group."
)
