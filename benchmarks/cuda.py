"""Checks the CUDA path against the CPU, and times it beside plain ONNX Runtime and eager PyTorch.

    python -m benchmarks.cuda TILES [--registry DIR] [--model REF]

TILES is labelled data. The PyTorch rows need torch and timm. Each contender has a process of its own, since one CUDA
error spoils a process. They load side by side, and are then timed one at a time, from host memory to host memory.
"""

import argparse
import contextlib
import itertools
import logging
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import encode, labelled_tiles, median_seconds, processor, table
from benchmarks.serving.client import form_request, load
from benchmarks.serving.process import free_port, launch
from histovote.arrays import Floats, Indices, Pixels
from histovote.model.card import Card
from histovote.model.members import served_precisions
from histovote.model.model import Model
from histovote.registry import Registry, Version
from histovote.runtime import cuda
from histovote.runtime.cpu import CpuGraph
from histovote.runtime.cuda import PROVIDER, CudaEngine, load_libraries, why_no_gpu
from histovote.runtime.graph_file import GraphFile

BATCHES = {"1": [1], "32": [32], "256": [256], "1,000": [1000], "ragged": [1, 3, 7, 12, 25, 33, 50, 100, 150, 200]}
SECONDS_TO_LOAD = 45
SECONDS_IN_ALL = 85

TIMM_NAMES = {"inceptionv3": "inception_v3", "mobilenetv2": "mobilenetv2_100", "mobilenetv4": "mobilenetv4_conv_small"}

Timer = Callable[[list[Pixels]], float]
"""Tiles/s on some batches."""

_cleanup = contextlib.ExitStack()


@dataclass(frozen=True)
class Job:
    registry: Path
    version: Version
    card: Card
    tiles: Pixels
    labels: Indices
    seconds: float
    """How long each case runs."""
    exact: list[Floats]
    """Each member's probabilities in float32 on the CPU."""

    def float32_files(self) -> list[Path]:
        return [self.version.folder / member.graphs["float32"].file for member in self.card.members]


def timer(run: Callable[[Pixels], object], job: Job) -> Timer:
    run(job.tiles[:32])

    def tiles_a_second(batches: list[Pixels]) -> float:
        def run_all() -> None:
            for batch in batches:
                run(batch)

        run_all()
        return sum(map(len, batches)) / median_seconds(run_all, job.seconds)

    return tiles_a_second


def compare(job: Job, run: Callable[[Pixels], list[Floats]], sizes: tuple[int, ...]) -> str:
    """The gate on the real GPU, at each batch size. Every batch differs, so a stale replay would show."""
    lines = []
    for size in sizes:
        parts = [run(job.tiles[start : start + size]) for start in range(0, len(job.tiles), size)]
        for member, exact, pieces in zip(job.card.members, job.exact, zip(*parts, strict=True), strict=True):
            found = np.concatenate(pieces)
            change = np.mean(found.argmax(1) == job.labels) - np.mean(exact.argmax(1) == job.labels)
            lines.append(
                f"  batch {size}, {member.name}: {np.mean(found.argmax(1) == exact.argmax(1)):.2%} of labels agree, "
                f"accuracy {100 * change:+.2f} points, largest gap {np.abs(found - exact).max():.4f}"
            )
    return "\n".join(lines)


def engine(job: Job, **changes: Any) -> tuple[Timer, str]:
    vars(cuda).update(changes)  # Each contender has its own process.
    started = time.perf_counter()
    served = zip(job.card.members, served_precisions(job.card, "cuda"), strict=True)
    files = [job.version.folder / member.graphs[precision].file for member, precision in served]
    members = CudaEngine([GraphFile.at(file) for file in files], job.card.tile_size)
    first = time.perf_counter() - started
    members.warm()
    captured = [network.capture for network in members.networks]
    note = f"loaded in {first:.1f} s, warm in {time.perf_counter() - started:.1f} s; CUDA graphs: {captured}"
    run = partial(members.run, outputs=["probabilities", "features"])
    gate = compare(job, lambda tiles: [each["probabilities"] for each in run(tiles)], cuda.BATCH_SIZES)
    return timer(run, job), f"{[file.name for file in files]} {note}\n{gate}"


