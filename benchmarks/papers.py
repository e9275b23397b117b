"""Trains each paper's recipe on a short budget, serves it, and prints the figures of docs/methods.md.

python -m benchmarks.papers DATA REGISTRY [RUN...]

DATA holds kather2016, lc25000_colon, panda and tnbc_nuclei. A run that REGISTRY already has is not trained again.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from benchmarks.measure import table
from histovote.data.labelled import read_labelled
from histovote.evaluation.report import REPORT_FOLDER
from histovote.registry import Registry
from tests.serving import run_server

# For each run: its tiles, its recipe, and what shortens it.
RUNS = {
    "ecnn": ("kather2016", "ecnn", "mpp=0.495"),
    "hve-random": ("lc25000_colon", "hve", "tile_size=64 split.by_group=false split.leak_guard=false"),
    "hve-originals": ("lc25000_colon", "hve", "tile_size=64"),
    "ecnet": (
        "kather2016",
        "ecnet",
        "mpp=0.495 options.masks={data}/tnbc_nuclei input_size=150 members.resnet.epochs=15",
    ),
    "deepcon": (
        "kather2016",
        "deepcon",
        "mpp=0.495 epochs=12 options.composition_epochs.deep=3 split.test=0.2 split.validation=0.1",
    ),
    "finetune": ("panda", "finetune", "tile_size=128 split.test=0.25"),
}


def train(name: str, data: Path, registry: Registry) -> None:
    tiles, recipe, changes = RUNS[name]
    command = [sys.executable, "-c", "from histovote.cli.main import main; main()", "train", str(data / tiles)]
    command += ["--recipe", recipe, "--name", name, "--registry", str(registry.root)]
    for change in [*changes.split(), "precisions=[]"]:
        command += ["--set", change.format(data=data)]
    subprocess.run(command, check=True)


def serve_one(name: str, data: Path, registry: Registry) -> str:
    tiles = read_labelled(data / RUNS[name][0])
    with run_server(registry.root, model=name) as server:
        response = server.client.post("/api/v1/predict", content=tiles.paths[0].read_bytes())
    [result] = response.raise_for_status().json()["results"]
    return f"Served a tile of {tiles.classes[tiles.labels[0]]}: {result['label']}, {result['verdict']}."


def figures(name: str, registry: Registry) -> str:
    report = json.loads((registry.resolve(name).folder / REPORT_FOLDER / "report.json").read_text(encoding="utf-8"))
    rows = [
        (
            predictor,
            "{value:.1%}".format(**metrics["accuracy"]),
            "{low:.1%} to {high:.1%}".format(**metrics["accuracy"]),
        )
        for predictor, metrics in report["metrics"].items()
    ]
    tested = f"{report['tiles']:,} test tiles, split {report['split']}."
    return "\n".join([table(["Predictor", "Accuracy", "95% interval"], rows), "", tested, *report["notes"]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("registry", type=Path)
    parser.add_argument("runs", nargs="*", metavar="RUN", help=", ".join(RUNS))
    arguments = parser.parse_args()
    registry = Registry(arguments.registry)
    for name in arguments.runs or RUNS:
        if name not in registry.names():
            train(name, arguments.data, registry)
        print(f"## {name}\n\n{figures(name, registry)}\n{serve_one(name, arguments.data, registry)}\n", flush=True)


if __name__ == "__main__":
    main()
