"""`histovote predict` and `histovote explain`: the commands that answer for images."""

import os
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from histovote.cli import options
from histovote.errors import InputError, UsageError
from histovote.progress import Progress

if TYPE_CHECKING:
    from histovote.model.explain import Evidence

_NEVER_CONFIDENT = (
    "This model has had too few calibration tiles to call any answer `confident`. Run `histovote calibrate` on more "
    "labelled tiles, or with a lower --coverage."
)
_NO_SCALE = "This model has no scale: each image, however large, is resized to one tile, and no mpp is used."


@click.command()
@options.paths_argument
@options.classifying_options
@click.option(
    "--format",
    "style",
    type=click.Choice(["table", "jsonl", "csv"]),
    default="table",
    help="jsonl has everything that the HTTP API gives.",
)
@click.option("--grid", is_flag=True, help="Add each window's answer.")
@options.cascade_option
def predict(paths: tuple[Path, ...], ref: str, style: str, registry: Path | None, device: Any, **asked: Any) -> None:
    """Classify images, and every image under folders.

    A file that can't be used gets an error in its own row, and the exit code is then 1.
    """
    from histovote.cli.result_lines import csv_lines, jsonl_lines, table_lines
    from histovote.registry import Registry

    files, problems = find_files(paths)
    model = Registry(registry).load(ref, device)
    results, rule = model.stream(files, **asked), model.rule(asked["fusion"])
    click.echo(f"{model.card.name}@{model.card.version} on {model.device}, {rule} rule", err=True)
    if not (trust := model.card.trust) or trust.rules[rule].threshold is None:
        click.echo(_NEVER_CONFIDENT, err=True)
    if model.card.mpp is None:
        click.echo(_NO_SCALE, err=True)

    styles = {"table": table_lines, "jsonl": jsonl_lines, "csv": csv_lines}
    header, lines_of = styles[style](model.classes, asked["grid"])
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


@click.command()
@options.paths_argument
@click.option(
    "--out",
    metavar="DIR",
    type=options.FOLDER,
    help="Write PNG overlays here, as IMAGE.CLASS.png.  [default: print the maps as JSON, an image a line]",
)
@click.option("--label", metavar="CLASS", help="The class to explain.  [default: each image's likeliest]")
@click.option("--members", is_flag=True, help="Also write each member's overlay, as IMAGE.CLASS.MEMBER.png.")
@options.classifying_options
def explain(
    paths: tuple[Path, ...], out: Path | None, members: bool, ref: str, registry: Path | None, device: Any, **asked: Any
) -> None:
    """Map where in each image the evidence for a class lies.

    A file that can't be used gets an error, the others go on, and the exit code is then 1.
    """
    from histovote.cli.result_lines import table_lines
    from histovote.model.explain import NO_MAP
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
            evidence = model.explain(file, **asked)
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
