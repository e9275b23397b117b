"""Slide models: accuracy on a paper's splits, small foci, shuffled labels, speed and size.

    python -m benchmarks.slide_models TCGA_BAGS [--only PART...] [--torch PYTHON] [--peer-folds N] [--slides N]

TCGA_BAGS holds lung and breast as NAME.npz (a bag for each slide), NAME.csv (the clinical table) and NAME.splits.csv,
from Chen et al., HIPT, CVPR 2022. --torch is a Python with PyTorch, for the peer in `gated_attention.py`. The part
`size` writes 20 MB for each slide, so 10 GB in all.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import histovote
from benchmarks.measure import processor
from histovote.arrays import Flags, Floats, Indices

PARTS = ("subtype", "unpaired", "survival", "sites", "shuffled", "focus", "speed", "size")
COHORTS = ("lung", "breast")


class Cohort:
    def __init__(self, source: Path, name: str, work: Path) -> None:
        self.table = pd.read_csv(source / f"{name}.csv", dtype={"site": str})
        self.splits = pd.read_csv(source / f"{name}.splits.csv").set_index("slide").loc[self.table.slide]
        self.bags = {slide: rows.astype(np.float32) for slide, rows in np.load(source / f"{name}.npz").items()}
        self.folder = write_bags(work / name, self.bags)


def write_bags(folder: Path, bags: Mapping[str, Any]) -> Path:
    folder.mkdir(exist_ok=True)
    for name, rows in bags.items():
        with h5py.File(folder / f"{name}.h5", "w") as file:
            file["features"] = rows
    return folder


def subtype(cohort: Cohort) -> str:
    """Scored by slide, as in the paper. Its splits put some patients on both sides, and such patients don't train."""
    return _on_splits(cohort, ["site"])


def unpaired(cohort: Cohort) -> str:
    """With no column of patients: each slide is a case, and the splits are just the paper's."""
    return _on_splits(cohort, ["site", "patient"])


def _on_splits(cohort: Cohort, dropped: list[str]) -> str:
    aucs = []
    for split in range(10):
        table = cohort.table.drop(columns=dropped).assign(split=cohort.splits[f"subtype{split}"].to_numpy())
        model = histovote.train(table, slides=cohort.folder, target="subtype").model
        tested, positive = table[table.split == "test"], model.card.classes[1]
        scores = [model.predict(cohort.bags[slide]).probabilities[positive] for slide in tested.slide]
        aucs.append(roc_auc_score(tested.subtype == positive, scores))
    return f"AUC {np.mean(aucs):.4f}, deviation {np.std(aucs, ddof=1):.3f} over ten splits"


def survival(cohort: Cohort) -> float:
    table = cohort.table.drop(columns="site").assign(fold=cohort.splits.survival_fold.to_numpy()).dropna(subset="fold")
    parts = (table.assign(split=np.where(table.fold == fold, "test", "train")) for fold in range(5))
    done = (histovote.train(each, slides=cohort.folder, survival="months,died") for each in parts)
    return float(np.mean([each.metrics["c_index"] for each in done]))


def sites(cohort: Cohort) -> str:
    tests = histovote.train(cohort.table, slides=cohort.folder, target="subtype", folds=5).metrics["tests"]
    return ", ".join(f"AUC {test['auc']:.3f} with {test['split']}" for test in tests)


def shuffled(cohort: Cohort) -> str:
    table, aucs = cohort.table.drop(columns="site").drop_duplicates("patient"), []
    for seed in range(5):
        mixed = table.assign(subtype=np.random.default_rng(seed).permutation(table.subtype.to_numpy()))
        aucs.append(histovote.train(mixed, slides=cohort.folder, target="subtype", folds=5).metrics["auc"])
    return f"AUC {np.mean(aucs):.3f}, from {min(aucs):.3f} to {max(aucs):.3f} in five shuffles"


def made_rows(lung: Cohort, breast: Cohort, random: np.random.Generator) -> Iterator[tuple[str, Floats, Floats]]:
    """Each kind's name, its ordinary rows and its positive ones."""
    noise, shift = random.standard_normal((150_000, 192), np.float32), random.standard_normal(192, np.float32)
    yield "noise, moved 4 deviations", noise[2000:], noise[:2000] + 4 * shift / np.linalg.norm(shift)
    rows = {name: np.concatenate([lung.bags[s] for s in own.slide]) for name, own in lung.table.groupby("subtype")}
    every = np.concatenate([*rows.values()])
    yield "breast among lung", every, np.concatenate([*breast.bags.values()])
    yield "LUSC among LUAD", rows["LUAD"], rows["LUSC"]
    near = every[np.argsort(np.square(every - random.choice(every)).sum(1))]
    yield "one lung pattern among the others", near[2000:], near[:800]


