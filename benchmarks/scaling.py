"""Each task through Python, the command line and HTTP, at a usual size and at ten times it.

    python -m benchmarks.scaling KATHER_FOLDER [--only TASK...] [--through python|command|http...] [--tiles N]

The models stand on an encoder that takes almost no time, so that the figures show everything but the networks, whose
time is the same for every tile. A command's time includes its start. Python's and HTTP's don't.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import httpx
import numpy as np
import pandas as pd
import shapely

import histovote
from benchmarks.heads import SLIDE, write_tiles
from benchmarks.measure import processor, table
from benchmarks.serving.process import HISTOVOTE, free_port, launch
from benchmarks.slides import KATHER_MPP, KATHER_SIDE, write_large
from histovote.runtime.graph_builder import GraphBuilder

TILES, LABELS, ANNOTATIONS, PATIENTS, SLIDES = 400, 60, 50, 50, 4
BAG = (2000, 384)
MEASURES = {"ratios": ["tsr=stroma/(tumor+stroma) in tumor bed"], "zones": ["margin=tumor:-200..200"], "hotspot": 1000}
FLAGS = {"parent": "from", "encoders": "encoder", "ratios": "ratio", "zones": "zone"}


def add_quick_encoder(registry: Path) -> None:
    """Random features of the mean and the mean square of each colour, in 5 x 5 cells."""
    graph, rng = GraphBuilder(), np.random.default_rng(0)
    pixels = graph.input("pixels", ["N", 3, 30, 30])
    both = graph.add("Concat", pixels, graph.add("Mul", pixels, pixels), axis=1)
    cells = graph.add("AveragePool", both, kernel_shape=[6, 6], strides=[6, 6])
    features = graph.add("Relu", graph.add("Conv", cells, rng.normal(size=(256, 6, 1, 1)), rng.normal(size=256)))
    graph.output("embedding", graph.add("Flatten", graph.add("GlobalAveragePool", features)), ["N", 256])
    graph.output("feature_map", graph.add("Transpose", features, perm=[0, 2, 3, 1]), ["N", 5, 5, 256])
    graph.write(file := registry.with_name("quick.onnx"))
    words = ["encoders", "add", file, "--name", "quick", "--preprocess", "signed", "--registry", registry]
    subprocess.run([HISTOVOTE, *words], check=True, stdout=subprocess.DEVNULL)


@dataclass(frozen=True)
class Inputs:
    """The files of one size."""

    folder: Path
    times: int
    side: int

    def __truediv__(self, name: str) -> Path:
        return self.folder / name

    def write(self, kather: Path) -> None:
        rng, patients = np.random.default_rng(0), PATIENTS * self.times
        write_tiles(kather, self / "tiles", TILES * self.times, KATHER_SIDE)
        write_tiles(kather, self / "labels", LABELS * self.times, KATHER_SIDE)
        write_large(self / "slide", kather, "svs", self.side + 256, self.side)
        small = write_large(self / "small", kather, "svs", 1536, 1280)
        (self / "cohort").mkdir()
        for number in range(SLIDES * self.times):
            (self / f"cohort/{number}.svs").write_bytes(small.read_bytes() + bytes(number))
        outlines = shapely.buffer(shapely.points(rng.uniform(400, self.side - 400, (ANNOTATIONS * self.times, 2))), 300)
        named = [
            {"type": "Feature", "geometry": outline.__geo_interface__, "properties": {"name": f"area {number}"}}
            for number, outline in enumerate(outlines)
        ]
        (self / "slide.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": named}))
        (self / "bags").mkdir()
        for number in range(patients):
            with h5py.File(self / f"bags/{number}.h5", "w") as file:
                file["features"] = (rng.standard_normal(BAG, np.float32) + 0.01 * (number % 2)).astype(np.float16)
        rows = [(str(number), f"P{number}", "ab"[number % 2]) for number in range(patients)]
        pd.DataFrame(rows, columns=["slide", "patient", "subtype"]).to_csv(self / "patients.csv", index=False)


def calls(inputs: Inputs, out: Path) -> dict[str, tuple[str, list[Any], dict[str, Any]]]:
    """Each task's function, arguments and keywords. A task may need the files of those before it."""
    tiles, slide, model = inputs / "tiles", inputs / "slide.svs", {"model": "quick"}
    grouped, scanned = {"group_by": SLIDE}, model | MEASURES | {"out": out / "scan"}
    new = {"name": f"{out.name}-{inputs.times}", "mpp": KATHER_MPP}
    patients = {"slides": inputs / "bags", "target": "subtype", "name": f"{out.name}-patients-{inputs.times}"}
    by_patient = {"model": "patients", "patients": inputs / "patients.csv", "out": out / "answers"}
    return {
        "predict": ("predict", [tiles], model),
        "embed": ("embed", [tiles], {"encoder": "quick", "out": out / "tiles.h5"}),
        "train": ("train", [tiles], new | grouped | {"encoders": ["quick"]}),
        "evaluate": ("evaluate", [tiles], model | grouped | {"out": out / "report"}),
        "calibrate": ("calibrate", [tiles], model | grouped | {"name": new["name"]}),
        "compare": ("compare", [out / "report", f"{out / 'report'}:colour"], {}),
        "scan": ("scan", [slide], scanned),
        "fusion": ("scan", [slide], scanned | {"fusion": "mean"}),
        "annotations": ("scan", [slide], scanned | {"region": inputs / "slide.geojson"}),
        "correct": ("train", [inputs / "labels"], new | {"parent": "quick", "slides": slide}),
        "embed-slide": ("embed", [slide], {"encoder": "quick", "tile_size": KATHER_SIDE, "out": out / "features"}),
        "cohort": ("scan", [inputs / "cohort"], model | {"out": out / "cohort"}),
        "slide-model": ("train", [inputs / "patients.csv"], patients),
        "patients": ("scan", [inputs / "bags"], by_patient),
    }


