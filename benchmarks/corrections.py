"""What corrections teach a model, and what they cost it elsewhere.

python -m benchmarks.corrections DATA    DATA holds `polyp`, `nct_crc`, `tcga_crc`, `lc25000_colon` and `kather2016`
"""

import argparse
import csv
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from histovote.arrays import Flags, Indices, Pixels
from histovote.data.duplicates import exact_keys
from histovote.data.labelled import read_labelled
from histovote.data.seen import were_seen
from histovote.data.tile_store import store_tiles
from histovote.heads.adaptation.adapt import Adapted, adapt_tiles
from histovote.model.members import COLOURS_KEY
from histovote.model.model import Model
from histovote.model.verdicts import Judgement
from histovote.names import DEFAULT_MODEL
from histovote.registry import Registry
from histovote.slides.readers.open import open_slide
from histovote.slides.tiling import centres, tile_slide

NCT_CLASSES = {"mus": "muscle", "norm": "mucosa", "str": "stroma"}
DRAWS = 8


@dataclass(frozen=True)
class Painted:
    """A slide after a correction."""

    done: Adapted
    after: Judgement
    untouched: Flags
    taken: float
    """The share of painted tiles that have their label."""
    followed: tuple[int, int]
    """Of the untouched tiles that adjoin an overruled one and had its answer: how many took its label, and all."""
    uncertain: float
    """The rise in the share of uncertain tiles."""
    seconds: float


class Polyp:
    def __init__(self, folder: Path, model: Model, registry: Registry) -> None:
        self.model, self.registry = model, registry
        size, mpp = model.card.tile_size, model.card.mpp
        assert mpp
        with open_slide(folder / "polyp.tif", None, mpp, 0) as slide:
            tiling = tile_slide(slide, size, mpp)
            self.tiles, self.centres, self.side = tiling.read(slice(None)), centres(tiling.boxes), tiling.boxes[0, 2]
        self.encoded = model.encode(self.tiles)
        self.before = model.judge(model.score_encoded(self.encoded))
        with (folder / "corrections.csv").open(encoding="utf-8") as file:
            self.rows = list(csv.DictReader(file))

    def was(self, name: str) -> Flags:
        return np.asarray(self.before.labels == self.model.classes.index(name))

    def paint_set(self, name: str) -> Painted:
        rows = [row for row in self.rows if row["set"] == name]
        places = [np.abs(self.centres - [int(row["x"]), int(row["y"])]).sum(1).argmin() for row in rows]
        return self.paint(np.array(places), [row["label"] for row in rows])

    def paint_three(self, seed: int) -> Painted:
        """Any tiles, with any classes."""
        rng = np.random.default_rng(seed)
        names = rng.choice([*self.model.classes, "new"], 3).tolist()
        return self.paint(rng.choice(len(self.tiles), 3, replace=False), names)

    def moved_by_strays(self, name: str, seed: int, beside: int = 0) -> float:
        """The share of a class that changes when three of its tiles, and `beside` of stroma, are called muscle.

        There is no slide. The class is taken in the polyp's right half, since the left chose the settings.
        """
        rng, tiles = np.random.default_rng(seed), self.was(name) & (self.centres[:, 0] >= np.median(self.centres[:, 0]))
        stroma = rng.choice(np.flatnonzero(self.was("stroma")), beside, replace=False)
        places = np.append(rng.choice(np.flatnonzero(tiles), 3, replace=False), stroma)
        changed, count = self.changed(self.paint(places, ["muscle"] * len(places), slide=False), tiles)
        return changed / count

    def paint(self, places: Indices, names: Sequence[str], slide: bool = True) -> Painted:
        """With no `slide`, the correction sees only the painted tiles, as from a plain folder."""
        untouched = ~np.isin(np.arange(len(self.tiles)), places)
        others, start = {key: values[untouched] for key, values in self.encoded.items()}, time.perf_counter()
        done = adapt_tiles(
            self.model, self.tiles[places], names, self.registry, "painted", untouched=others if slide else None
        )
        seconds, corrected = time.perf_counter() - start, Model.open(done.version.folder, lazy=True)
        old, after = self.before.labels, corrected.judge(corrected.score_encoded(self.encoded))
        adjoins = np.abs(self.centres[:, None] - self.centres[places]).max(2) < 1.5 * self.side
        like = adjoins & untouched[:, None] & (old[:, None] == old[places]) & (old[places] != done.labels)
        followed = int((like & (after.labels[:, None] == done.labels)).any(1).sum()), int(like.any(1).sum())
        rise = float(np.mean(after.verdicts == "uncertain") - np.mean(self.before.verdicts == "uncertain"))
        taken = float(np.mean(after.labels[places] == done.labels))
        return Painted(done, after, untouched, taken, followed, rise, seconds)

    def changed(self, painted: Painted, tiles: Flags) -> tuple[int, int]:
        """How many of these untouched tiles have another class, and how many there are."""
        tiles = tiles & painted.untouched
        return int(np.sum(painted.after.labels[tiles] != self.before.labels[tiles])), int(tiles.sum())


def tumour_kept(model: Model, done: Adapted, images: Sequence[Path]) -> tuple[int, int]:
    """How many of the model's `tumor` answers on these images the corrected one gives too, and how many there are."""
    found = [path for path, result in zip(images, model.predict(images), strict=True) if result.label == "tumor"]
    with done.version.open("cpu") as corrected:
        return sum(result.label == "tumor" for result in corrected.predict(found)), len(found)


