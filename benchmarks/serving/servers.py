"""Our service and its peers: how each is installed and started. All listen on 127.0.0.1."""

import json
import os
import shutil
import subprocess
import sys
import venv
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import onnxruntime

from benchmarks.serving.client import files_request, form_request
from benchmarks.serving.process import HISTOVOTE, Running, checkout_variables, free_port, launch
from benchmarks.serving.workload import Workload
from histovote.registry.disk import copy_files
from histovote.runtime.threads import cpu_budget

_PACKAGES = {
    "fastapi": ["fastapi", "uvicorn[standard]", "python-multipart"],
    "litserve": ["litserve==0.2.19", "python-multipart"],
    # With NumPy 2, this Triton corrupts its inputs.
    "triton": ["nvidia-pytriton==0.7.0", "numpy<2"],
}


@dataclass(frozen=True)
class Server:
    title: str
    path: str
    peer: str | None = None
    tensor_path: str = ""
    """Where it takes pixels by the Open Inference Protocol, if it does."""
    float32: bool = False
    """Whether it runs the float32 graphs, in place of those that we serve."""
    checkout: Path | None = None
    options: tuple[str, ...] = ()

    def request(self, files: Sequence[bytes]) -> bytes:
        return (files_request if self.peer == "triton" else form_request)(self.path, files)


SERVERS = {
    "ours": Server("histovote", "/api/v1/predict", tensor_path="/v2/models/{}/infer"),
    "cascade": Server("histovote, cascade", "/api/v1/predict?cascade=true"),
    "fastapi": Server("FastAPI", "/predict", "fastapi"),
    "litserve": Server("LitServe", "/predict", "litserve"),
    "triton": Server("Triton", "/v2/models/files/infer", "triton", "/v2/models/tiles/infer"),
    "fastapi-float": Server("FastAPI, float32", "/predict", "fastapi", float32=True),
}


def install(peer: str, environments: Path) -> Path:
    """The Python of the peer's own environment, which is made once."""
    folder = environments.resolve() / peer
    packages = [*_PACKAGES[peer], f"onnxruntime=={onnxruntime.__version__}", "pillow"]
    python, stamp = folder / "bin/python", folder / "installed.txt"
    if not stamp.exists() or stamp.read_text().split() != packages:
        print(f"Installing {peer} into {folder}", flush=True)
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        subprocess.run(
            [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *packages], check=True
        )
        stamp.write_text("\n".join(packages))
    return python


def start(server: Server, work: Workload, environments: Path) -> AbstractContextManager[Running]:
    port = free_port()
    return launch(*_command(server, work, environments, port), port, server.request(work.images.files["TIFF"][:1]))


def _command(server: Server, work: Workload, environments: Path, port: int) -> tuple[list[str], dict[str, str]]:
    if server.peer is None:
        command = [HISTOVOTE, "serve", "--host", "127.0.0.1", "--port", str(port), *work.model_options]
        return [*command, *server.options], checkout_variables(server.checkout)
    # A bundled version may borrow its weights, and a peer needs them beside the graphs.
    folder, card = environments.resolve() / "model", work.card
    shutil.rmtree(folder, ignore_errors=True)
    copy_files(work.version.folder, folder, lambda *_: False)
    precisions = ["float32"] * len(card.members) if server.float32 else work.precisions()
    files = [str(folder / member.graphs[each].file) for member, each in zip(card.members, precisions, strict=True)]
    settings = {"port": port, "cores": cpu_budget(), "classes": card.classes, "tile_size": card.tile_size}
    # Triton's Python backend loads libpython by name.
    libraries = os.pathsep.join(filter(None, [f"{sys.base_prefix}/lib", os.environ.get("LD_LIBRARY_PATH")]))
    script = Path(__file__).resolve().with_name("peers") / f"serve_{server.peer}.py"
    variables = {"PEER": json.dumps(settings | {"files": files}), "LD_LIBRARY_PATH": libraries, "PYTHONPATH": ""}
    return [str(install(server.peer, environments)), str(script)], variables