def plain_sessions(job: Job) -> tuple[Timer, str]:
    """The float32 members with ONNX Runtime's defaults."""
    import onnxruntime

    sessions = [onnxruntime.InferenceSession(file, providers=[PROVIDER]) for file in job.float32_files()]
    if any(PROVIDER not in session.get_providers() for session in sessions):
        raise RuntimeError("ONNX Runtime fell back to the CPU")

    def run(tiles: Pixels) -> list[Floats]:
        return [session.run(["probabilities"], {"tiles": tiles})[0] for session in sessions]

    return timer(run, job), f"ONNX Runtime {onnxruntime.__version__}\n{compare(job, run, (32,))}"


def eager_torch(job: Job, *, half: bool) -> tuple[Timer, str]:
    """The same architectures from timm, with random weights and no head."""
    import timm
    import torch

    style = {"dtype": torch.float16, "memory_format": torch.channels_last} if half else {"dtype": torch.float32}
    networks = []
    for member in job.card.members:
        settings = job.card.recipe.get("members", {}).get(member.name, {})
        backbone = settings.get("backbone") or member.name
        network = timm.create_model(TIMM_NAMES.get(backbone, backbone), num_classes=0)
        if stages := settings.get("stages"):
            network.prune_intermediate_layers([stages])
        networks.append((network.eval().to("cuda", **style), settings.get("input_size") or job.card.tile_size))

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def run(tiles: Pixels) -> list[Floats]:
        x = torch.from_numpy(tiles).to("cuda").permute(0, 3, 1, 2).to(**style) / 64 - 2
        resize = torch.nn.functional.interpolate
        results = [
            network(x if size == x.shape[-1] else resize(x, size, mode="bilinear")) for network, size in networks
        ]
        return [result.float().cpu().numpy() for result in results]

    return timer(run, job), f"PyTorch {torch.__version__} on {torch.cuda.get_device_name()}"


def predict(job: Job, *, files: bool) -> tuple[Timer, str]:
    """The whole path, from files or arrays to results."""
    model = Model.open(job.version.folder, "auto")
    model.engine.warm()
    tiffs = [encode(tile, "TIFF") for tile in np.resize(job.tiles, (1000, *job.tiles.shape[1:]))] if files else []
    with Model.open(job.version.folder, "cpu") as on_cpu:
        pairs = list(zip(model.predict(job.tiles), on_cpu.predict(job.tiles), strict=True))
    same = np.mean([(ours.label, ours.verdict) == (theirs.label, theirs.verdict) for ours, theirs in pairs])
    precisions = served_precisions(model.card, model.device)
    note = f"auto took {model.device}, {precisions}; {same:.2%} of labels and verdicts are the CPU's"
    return timer(lambda tiles: model.predict(tiffs[: len(tiles)] if files else tiles), job), note