def recoloured_tumour_kept(data: Path, polyp: Polyp, painted: Painted, scratch: Path) -> tuple[int, int]:
    """The same for LC25000's carcinoma, if each tile had a painted one's stain colour.

    It takes every second original image, since the others chose the settings.
    """
    model, tiles = polyp.model, read_labelled(data / "lc25000_colon" / "labels.csv")
    tiles = tiles.subset(np.flatnonzero(tiles.labels == tiles.classes.index("colon_aca")))
    tiles = tiles.subset(np.flatnonzero(np.unique(tiles.groups or (), return_inverse=True)[1] % 2))
    encoded = dict(model.encode(store_tiles(tiles, scratch, model.card.tile_size, model.card.mpp)[:]))
    encoded[COLOURS_KEY] = np.random.default_rng(0).choice(polyp.encoded[COLOURS_KEY][~painted.untouched], len(tiles))
    models, tumour = (model, Model.open(painted.done.version.folder, lazy=True)), model.classes.index("tumor")
    before, after = (each.judge(each.score_encoded(encoded)).labels == tumour for each in models)
    return int(np.sum(before & after)), int(before.sum())


def accuracy(model: Model, tiles: Pixels, truth: Sequence[str]) -> float:
    return float(np.mean(np.array(model.classes)[model.judge(model.score(tiles)).labels] == truth))


def teach_muscle(data: Path, model: Model, registry: Registry, scratch: Path) -> list[tuple[float, ...]]:
    """For each half of NCT-CRC that teaches: accuracy on the other, then on Kather tiles, before and after.

    The Kather tiles are those that the model has not seen. `muscle` is wrong there, though their stroma includes it.
    """
    nct, kather = read_labelled(data / "nct_crc"), read_labelled(data / "kather2016")
    new, old = (store_tiles(each, scratch, model.card.tile_size, model.card.mpp)[:] for each in (nct, kather))
    unseen = np.flatnonzero(~were_seen(model.folder, exact_keys(old)))
    names, rows = [NCT_CLASSES[nct.classes[label]] for label in nct.labels], []
    for half in (0, 1):
        tests = (
            (new[1 - half :: 2], names[1 - half :: 2]),
            (old[unseen], [kather.classes[n] for n in kather.labels[unseen]]),
        )
        with adapt_tiles(model, new[half::2], names[half::2], registry, "muscle").version.open("cpu") as taught:
            rows.append(tuple(accuracy(each, *test) for test in tests for each in (model, taught)))
    return rows


def report(data: Path, model: Model, registry: Registry, scratch: Path) -> None:
    def of(counts: tuple[int, int]) -> str:
        return f"{counts[0]} of {counts[1]} ({counts[0] / max(counts[1], 1):.1%})"

    polyp = Polyp(data / "polyp", model, registry)
    sets = {name: polyp.paint_set(name) for name in ("mucus_and_muscle", "adenoma", "no_tumour")}
    sure = polyp.was("mucosa") & (polyp.before.verdicts == "confident")
    lc25000 = sorted((data / "lc25000_colon" / "colon_aca").iterdir())
    cohorts = {"TCGA": sorted((data / "tcga_crc").rglob("*.jp*g")), "LC25000": lc25000}
    kept = (f"{name} {of(tumour_kept(model, sets['no_tumour'].done, images))}" for name, images in cohorts.items())
    harm = [
        f"confident mucosa that changes: {of(polyp.changed(sets['mucus_and_muscle'], sure))}",
        f"lympho that changes: {of(polyp.changed(sets['adenoma'], polyp.was('lympho')))}",
        f"tumor answers that stay: {', '.join(kept)}",
    ]
    print(f"{model.card.name}@{model.card.version}, on a polyp of {len(polyp.tiles)} tiles\n")
    print("| Labels | Elsewhere | Uncertain, points | Painted tiles learnt | Like neighbours that follow |")
    print("| --- | --- | --- | --- | --- |")
    for (name, each), text in zip(sets.items(), harm, strict=True):
        print(f"| {name} | {text} | {100 * each.uncertain:+.1f} | {each.taken:.0%} | {of(each.followed)} |")
    threes = [polyp.paint_three(seed) for seed in range(DRAWS)]
    worst, taken = max((each.uncertain for each in threes), key=abs), np.mean([each.taken for each in threes])
    print(f"| three tiles, {DRAWS} draws | | {100 * worst:+.1f} at worst | {taken:.0%} | |\n")
    recoloured = recoloured_tumour_kept(data, polyp, sets["no_tumour"], scratch)
    print(f"After no_tumour, tumor answers that stay on LC25000 in the polyp's stain colour: {of(recoloured)}")
    for beside in (0, 12):
        moved = [polyp.moved_by_strays(name, seed, beside) for name in ("lympho", "mucosa") for seed in range(DRAWS)]
        shares = f"{np.mean(moved):.1%} of their class changes, and {max(moved):.1%} at worst"
        print(f"No slide, three stray labels beside {beside} others: {shares}")
    for row in teach_muscle(data, model, registry, scratch):
        print("Taught muscle: NCT-CRC's other half {:.1%} to {:.1%}; Kather 2016 {:.1%} to {:.1%}".format(*row))
    print(f"A correction takes {np.median([each.seconds for each in sets.values()]):.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        registry = Registry(Path(scratch) / "registry")
        with registry.load(arguments.model, "cpu") as model:
            report(arguments.data, model, registry, Path(scratch))


if __name__ == "__main__":
    main()
