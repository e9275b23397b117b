"""The data and the figures of docs/kather-crc.md that `histovote train` does not give itself.

    python -m benchmarks.kather_crc cohorts DATA        writes cohorts/*.csv: the halves that chose no setting
    python -m benchmarks.kather_crc stress DATA [--model REF]

DATA holds kather2016, nct_crc, tcga_crc and lc25000_colon. `stress` shows the model its unseen Kather tiles at other
magnifications with no scale stated, and half covered by glass.
"""

import argparse
import csv
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import histovote
from benchmarks import lc25000
from benchmarks.measure import table
from histovote.arrays import Indices, Pixels
from histovote.data.duplicates import exact_keys
from histovote.data.labelled import LabelledTiles, read_labelled
from histovote.data.seen import were_seen
from histovote.imaging.decode import read_image
from histovote.imaging.resample import resize
from histovote.names import DEFAULT_MODEL

_SIDE = 150
_PLACE = re.compile(r"_(CRC.*)_Row_(\d+)_Col_(\d+)")


def write_cohorts(data: Path, out: Path) -> None:
    """Every second tile of each class of NCT-CRC and TCGA, by name, and every second original of LC25000."""
    sets = {"lc25000": lc25000.halves(data)[1]}
    for name, group_by in (("nct_crc", None), ("tcga_crc", r"TCGA-..-....")):
        tiles = read_labelled(data.resolve() / name, group_by)
        by_name = np.argsort([path.name for path in tiles.paths])
        sets[name] = tiles.subset(np.concatenate([by_name[tiles.labels[by_name] == c][1::2] for c in {*tiles.labels}]))
    out.mkdir(exist_ok=True)
    for name, tiles in sets.items():
        labels = [tiles.classes[label] for label in tiles.labels]
        rows = zip(tiles.paths, labels, tiles.groups or [""] * len(tiles), strict=True)
        with (out / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("path", "label", "group"), *rows])


def field(tiles: Pixels) -> Pixels:
    """A square of tiles, row by row, reduced to one tile."""
    count = round(len(tiles) ** 0.5)
    return resize(np.vstack([np.hstack(row) for row in np.split(tiles, count)]), _SIDE, _SIDE)


def neighbours(data: LabelledTiles) -> Indices:
    """`[n,4]`: the squares of four tiles that lie side by side on a slide."""
    found = [_PLACE.search(path.name) for path in data.paths]
    places = {(data.labels[n], at[1], int(at[2]), int(at[3])): n for n, at in enumerate(found) if at}
    steps = [(down, across) for down in (0, _SIDE) for across in (0, _SIDE)]
    squares = [[places.get((*image, row + y, col + x)) for y, x in steps] for *image, row, col in places]
    return np.array([square for square in squares if None not in square])


def cases(data: LabelledTiles, tiles: Pixels, unseen: Indices) -> Iterator[tuple[str, list[Pixels], Indices]]:
    random, labels, slides = np.random.default_rng(0), data.labels, np.array(data.groups)
    fat, glass = data.classes.index("adipose"), data.classes.index("empty")
    tissue = unseen[labels[unseen] != glass]
    yield "20x", list(tiles[tissue]), labels[tissue]
    yield "40x", [resize(tile[37:112, 37:112], _SIDE, _SIDE) for tile in tiles[tissue]], labels[tissue]
    alike = [unseen[(labels[unseen] == labels[row]) & (slides[unseen] == slides[row])] for row in tissue]
    for name, count in (("10x", 4), ("5x", 16)):
        yield f"{name}, mosaics", [field(tiles[random.choice(rows, count)]) for rows in alike], labels[tissue]
    squares = neighbours(data)
    yield "10x, real fields with training tiles", [field(tiles[each]) for each in squares], labels[squares[:, 0]]
    solid = tissue[labels[tissue] != fat]
    down, across = np.indices((_SIDE, _SIDE, 1))[:2]
    blank = tiles[random.choice(unseen[labels[unseen] == glass], len(solid))]
    yield "Half glass", list(np.where(down + across / 3 > 100, blank, tiles[solid])), labels[solid]
    yield "Fat", list(tiles[tissue[labels[tissue] == fat]]), labels[tissue[labels[tissue] == fat]]


def stress(folder: Path, ref: str) -> str:
    data = read_labelled(folder / "kather2016", r"CRC-Prim-HE-(\d\d)")
    tiles, rows = np.stack([read_image(path).pixels for path in data.paths]), []
    with histovote.load(ref) as model:
        for name, images, labels in cases(data, tiles, np.flatnonzero(~were_seen(model.folder, exact_keys(tiles)))):
            results = model.predict(images)
            found = np.array([str(result.label) for result in results])
            confident = np.array([result.verdict == "confident" for result in results])
            right = found == np.array(data.classes)[labels]
            shares = right, confident, confident & ~right, found == "adipose"
            rows.append([name, str(len(labels)), *(f"{share.mean():.1%}" for share in shares)])
    return table(["Tiles", "Count", "Right", "`confident`", "`confident` and wrong", "Called `adipose`"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["cohorts", "stress"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    options = parser.parse_args()
    if options.what == "cohorts":
        write_cohorts(options.data, Path("cohorts"))
    else:
        print(stress(options.data, options.model))


if __name__ == "__main__":
    main()
