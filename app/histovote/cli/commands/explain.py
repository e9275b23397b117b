"""`histovote explain`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

import click

from histovote.cli.options import device_option, fusion_option, model_option, mpp_option, registry_option
from histovote.errors import InputError, UsageError
from histovote.names import DeviceChoice, FusionRule

if TYPE_CHECKING:
    from histovote.model.explain.maps import Evidence


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(readable=False, path_type=Path))
@click.option(
    "--out",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write PNG overlays here, as IMAGE.CLASS.png.  [default: print the maps as JSON, an image a line]",
)
@click.option("--label", metavar="CLASS", help="The class to explain.  [default: each image's likeliest]")
@click.option("--members", is_flag=True, help="Also write each member's overlay, as IMAGE.CLASS.MEMBER.png.")
@model_option
@fusion_option
@mpp_option
@registry_option
@device_option
def explain(
    paths: tuple[Path, ...],
    out: Path | None,
    label: str | None,
    members: bool,
    ref: str,
    fusion: FusionRule | None,
    mpp: float | None,
    registry: Path | None,
    device: DeviceChoice,
) -> None:
    """Map where in each image the evidence for a class lies.

    A file that can't be used gets an error, the others go on, and the exit code is then 1.
    """
    from histovote.cli.commands.predict import find_files
    from histovote.cli.result_lines import table_lines
    from histovote.model.explain.maps import NO_MAP
    from histovote.model.results import failed
    from histovote.registry import Registry
    from histovote.runtime.streams import source_name

    if out and any(out.resolve().is_relative_to(os.path.realpath(path)) for path in paths):
        raise UsageError("bad_out", "--out must lie outside the images' folder, or overlays would be taken for tiles.")
    files, problems = find_files(paths)
    model = Registry(registry).load(ref, device)
    _, row = table_lines(model.classes, grid=False)
    failures, explained = len(problems), False
    for index, (file, place) in enumerate(zip(files, _places(files), strict=True)):
        try:
            evidence = model.explain(file, label=label, fusion=fusion, mpp=mpp)
            if out:
                _write_overlays(evidence, out / place, members)
        except InputError as error:
            failures += 1
            click.echo(row(failed(index, source_name(file), error)).encode(), err=True)
            continue
        evidence = replace(evidence, result=evidence.result.model_copy(update={"index": index}))
        if not explained:
            explained = True
            for name in (name for name, values in evidence.members.items() if values is None):
                click.echo(f"The member {name!r} can't give a map. {NO_MAP}", err=True)
        click.echo((row(evidence.result) if out else evidence.record().model_dump_json()).encode())
    if out and explained:
        click.echo(f"The maps are in {click.format_filename(out)}, each named after its image and class.", err=True)
    if failures:
        raise SystemExit(1)


def _places(files: Sequence[Path]) -> list[Path]:
    """Each file's path below the folder that they share, so that no two overlays get one name."""
    parts = [Path(os.path.abspath(file)).parts for file in files]  # noqa: PTH100 - a link keeps its own name
    levels = zip(*(each[:-1] for each in parts), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    return [Path(*each[max(1, shared) :]) for each in parts]


def _write_overlays(evidence: "Evidence", stem: Path, members: bool) -> None:
    from histovote.files import replacing
    from histovote.imaging.preview import png_bytes
    from histovote.safe_paths import file_name

    names = [name for name, values in evidence.members.items() if members and values is not None]
    # A class alone in the name would pass for the answer.
    warning = "rejected" if evidence.result.verdict == "rejected" else None
    for member in (None, *names):
        image = evidence.overlay(member)
        tags = [file_name(tag) for tag in (warning, evidence.label, member) if tag]
        path = stem.with_name(".".join([stem.name, *tags, "png"]))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as draft:
                draft.write_bytes(png_bytes(image))
        except OSError as error:
            raise InputError("unwritable", f"Can't write {click.format_filename(path)}: {error.strerror}.") from error
