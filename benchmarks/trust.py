"""How far a model can be trusted: coverage, calibration, rejection, the cascade, and what they cost.

    python -m benchmarks.trust DATA [--model REF] [--other-lab FOLDER]... [--awkward FOLDER]

DATA is labelled tiles like the model's own: those that it was trained or calibrated on are left out. Each --other-lab
is a folder of H&E images, which should pass. The pictures that should not pass are scikit-image's. --awkward is a
folder of one tile saved in many ways, with an expected.csv of `file,expected`.
"""

import csv
import io
from collections.abc import Iterator, Sequence
from pathlib import Path

import click
import numpy as np
import skimage.data
from PIL import Image, ImageFilter
from pydantic_core import to_json

from benchmarks.measure import labelled_tiles, median_seconds, processor, table
from histovote.arrays import Indices, Pixels
from histovote.cli.options import model_option, registry_option
from histovote.data.duplicates.hashes import were_seen
from histovote.data.duplicates.search import exact_keys
from histovote.evaluation import metrics
from histovote.evaluation.intervals import Bootstrap
from histovote.imaging.files import find_images
from histovote.model.members import served_precisions
from histovote.model.model import Model
from histovote.model.ood.image_stats import image_stats
from histovote.model.ood.rejection import probe_scores, read_probes, reject
from histovote.model.results import Result
from histovote.names import FUSION_RULES
from histovote.registry import Registry
from histovote.runtime.jobs import PreparedImage

PICTURES = {
    "Colour photographs": ["astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg"],
    "Grey photographs": ["brick.png", "camera.png", "coins.png", "grass.png", "gravel.png"],
    "Immunohistochemistry": ["ihc.png"],
    "Fundus": ["retina.jpg"],
    "Documents": ["page.png", "text.png"],
}
CROPS = 200


def answer_rows(model: Model, tiles: Pixels, labels: Indices) -> Iterator[list[str]]:
    bootstrap = Bootstrap(np.arange(len(labels)))
    for cascade in (False, True):
        scores = model.score(tiles, cascade)
        for rule in [model.card.fusion] if cascade else FUSION_RULES:
            judged = model.judge(scores, rule)
            measured = metrics.compute_metrics(model.classes, labels, judged.probabilities, judged.labels, bootstrap)
            right, confident = judged.labels == labels, judged.verdicts == "confident"
            covered = np.nan if judged.plausible is None else judged.plausible[np.arange(len(labels)), labels].mean()
            shares = [right.mean(), covered, confident.mean(), right[confident].mean()]
            shares += [(judged.verdicts == "rejected").mean(), measured.ece.value]
            name = f"{rule}, cascade" if cascade else rule
            yield [name, *(f"{share:.1%}" for share in shares), f"{scores.alone.mean():.1%}" if cascade else ""]


def crops(names: Sequence[str], side: int) -> list[Pixels]:
    """Seeded crops at full resolution, of one to one and a half tiles a side."""
    rng = np.random.default_rng(0)
    pictures = [np.asarray(Image.open(Path(skimage.data.data_dir) / name).convert("RGB")) for name in names]
    found = []
    for number in range(CROPS):
        picture = pictures[number % len(pictures)]
        size = min(int(side * rng.choice([1, 1.5])), *picture.shape[:2])
        top, left = (rng.integers(length - size + 1) for length in picture.shape[:2])
        found.append(picture[top : top + size, left : left + size])
    return found


def spoilt(tissue: Pixels) -> Iterator[tuple[str, Sequence[Pixels]]]:
    """Real tiles, spoilt in ways that leave nothing to classify."""
    rng = np.random.default_rng(0)
    images = [Image.fromarray(tile) for tile in tissue]
    yield "Tissue, turned grey", [np.asarray(image.convert("L").convert("RGB")) for image in images]
    for sigma in (3, 8):
        blurred = [_through_jpeg(image.filter(ImageFilter.GaussianBlur(sigma))) for image in images]
        yield f"Tissue, blurred by {sigma} px, as JPEG", blurred
    yield "Tissue, its pixels shuffled", [rng.permutation(tile.reshape(-1, 3)).reshape(tile.shape) for tile in tissue]
    yield "Uniform noise", list(rng.integers(0, 256, tissue.shape, np.uint8))


def in_these_colours(pictures: Sequence[Pixels], tissue: Pixels) -> list[Pixels]:
    """Each picture with a tile's own pixels, dealt out from dark to light: only texture can give it away."""
    painted = []
    for picture, tile in zip(pictures, tissue, strict=False):
        colours, shades = tile.reshape(-1, 3), picture.sum(2)
        ramp = np.stack([np.sort(channel) for channel in colours.T], axis=1)
        share = (shades - shades.min()) / max(1, np.ptp(shades))
        painted.append(ramp[(len(ramp) * (0.02 + 0.96 * share)).astype(int)])
    return painted


