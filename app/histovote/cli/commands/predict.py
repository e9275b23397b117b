"""`histovote predict`."""

from collections.abc import Sequence
from pathlib import Path

import click

from histovote.cli.options import (
    cascade_option,
    device_option,
    fusion_option,
    model_option,
    mpp_option,
    registry_option,
)
from histovote.errors import InputError
from histovote.names import DeviceChoice, FusionRule

_NEVER_CONFIDENT = (
    "This model has had too few calibration tiles to call any answer `confident`. Run `histovote calibrate` on more "
    "labelled tiles, or with a lower --coverage."
)
_NO_SCALE = "This model has no scale: each image, however large, is resized to one tile, and no mpp is used."


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(readable=False, path_type=Path))
@model_option
@fusion_option
@mpp_option
@click.option(
    "--format",
    "style",
    type=click.Choice(["table", "jsonl", "csv"]),
    default="table",
    help="jsonl has everything that the HTTP API gives.",
)
@click.option("--grid", is_flag=True, help="Add each window's answer.")
@cascade_option
@registry_option
@device_option
def predict(
    paths: tuple[Path, ...],
    ref: str,
    fusion: FusionRule | None,
    mpp: float | None,
    style: str,
    grid: bool,
    cascade: bool,
    registry: Path | None,
    device: DeviceChoice,
) -> None:
    """Classify images, and every image under folders.

    A file that can't be used gets an error in its own row, and the exit code is then 1.
    """
    import sys
    from collections import Counter

    from histovote.cli.result_lines import csv_lines, jsonl_lines, table_lines
    from histovote.progress import Progress
    from histovote.registry import Registry

    files, problems = find_files(paths)
    model = Registry(registry).load(ref, device)
    results = model.stream(files, fusion=fusion, mpp=mpp, cascade=cascade, grid=grid)
    click.echo(f"{model.card.name}@{model.card.version} on {model.device}, {model.rule(fusion)} rule", err=True)
    if not (trust := model.card.trust) or trust.rules[model.rule(fusion)].threshold is None:
        click.echo(_NEVER_CONFIDENT, err=True)
    if model.card.mpp is None:
        click.echo(_NO_SCALE, err=True)

    header, lines_of = {"table": table_lines, "jsonl": jsonl_lines, "csv": csv_lines}[style](model.classes, grid)
    counts: Counter[str] = Counter()
    assumed: Counter[float | None] = Counter()
    if header:
        click.echo(header.encode())
    # On a terminal the rows themselves show progress.
    with Progress(quiet=sys.stdout.isatty()) as progress:
        advance = progress.step("Classifying", len(files), unit="images")
        for result in results:
            counts[result.verdict or "failed"] += 1
            if result.scale and result.scale.source == "assumed":
                assumed[result.scale.mpp] += 1
            click.echo(lines_of(result).encode())
            advance(1)
    for scale, count in assumed.items():
        images = "1 image states" if count == 1 else f"{count:,} images state"
        click.echo(f"{images} no scale, so {scale:g} mpp was assumed. If that is wrong, give --mpp.", err=True)
    if len(files) > 1:
        click.echo(", ".join(f"{count:,} {verdict}" for verdict, count in counts.most_common()), err=True)
    if problems or counts["failed"]:
        raise SystemExit(1)


def find_files(paths: Sequence[Path]) -> tuple[list[Path], list[str]]:
    """The files to classify, and what was wrong with folders, which is printed too. Exits if there are no files.

    A missing file is left for its own row to report.
    """
    import os

    from histovote.imaging.files import find_images

    files, problems = [], []
    for path in paths:
        try:
            # Path.is_dir raises for a name that is too long, or in a closed folder.
            found = find_images(path) if os.path.isdir(path) else [path]  # noqa: PTH112
        except InputError as error:
            problems.append(error.message)
            continue
        if not found:
            problems.append(f"There are no images under {click.format_filename(path)}.")
        files += found
    for problem in problems:
        click.echo(f"Error: {problem}", err=True)
    if not files:
        raise SystemExit(1)
    return files, problems