def in_python(registry: Path, name: str, arguments: list[Any], keywords: dict[str, Any]) -> None:
    if name == "predict":
        histovote.load(keywords["model"], registry).predict(*arguments).to_frame()
    else:
        getattr(histovote, name)(*arguments, **keywords, registry=registry)


def as_command(registry: Path, name: str, arguments: list[Any], keywords: dict[str, Any]) -> None:
    words = [HISTOVOTE, "slide" if name == "scan" else name, *map(str, arguments), f"--registry={registry}"]
    for key, values in keywords.items():
        flag = FLAGS.get(key, key).replace("_", "-")
        words += [f"--{flag}={value}" for value in (values if isinstance(values, list) else [values])]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    assert not done.returncode, done.stderr


class OverHttp:
    """The tasks that the service has, each a method of its name."""

    def __init__(self, client: httpx.Client, inputs: Inputs) -> None:
        self._client, self._inputs, self._slide = client, inputs, ""

    def predict(self, route: str = "predict") -> None:
        files = [("files", path.read_bytes()) for path in sorted((self._inputs / "tiles").glob("*/*"))]
        for start in range(0, len(files), 25):
            self._call("POST", route, files=files[start : start + 25])

    def embed(self) -> None:
        self.predict("embed?encoder=quick")

    def scan(self) -> None:
        self._call("PATCH", "study", json=MEASURES)
        self._wait(slide := self._upload(self._inputs / "slide.svs"))
        self._slide = slide

    def fusion(self) -> None:
        self._call("POST", f"{self._slide}/scan?fusion=mean")
        self._wait(self._slide)

    def annotations(self) -> None:
        self._call("PUT", f"{self._slide}/annotations", content=(self._inputs / "slide.geojson").read_bytes())
        self._wait(self._slide)

    def correct(self) -> None:
        labels = {4 * row: ("tumor", "stroma", "new")[row % 3] for row in range(LABELS * self._inputs.times)}
        self._call("PATCH", f"{self._slide}/labels", json=labels)
        self._call("POST", "training")
        self._wait("training")

    def cohort(self, folder: str = "cohort", model: str = "quick") -> None:
        for slide in [self._upload(path, model) for path in (self._inputs / folder).iterdir()]:
            self._wait(slide)
        self._client.get("cohort.csv").raise_for_status()

    def patients(self) -> None:
        self.cohort("bags", "patients")

    def _call(self, method: str, route: str, **request: Any) -> Any:
        answer = self._client.request(method, route, **request)
        assert answer.is_success, answer.text
        return answer.json()

    def _upload(self, path: Path, model: str = "quick") -> str:
        with path.open("rb") as file:
            return "slides/" + self._call("POST", f"slides?model={model}", files={"file": file})["id"]

    def _wait(self, route: str) -> None:
        while (job := (answer := self._call("GET", route)).get("training") or answer)["state"] != "done":
            assert not job.get("error"), job
            time.sleep(0.05)


