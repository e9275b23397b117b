"""Programs for ONNX Runtime's real CUDA provider, on a stand-in for NVIDIA's libraries. None of this is a GPU run.

The stand-in lies beside the data that HISTOVOTE_TEST_DATA names. Graphs are placed and bound as on a GPU, and the bytes
on the device are counted, but kernels do nothing. It must be found as a process starts, so each program gets its own.
"""

import ctypes
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import histovote
from histovote.errors import DeviceError
from histovote.model.integrity import self_test_tiles
from histovote.runtime.cuda import PROVIDER, CudaEngine
from histovote.runtime.graph_file import GraphFile, session_options


@pytest.fixture(scope="session")
def on_stand_in(real_data, tmp_path_factory):
    """Calls a function of this module in a process that has the stand-in, and gives its result."""
    build = real_data.parent / "mock_cuda" / "build"
    if not (build.exists() and shutil.which("cc") and PROVIDER in onnxruntime.get_available_providers()):
        pytest.skip("needs the stand-in for CUDA, a C compiler and onnxruntime-gpu")
    libraries = tmp_path_factory.mktemp("stand-in")
    tools = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run([build, sys.executable, libraries], env=os.environ | {"PATH": tools}, check=True)

    def call(function, *arguments):
        variables = os.environ | {"LD_LIBRARY_PATH": str(libraries), "PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, __file__, function.__name__, json.dumps(arguments, default=str)]
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(done.stdout)

    return call


def counter(name, kind=ctypes.c_size_t):
    return kind.in_dll(ctypes.CDLL("libcudart.so.13"), name).value


def compute_on_the_cpu():
    """Have the CPU fill each CUDA run's buffers, which must have the right shapes. Gives a list of the runs."""
    runs, make_session, io = [], GraphFile.session, onnxruntime.IOBinding

    def session(graph, options, providers):
        made = make_session(graph, options, providers)
        made.graph = graph
        return made

    def remembering(bind):
        def call(binding, name, value):
            vars(binding).setdefault("buffers", {})[name] = value
            bind(binding, name, value)

        return call

    def run(session, binding, options=None):
        assert session.get_providers()[0] == PROVIDER
        assert {buffer.device_name() for buffer in binding.buffers.values()} == {"cuda"}
        if not hasattr(session, "twin"):
            session.twin = make_session(session.graph, session_options(), ["CPUExecutionProvider"])
        names = [name for name in binding.buffers if name != "tiles"]
        for name, values in zip(
            names, session.twin.run(names, {"tiles": binding.buffers["tiles"].numpy()}), strict=True
        ):
            assert binding.buffers[name].shape() == list(values.shape)
            binding.buffers[name].update_inplace(values)
        replays = session.get_provider_options()[PROVIDER]["enable_cuda_graph"] == "1"
        runs.append({"file": session.graph.name, "outputs": names, "replays": replays})

    GraphFile.session, onnxruntime.InferenceSession.run_with_iobinding = session, run
    io.bind_ortvalue_input, io.bind_ortvalue_output = map(
        remembering, (io.bind_ortvalue_input, io.bind_ortvalue_output)
    )
    return runs


def use_models(refs):
    """For each model: the device that `auto` took, its runs to predict and then to explain, and its gap to the CPU."""
    runs, found = compute_on_the_cpu(), {}
    for kind, (ref, registry) in refs.items():
        with histovote.load(ref, registry, device="auto") as model, histovote.load(ref, registry, device="cpu") as cpu:
            tiles = self_test_tiles(model.card.tile_size)
            gap = np.abs(model.score(tiles).members - cpu.score(tiles).members).max()
            found[kind] = {"device": model.device, "gap": float(gap), "predict": runs.copy()}
            runs.clear()
            model.encode(tiles[:1], maps=True)
            found[kind]["explain"] = runs.copy()
            runs.clear()
    return found


def use_encoders(names, registry):
    runs, found = compute_on_the_cpu(), {}
    for name in names:
        encoder = histovote.load_encoder(name, registry, device="cuda")
        found[name] = {"shape": encoder.embed(self_test_tiles(32)).shape, "runs": runs.copy()}
        runs.clear()
    return found


def use_graphs(paths, size):
    runs = compute_on_the_cpu()
    for path in paths:
        CudaEngine([GraphFile.at(Path(path))], size).run(self_test_tiles(size), None, ["probabilities", "class_maps"])
    return runs


def count_bytes(path, size):
    """With the provider's own runs, for a graph without convolutions."""
    engine, tiles = CudaEngine([GraphFile.at(Path(path))], size), np.zeros((128, size, size, 3), np.uint8)
    found = {"loaded": counter("mock_bytes")}
    engine.warm()
    for output in ("embedding", "feature_map"):
        engine.run(tiles, None, [output])
        found[output] = counter("mock_bytes")
    return found | {
        "captures": counter("mock_captures", ctypes.c_int),
        "replays": counter("mock_replays", ctypes.c_int),
    }


def failure(path, size):
    try:
        CudaEngine([GraphFile.at(Path(path))], size)
    except DeviceError as error:
        return error.message
    return None


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