def _through_jpeg(image: Image.Image) -> Pixels:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=90)
    return np.asarray(Image.open(buffer))


def rejection_row(model: Model, name: str, images: Sequence[Pixels] | Sequence[Path]) -> list[str]:
    shares = [np.mean([r.verdict == "rejected" for r in model.stream(images, cascade=on)]) for on in (False, True)]
    return [name, f"{len(images):,}", *(f"{share:.1%}" for share in shares)]


def unexpected(model: Model, folder: Path) -> tuple[int, list[str]]:
    """How many awkward files there are, and which do not give their expected result."""
    with (folder / "expected.csv").open(newline="") as file:
        expected = {row["file"]: row["expected"] for row in csv.DictReader(file)}
    results = dict(zip(expected, model.predict([folder / name for name in expected]), strict=True))

    def same(result: Result, name: str) -> bool:
        wanted = results[name].probabilities or {}
        found = result.probabilities or {}
        return bool(found) and all(abs(found[key] - value) < 1e-3 for key, value in wanted.items())

    def holds(result: Result, kind: str) -> bool:
        label = result.label is not None and result.label == results["reference.png"].label
        return {
            "same": same(result, "reference.png"),
            "white": same(result, "on-white.png"),
            "label": label and result.scale is not None and result.scale.windows == 1,
            "label-or-error": label or result.error is not None,
            "no-label": result.error is not None or result.verdict == "rejected",
            "error": result.error is not None,
        }[kind]

    return len(expected), [name for name, kind in expected.items() if not holds(results[name], kind)]


def cost_rows(model: Model, tiles: Pixels) -> Iterator[list[str]]:
    rejection = model.card.trust and model.card.trust.rejection
    if not rejection:
        return
    weights = read_probes(model.folder / rejection.probes.file) if rejection.probes else {}
    for batch in (tiles[:1], tiles[:8], tiles[:64]):
        features = {member: model.engine.run(batch, [member])[0]["features"] for member in weights}
        images = [PreparedImage(number, "tile.png", model.prepare(tile)) for number, tile in enumerate(batch)]
        scores = model.score(batch)
        results = model.result_builder()(images, scores)
        steps = [
            lambda: reject(image_stats(batch), probe_scores(weights, features) if weights else None, rejection),  # noqa: B023
            lambda: model.result_builder()(images, scores),  # noqa: B023
            lambda: to_json(results),  # noqa: B023
        ]
        yield [str(len(batch)), *(f"{median_seconds(step, 0.3) / len(batch) * 1e6:.0f}" for step in steps)]


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@model_option
@registry_option
@click.option("--other-lab", "labs", multiple=True, type=click.Path(exists=True, path_type=Path))
@click.option("--awkward", type=click.Path(exists=True, path_type=Path))
def main(data: Path, ref: str, registry: Path | None, labs: Sequence[Path], awkward: Path | None) -> None:
    model = Registry(registry).load(ref, "cpu")
    tiles, labels, _ = labelled_tiles(data, model.card, most=10_000)
    unseen = ~were_seen(model.folder, exact_keys(tiles))
    tiles, labels = tiles[unseen], labels[unseen]
    precisions = ", ".join(served_precisions(model.card, model.device))
    print(f"{model.card.name}@{model.card.version} ({precisions}), {processor()}\n")
    print(f"{len(tiles):,} unseen tiles\n")
    header = ["Rule", "Accuracy", "Coverage", "Confident", "Right when confident", "Rejected", "ECE", "First alone"]
    print(table(header, answer_rows(model, tiles, labels)), end="\n\n")

    tissue = tiles[image_stats(tiles).marks > 0.3][:CROPS]
    foreign = {name: crops(files, model.card.tile_size) for name, files in PICTURES.items()}
    sets = [*foreign.items(), ("All of those", [crop for found in foreign.values() for crop in found]), *spoilt(tissue)]
    sets += [("Colour photographs, in a tile's colours", in_these_colours(foreign["Colour photographs"], tissue))]
    rows = [rejection_row(model, name, images) for name, images in sets]
    rows += [rejection_row(model, f"H&E, which should pass: {lab.name}", find_images(lab)) for lab in labs]
    print(table(["Images", "Count", "Rejected", "With the cascade"], rows), end="\n\n")

    print(table(["Tiles a call", "Rejection, µs a tile", "Results", "JSON"], cost_rows(model, tiles)), end="\n\n")
    size = sum((model.folder / name).stat().st_size for name in (model.card.trust.files if model.card.trust else []))
    print(f"The probes take {size / 1000:,.0f} kB.")
    if awkward:
        count, wrong = unexpected(model, awkward)
        print(f"{count - len(wrong)} of {count} awkward files give their expected result.", *wrong)


if __name__ == "__main__":
    main()