@contextmanager
def tasks(interface: str, inputs: Inputs, registry: Path) -> Iterator[dict[str, Callable[[], None]]]:
    (out := inputs / interface).mkdir()
    shutil.rmtree(registry / ".embeddings", ignore_errors=True)
    if interface != "http":
        run = in_python if interface == "python" else as_command
        yield {task: partial(run, registry, *call) for task, call in calls(inputs, out).items()}
        return
    command = [HISTOVOTE, "serve", f"--port={(port := free_port())}", "--model=quick", f"--registry={registry}"]
    with (
        launch([*command, f"--workspace={out}"], {}, port, b"GET /health/ready HTTP/1.1\r\nHost: localhost\r\n\r\n"),
        httpx.Client(base_url=f"http://127.0.0.1:{port}/api/v1", timeout=600, trust_env=False) as client,
    ):
        service = OverHttp(client, inputs)
        yield {task: getattr(service, task) for task in calls(inputs, out) if hasattr(service, task)}


def main() -> None:
    interfaces = ["python", "command", "http"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kather", type=Path)
    parser.add_argument("--only", nargs="+", help="tasks, with any that they go on from")
    parser.add_argument("--through", nargs="+", choices=interfaces, default=interfaces)
    parser.add_argument("--tiles", type=int, default=2000, help="in the usual slide")
    options = parser.parse_args()
    seconds: dict[str, dict[str, list[float]]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        sides = {times: round((times * options.tiles) ** 0.5 * KATHER_SIDE) for times in (1, 10)}
        sizes, registry = [Inputs(Path(scratch, str(n)), n, side) for n, side in sides.items()], Path(scratch, "models")
        for inputs in sizes:
            inputs.write(options.kather)
        add_quick_encoder(registry)
        base = write_tiles(options.kather, Path(scratch, "base"), 150, KATHER_SIDE)
        histovote.train(base, "quick", encoders="quick", mpp=KATHER_MPP, registry=registry)
        bags = {"slides": sizes[0] / "bags", "target": "subtype", "registry": registry}
        histovote.train(sizes[0] / "patients.csv", "patients", **bags)
        for interface in options.through:
            for inputs in sizes:
                with tasks(interface, inputs, registry) as found:
                    for task in filter(found.get, options.only or found):
                        began = time.perf_counter()
                        found[task]()
                        seconds.setdefault(task, {}).setdefault(interface, []).append(time.perf_counter() - began)
                        print(f"{task}, {interface}: {seconds[task][interface][-1]:.1f} s", file=sys.stderr)
    rows = [
        [task, *(" and ".join(f"{each:.1f}" for each in times.get(name, ())) for name in options.through)]
        for task, times in seconds.items()
    ]
    print(f"{processor()}\n\n{table(['Seconds, at 1 and 10 times', *options.through], rows)}")


if __name__ == "__main__":
    main()