def focus(lung: Cohort, breast: Cohort, work: Path, torch: str | None) -> Iterator[str]:
    """200 bags of 200 rows train, and 400 test. Half have 2 positive rows."""
    random, labels = np.random.default_rng(2027), np.arange(600) % 2
    for name, usual, positive in made_rows(lung, breast, random):
        bags = usual[random.integers(len(usual), size=(600, 200))]
        bags[1::2, :2] = positive[random.integers(len(positive), size=(300, 2))]
        folder = write_bags(work / "focus", {f"bag{number}": bag for number, bag in enumerate(bags[:200])})
        table = pd.DataFrame({"slide": [f"bag{number}" for number in range(200)], "label": labels[:200]})
        model = histovote.train(table, slides=folder, target="label").model
        line = f"AUC {roc_auc_score(labels[200:], [model.predict(bag).probabilities['1'] for bag in bags[200:]]):.3f}"
        if torch:
            scores, _ = peer(torch, list(bags), labels, np.arange(600)[None] >= 200, work)
            line += f"; gated attention {roc_auc_score(labels[200:], scores[200:]):.3f}"
        yield f"{name}: {line}"


def peer(torch: str, bags: Sequence[Floats], labels: Indices, tested: Flags, work: Path) -> tuple[Floats, float]:
    np.savez(work / "bags.npz", rows=np.concatenate(bags), sizes=[*map(len, bags)], labels=labels, tested=tested)
    script = Path(__file__).with_name("gated_attention.py")
    subprocess.run([torch, script, work / "bags.npz", work / "peer.npz"], check=True)
    done = np.load(work / "peer.npz")
    return done["scores"], float(done["seconds"])


def command(work: Path, *words: object) -> float:
    """The seconds of a whole command, from the start of Python."""
    started, program = time.perf_counter(), "from histovote.cli.main import main; main()"
    arguments = [sys.executable, "-c", program, *map(str, words), "--registry", str(work / "registry")]
    subprocess.run(arguments, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def speed(lung: Cohort, work: Path, torch: str | None, folds: int) -> str:
    """Our command also fits the model that it publishes. The peer's time has no start-up and no reading of files."""
    lung.table.drop(columns="site").to_csv(table := work / "lung.csv", index=False)
    options = "--slides", lung.folder, "--target", "subtype", "--name", "lung", "--out", work / "report"
    line = f"{(ours := command(work, 'train', table, *options)):.1f} s for five folds of lung"
    if torch:
        patients = pd.read_csv(work / "report/predictions.csv")
        slides = lung.table.groupby("patient").slide.agg(list)
        bags = [np.concatenate([lung.bags[slide] for slide in slides[patient]]) for patient in patients.patient]
        tested = patients.fold.to_numpy() == np.arange(1, folds + 1)[:, None]
        theirs = peer(torch, bags, pd.factorize(patients.truth)[0], tested, work)[1] * 5 / folds
        line += f"; gated attention {theirs:.0f} s (timed on {folds} of them): {theirs / ours:.1f} times as long"
    return line


def size(work: Path, slides: int) -> str:
    """Half the slides have a focus of 20 tiles. The files are float16, as STAMP's are."""
    random, names = np.random.default_rng(0), [f"slide{number}" for number in range(slides)]
    rows, sign = random.standard_normal((50_000, 1024), np.float32).astype(np.float16), random.standard_normal(1024) / 2
    for number, name in enumerate(names):
        bag = rows[random.integers(len(rows), size=10_000)]
        bag[random.integers(len(bag), size=20 * (number % 2))] += sign
        folder = write_bags(work / "large", {name: bag})
    pd.DataFrame({"slide": names, "label": np.arange(slides) % 2}).to_csv(table := work / "large.csv", index=False)
    seconds = command(work, "train", table, "--slides", folder, "--target", "label", "--name", "large")
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6
    model = histovote.load("large", work / "registry")
    histovote.scan(folder / "slide0.h5", model, progress=False)
    started = time.perf_counter()
    histovote.scan(folder / "slide1.h5", model, out=work / "answer", progress=False)
    answer = time.perf_counter() - started
    return (
        f"{slides} slides of 10,000 x 1,024 train in {seconds:.0f} s and {peak:.2f} GB, to AUC "
        f"{model.card.metrics['auc']:.3f}; one slide's answer and shares take {answer:.2f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--torch", metavar="PYTHON")
    parser.add_argument("--peer-folds", type=int, choices=range(1, 6), default=5, help="how many the peer is timed on")
    parser.add_argument("--slides", type=int, default=500, help="for the part `size`")
    options = parser.parse_args()
    print(f"On {processor()}")
    with tempfile.TemporaryDirectory(prefix="histovote-") as scratch:
        work = Path(scratch)
        if "size" in options.only:  # First, since a child's peak memory counts what this process held when it forked.
            print(f"size: {size(work, options.slides)}", flush=True)
        cohorts = {name: Cohort(options.source, name, work) for name in COHORTS}
        for part in (subtype, unpaired, sites, shuffled):
            for name, cohort in cohorts.items() if part.__name__ in options.only else ():
                print(f"{part.__name__}, {name}: {part(cohort)}", flush=True)
        if "survival" in options.only:
            luad, idc = map(survival, cohorts.values())
            print(f"survival: c-index {luad:.4f} for LUAD, {idc:.4f} for IDC, mean {(luad + idc) / 2:.4f}", flush=True)
        for line in focus(cohorts["lung"], cohorts["breast"], work, options.torch) if "focus" in options.only else ():
            print(f"focus, {line}", flush=True)
        if "speed" in options.only:
            print(f"speed: {speed(cohorts['lung'], work, options.torch, options.peer_folds)}")


if __name__ == "__main__":
    main()
