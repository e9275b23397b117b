"""Run by the Python of a clean environment: a plain install must be whole, and serve the bundled model."""

import http.client
import importlib
import io
import json
import os
import pkgutil
import subprocess
import sys
import tempfile
import threading
from importlib.metadata import distributions
from pathlib import Path
from urllib.parse import urlsplit

from PIL import Image

import histovote
from histovote.model.integrity import self_test_tiles
from histovote.names import DEFAULT_MODEL

COMMAND = Path(sys.executable).with_name("histovote")


def check_install():
    assert Path(histovote.__file__).is_relative_to(sys.prefix), f"{histovote.__file__} is not the installed copy"
    installed = {each.name.lower().replace("_", "-") for each in distributions()}
    assert not installed & {"tensorflow", "keras", "tf2onnx"}, "a plain install brought TensorFlow"
    assert not installed & {"torch", "timm", "transformers"}, "a plain install brought PyTorch"
    assert len(installed & {"onnxruntime", "onnxruntime-gpu"}) == 1, "there must be exactly one ONNX Runtime"
    for module in pkgutil.walk_packages(histovote.__path__, "histovote."):
        try:
            importlib.import_module(module.name)
        except ModuleNotFoundError as error:
            assert error.name in ("dask", "distributed"), f"{module.name} needs {error.name}, which is not declared"


def check_commands():
    subprocess.run([COMMAND, "--help"], check=True, stdout=subprocess.DEVNULL)
    subprocess.run([COMMAND, "models", "verify", DEFAULT_MODEL], check=True)
    train = subprocess.run([COMMAND, "train", ".", "--recipe", "deep", "--name", "a"], capture_output=True, text=True)
    assert "[train]" in train.stderr and "Traceback" not in train.stderr, f"train must name its extra: {train.stderr}"
    add = subprocess.run([COMMAND, "encoders", "add", "uni", "--name", "a"], capture_output=True, text=True)
    assert "[encoders]" in add.stderr, f"encoders add must name its extra: {add.stderr}"
    Image.fromarray(self_test_tiles(224)[0]).save("tile.png")
    subprocess.run([COMMAND, "embed", "tile.png", "--out", "tile.h5"], check=True)


def check_service():
    command = [COMMAND, "serve", "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        watchdog = threading.Timer(120, server.kill)
        watchdog.start()
        try:
            port = wait_for_port(server.stderr)
            for path in ("/health/ready", "/", "/docs"):
                fetch(port, "GET", path)
            card = json.loads(fetch(port, "GET", f"/api/v1/models/{DEFAULT_MODEL}"))
            tile = io.BytesIO()
            Image.fromarray(self_test_tiles(card["tile_size"])[0]).save(tile, "PNG")
            answer = json.loads(fetch(port, "POST", "/api/v1/predict", tile.getvalue()))
        finally:
            watchdog.cancel()
            server.kill()
    (result,) = answer["results"]
    assert answer["model"]["name"] == DEFAULT_MODEL and result["status"] == "ok", answer
    assert list(result["members"]) == [member["name"] for member in card["members"]], answer
    assert abs(sum(result["fused"]["product"]["probabilities"].values()) - 1) < 0.01, answer
    print(f"The wheel serves {DEFAULT_MODEL}@{answer['model']['version']} without TensorFlow.")


def wait_for_port(log):
    for line in log:
        print(line, end="")
        if line.startswith("{") and (event := json.loads(line))["event"] == "listening":
            return urlsplit(event["url"]).port
    raise SystemExit("The service did not start.")


def fetch(port, method, path, body=None):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request(method, path, body, {"Content-Type": "image/png"} if body else {})
    response = connection.getresponse()
    data = response.read()
    assert response.status == 200, f"{method} {path}: {response.status} {data[:300]}"
    return data


if __name__ == "__main__":
    for name in [name for name in os.environ if name.startswith("HISTOVOTE_")]:
        del os.environ[name]
    with tempfile.TemporaryDirectory() as registry:
        os.environ["HISTOVOTE_REGISTRY"] = registry
        check_install()
        check_commands()
        check_service()
