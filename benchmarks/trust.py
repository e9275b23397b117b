"""How far a model can be trusted: coverage, calibration, the cascade, the scale check, rejection, and their cost.

    python -m benchmarks.trust DATA [--model REF] [--other-lab FOLDER]... [--tiles N]

DATA is labelled tiles like the model's own: those that it was trained or calibrated on are left out. Each --other-lab
is a folder of H&E images at the model's scale, which should pass. The pictures that should not pass are scikit-image's.
"""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path

import click
import numpy as np
import skimage.data
from PIL import Image, ImageFilter

from benchmarks.measure import labelled_tiles, median_seconds, processor, table
from histovote.arrays import Indices, Pixels
from histovote.cli.options import model_option, registry_option
from histovote.data.duplicates import exact_keys
from histovote.data.seen import were_seen
from histovote.evaluation import metrics
from histovote.evaluation.metrics import Bootstrap
from histovote.imaging.files import find_images
from histovote.imaging.resample import resize
from histovote.model.image_stats import image_stats
from histovote.model.members import served_precisions
from histovote.model.model import Model
from histovote.model.ood import probe_scores, read_probes, reject
from histovote.names import FUSION_RULES
from histovote.registry import Registry

PICTURES = {
    "Colour photographs": ["astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg"],
    "Grey photographs": ["brick.png", "camera.png", "coins.png", "grass.png", "gravel.png"],
    "Immunohistochemistry": ["ihc.png"],
    "Fundus": ["retina.jpg"],
    "Documents": ["page.png", "text.png"],
}
CROPS = 100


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
    """Each picture with a tile's own pixels, ordered from dark to light: only texture can give it away."""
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


def at_scale(tiles: Pixels, labels: Indices, factor: float) -> list[Pixels]:
    """Tiles at `factor` times their mpp: each one's centre enlarged, or a mosaic of its class reduced."""
    side, rng = tiles.shape[1], np.random.default_rng(0)
    if factor <= 1:
        start = round(side * (1 - factor) / 2)
        return [
            resize(np.ascontiguousarray(tile[start : side - start, start : side - start]), side, side) for tile in tiles
        ]
    grids = (rng.choice(np.flatnonzero(labels == label), (int(factor), int(factor))) for label in labels)
    return [resize(np.vstack([np.hstack(list(tiles[row])) for row in grid]), side, side) for grid in grids]


def scale_row(model: Model, name: str, images: Sequence[Pixels] | Sequence[Path], labels: Indices | None) -> list[str]:
    """Stating the model's own mpp gives the same answers as assuming it, but for the scale check."""
    unchecked, checked = (model.predict(images, mpp=mpp) for mpp in (model.card.mpp, None))
    confident = [np.array([result.verdict == "confident" for result in results]) for results in (unchecked, checked)]
    row = [name, f"{len(images):,}", *(f"{flags.mean():.1%}" for flags in confident)]
    if labels is None:
        return [*row, "", ""]
    wrong = np.array([result.label != model.classes[label] for result, label in zip(checked, labels, strict=True)])
    return [*row, *(f"{(flags & wrong).mean():.1%}" for flags in confident)]


def cost_rows(model: Model, tiles: Pixels) -> Iterator[list[str]]:
    rejection = model.card.trust and model.card.trust.rejection
    if not rejection:
        return
    weights = read_probes(model.folder / rejection.probes.file) if rejection.probes else {}

    def microseconds(batch: Pixels) -> float:
        features = {member: model.engine.run(batch, [member])[0]["features"] for member in weights}

        def test() -> object:
            return reject(image_stats(batch), probe_scores(weights, features) if weights else None, rejection)

        return median_seconds(test, 0.3) / len(batch) * 1e6

    yield from ([str(count), f"{microseconds(tiles[:count]):.0f}"] for count in (1, 8, 32))


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@model_option
@registry_option
@click.option("--other-lab", "labs", multiple=True, type=click.Path(exists=True, path_type=Path))
@click.option("--tiles", "most", default=400, help="The most tiles of DATA to measure on.")
def main(data: Path, ref: str, registry: Path | None, labs: Sequence[Path], most: int) -> None:
    model = Registry(registry).load(ref, "cpu")
    tiles, labels, _ = labelled_tiles(data, model.card, most=10_000)
    unseen = np.flatnonzero(~were_seen(model.folder, exact_keys(tiles)))[:most]
    tiles, labels = tiles[unseen], labels[unseen]
    precisions = ", ".join(served_precisions(model.card, model.device))
    print(f"{model.card.name}@{model.card.version} ({precisions}), {processor()}\n")
    print(f"{len(tiles):,} unseen tiles\n")
    header = ["Rule", "Accuracy", "Coverage", "Confident", "Right when confident", "Rejected", "ECE", "First alone"]
    print(table(header, answer_rows(model, tiles, labels)), end="\n\n")

    if model.card.mpp:
        marked = ~image_stats(tiles).blank
        sample, classes = tiles[marked][: 2 * CROPS], labels[marked][: 2 * CROPS]
        rows = [scale_row(model, f"{f:g} x its mpp", at_scale(sample, classes, f), classes) for f in (1, 0.5, 2, 4)]
        rows += [scale_row(model, lab.name, find_images(lab), None) for lab in labs]
        header = ["Images", "Count", "Confident, unchecked", "Checked", "Confident and wrong, unchecked", "Checked"]
        print(table(header, rows), end="\n\n")

    tissue = tiles[image_stats(tiles).marks > 0.3][:CROPS]
    foreign = {name: crops(files, model.card.tile_size) for name, files in PICTURES.items()}
    sets = [*foreign.items(), *spoilt(tissue)]
    sets += [("Colour photographs, in a tile's colours", in_these_colours(foreign["Colour photographs"], tissue))]
    sets += [("Should pass: tissue, faded to 35%", list((245 + 0.35 * (tissue - 245.0)).astype(np.uint8)))]
    rows = [rejection_row(model, name, images) for name, images in sets]
    rows += [rejection_row(model, f"Should pass: {lab.name}", find_images(lab)) for lab in labs]
    print(table(["Images", "Count", "Rejected", "With the cascade"], rows), end="\n\n")

    print(table(["Tiles a call", "Rejection, µs a tile"], cost_rows(model, tiles)))


if __name__ == "__main__":
    main()