def over_http(job: Job, *, clients: int) -> tuple[Timer, str]:
    """The service, given TIFF files."""
    port, tiffs = free_port(), [encode(tile, "TIFF") for tile in job.tiles]
    command = [sys.executable, "-c", "from histovote.cli.main import main; main()", "serve", "--device", "cuda"]
    command += [
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--registry",
        str(job.registry),
        "--model",
        str(job.version),
    ]
    variables = {"PYTHONPATH": os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)}

    def request(count: int) -> bytes:
        return form_request("/api/v1/predict", list(itertools.islice(itertools.cycle(tiffs), count)))

    def tiles_a_second(batches: list[Pixels]) -> float:
        sizes = [len(batch) for batch in batches]
        # Past this, the service's queue would rightly refuse requests.
        count = min(clients, 2000 // max(sizes))
        return load(port, list(map(request, sizes)), count, 2 * job.seconds).requests_a_second * np.mean(sizes)

    running = _cleanup.enter_context(launch(command, variables, port, request(1)))
    return tiles_a_second, f"ready in {running.ready_seconds:.1f} s, {running.megabytes():,.0f} MB on the host"


CONTENDERS: dict[str, Callable[[Job], tuple[Timer, str]]] = {
    "Our engine": engine,
    "Our engine, no CUDA graphs": partial(engine, CAPTURE=False),
    "Our engine, channels first": partial(engine, CHANNELS_LAST=False),
    "Model.predict, arrays": partial(predict, files=False),
    "Model.predict, TIFF": partial(predict, files=True),
    "HTTP, 1 client": partial(over_http, clients=1),
    "HTTP, up to 8 clients": partial(over_http, clients=8),
    "PyTorch, float32": partial(eager_torch, half=False),
    "PyTorch, float16, channels last": partial(eager_torch, half=True),
    "Plain ONNX Runtime": plain_sessions,
}


def contend(name: str, pipe: Connection) -> None:
    """Takes the job, sends a note once loaded, waits for its turn, then sends tiles/s for each case."""
    logging.basicConfig(level=logging.INFO, format=f"[{name}] %(message)s")
    job = pipe.recv()
    try:
        if "PyTorch" not in name:
            load_libraries()
        tiles_a_second, note = CONTENDERS[name](job)
        tiles = np.resize(job.tiles, (1000, *job.tiles.shape[1:]))
        pipe.send(note)
        pipe.recv()
        pipe.send([f"{tiles_a_second([tiles[:size] for size in sizes]):,.0f}" for sizes in BATCHES.values()])
        # Leaving now would disturb the next contender's timing.
        pipe.recv()
    except (EOFError, BrokenPipeError):
        pass  # The run is over.
    except Exception:
        pipe.send(f"FAILED\n{traceback.format_exc(limit=-3)[-1500:]}")
    finally:
        _cleanup.close()


def receive(pipe: Connection, deadline: float) -> Any:
    try:
        return pipe.recv() if pipe.poll(max(0, deadline - time.perf_counter())) else "FAILED: out of time"
    except (EOFError, OSError):
        return "FAILED: its process died"


def main() -> None:
    started = time.perf_counter()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tiles", type=Path)
    parser.add_argument("--registry", type=Path)
    parser.add_argument("--model", default="kather-crc@2", help="one whose weights lie beside its graphs")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), metavar="ROW")
    parser.add_argument("--seconds", type=float, default=0.4, help="how long each case runs")
    options = parser.parse_args()
    if problem := why_no_gpu():
        parser.exit(1, f"Nothing to measure: {problem}.\n")

    registry = Registry(options.registry)
    version = registry.resolve(options.model)
    card = version.card()
    tiles, labels, _ = labelled_tiles(options.tiles, card, 1000)
    job = Job(registry.root.resolve(), version, card, tiles, labels, options.seconds, [])
    job = replace(job, exact=[CpuGraph(file).run(tiles)["probabilities"] for file in job.float32_files()])
    print(f"{version}, {len(tiles)} tiles, {processor()}", flush=True)

    context = multiprocessing.get_context("spawn")
    pipes = {}
    for name in options.only:
        pipes[name], far_end = context.Pipe()
        context.Process(target=contend, args=(name, far_end), daemon=True).start()
        far_end.close()
    for pipe in pipes.values():
        pipe.send(job)
    for name, pipe in list(pipes.items()):
        note = receive(pipe, started + SECONDS_TO_LOAD)
        print(f"{name}: {note}", flush=True)
        if note.startswith("FAILED"):
            pipes.pop(name).close()

    print(f"\nTiles/s by batch size\n\n{table(['', *BATCHES], [])}")
    for name, pipe in pipes.items():
        pipe.send("go")
        rates = receive(pipe, min(time.perf_counter() + 25, started + SECONDS_IN_ALL))
        print(f"| {name} | {rates if isinstance(rates, str) else ' | '.join(rates)} |", flush=True)
    for pipe in pipes.values():
        pipe.close()
    # Each stops its own server on the way out.
    deadline = time.perf_counter() + 8
    for process in multiprocessing.active_children():
        process.join(max(0, deadline - time.perf_counter()))
    print(f"\nDone in {time.perf_counter() - started:.0f} s")


if __name__ == "__main__":
    main()
