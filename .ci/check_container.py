"""Builds the image, and in it serves, classifies a tile, scans a slide, trains a model and serves that.

The service is started with the Compose file's own command and variables, but listens on 127.0.0.1. Without a Docker
engine this needs root on Debian, with `buildah` and `debootstrap`: the base image is then Debian with its own Python.
"""

import http.client
import json
import os
import platform
import shutil
import socket
import ssl
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NAME = f"histovote-check-{os.getpid()}"
MOST_MB = 750
"""For what the image adds to its base."""

SYNTHETIC = (ROOT / "tests/synthetic.py").read_text() + "\nimport io, sys, tifffile\nfile = io.BytesIO()\n"
TILE = "Image.fromarray(make_tile(size=150)).save(file, 'PNG')"
SLIDE = """
rows = [["empty"] * 8] + [["empty", *["tumor", "stroma"] * 3, "empty"]] * 6 + [["empty"] * 8]
tifffile.imwrite(file, make_mosaic(rows, 150), tile=(256, 256), resolution=(2e4, 2e4), resolutionunit="CENTIMETER")
"""
TILES = "write_dataset(Path('/workspace/tiles'), 12, size=96)"


def run(*command, **options):
    return subprocess.run([str(part) for part in command], check=True, stdout=subprocess.PIPE, **options).stdout


def step(text, started=time.monotonic()):  # noqa: B008
    print(f"{time.monotonic() - started:4.0f} s  {text}", flush=True)


def has_docker_engine():
    if not shutil.which("docker"):
        return False
    address = run("docker", "context", "inspect", "--format", "{{.Endpoints.docker.Host}}", text=True).strip()
    if address.startswith("unix://") and not Path(address.removeprefix("unix://")).exists():
        return False
    return subprocess.run(["docker", "info"], capture_output=True).returncode == 0


def build_with_docker(cleanup):
    """The image's configuration, and a function that gives the command line to run something in it."""
    run("docker", "build", "--tag", NAME, ROOT)
    cleanup.callback(run, "docker", "image", "rm", "--force", NAME)
    cleanup.callback(run, "docker", "volume", "rm", "--force", f"{NAME}-registry", f"{NAME}-workspace")
    start = ["docker", "run", "--rm", "--network=host", "--cap-drop=ALL", "--read-only", "--tmpfs=/tmp"]
    start += [f"--volume={NAME}-{folder}:/{folder}" for folder in ("registry", "workspace")]
    start += [f"--volume={NAME}-cache:/home/histovote/.cache", "--no-healthcheck", "--entrypoint="]
    cleanup.callback(run, "docker", "volume", "rm", "--force", f"{NAME}-cache")
    config = json.loads(run("docker", "image", "inspect", NAME))[0]["Config"]
    return config, lambda variables: [*start, *variables, NAME]


def build_with_buildah(cleanup):
    if missing := [program for program in ("buildah", "debootstrap") if not shutil.which(program)]:
        raise SystemExit(f"No Docker engine answers. Start one, or as root: apt-get install {' '.join(missing)}")
    scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp", ignore_cleanup_errors=True)))
    scratch.chmod(0o755)
    buildah = ["buildah", "--root", str(scratch / "images"), "--runroot", str(scratch / "run")]
    cleanup.callback(run, *buildah, "rm", "--all")
    container = run(*buildah, "from", "scratch", text=True).strip()
    folder = Path(run(*buildah, "mount", container, text=True).strip())
    release = platform.freedesktop_os_release()["VERSION_CODENAME"]
    run("debootstrap", "--variant=minbase", "--include=python3-venv,python-is-python3", release, folder)
    shutil.rmtree(folder / "var/cache/apt/archives")
    # This machine's certificates, so that pip reaches the same index as it does here.
    shutil.copy(ssl.get_default_verify_paths().cafile, folder / "etc/pip-certificates.crt")
    variables = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin", "PIP_CERT": "/etc/pip-certificates.crt"}
    run(*buildah, "config", *(f"--env={name}={value}" for name, value in variables.items()), container)
    run(*buildah, "commit", "--quiet", "--format=docker", "--rm", container, "base")
    step("Made a base image")
    options = ["--isolation=chroot", "--format=docker", "--pull-never", "--build-arg=BASE=localhost/base"]
    run(*buildah, "bud", "--quiet", *options, "--tag", NAME, ROOT)
    config = json.loads(run(*buildah, "inspect", "--type=image", NAME))["Docker"]["config"]
    container = run(*buildah, "from", "--pull-never", NAME, text=True).strip()
    return config, lambda variables: [*buildah, "run", "--isolation=chroot", *variables, container, "--"]


def check_compose():
    """Every profile is valid, and no port is open to the network. Returns the service for a CPU."""
    compose = [shutil.which("docker-compose")] if shutil.which("docker-compose") else ["docker", "compose"]
    clean = {name: value for name, value in os.environ.items() if not name.startswith("HISTOVOTE_")}
    options = ["--env-file", os.devnull, "--profile", "*", "config", "--format", "json"]
    services = json.loads(run(*compose, *options, cwd=ROOT, env=clean))["services"]
    assert services.keys() == {"gpu", "cpu", "cli", "train", "train-gpu"}, list(services)
    for name, service in services.items():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", [])), f"{name} is open to all"
        assert service["cap_drop"] == ["ALL"], name
    return services["cpu"]


@contextmanager
def serving(config, in_image, service, *options):
    """Gives `fetch(path, body)`, once the image's own health check passes."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    named = service["environment"] | {"HISTOVOTE_HOST": "127.0.0.1", "HISTOVOTE_PORT": port}
    start = in_image([f"--env={name}={value}" for name, value in named.items() if value is not None])

    def fetch(path, body=None, kind="application/octet-stream"):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
        connection.request("POST" if body else "GET", path, body, {"Content-Type": kind})
        data = (response := connection.getresponse()).read()
        assert response.status < 300, f"{path}: {response.status} {data[:300]}"
        return json.loads(data) if response.getheader("Content-Type") == "application/json" else data

    def answers():
        with suppress(ConnectionError):
            return fetch("/health/live")

    with subprocess.Popen(
        [*start, *config["Entrypoint"], *service["command"], "--log-level=warning", *options]
    ) as server:
        try:
            wait_for(lambda: answers() or server.poll() is not None)
            run(*start, *config["Healthcheck"]["Test"][1:])
            yield fetch
        finally:
            server.terminate()  # Buildah kills the service, and says so.
    wait_for(lambda: not answers())


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"Gave up after {seconds} s."
        time.sleep(0.2)


def check_image(config, in_image, service):
    def make(code):
        return run(*in_image([]), "python", "-c", f"{SYNTHETIC}{code}\nsys.stdout.buffer.write(file.getvalue())")

    assert run(*in_image([]), "id", "-un").strip() == b"histovote"
    sizes = run(*in_image([]), "du", "-sm", "/opt/histovote", "/usr").split()
    step(f"Built the image, which adds {int(sizes[0])} MB to a base of about {int(sizes[2])} MB")
    assert int(sizes[0]) < MOST_MB
    tile = make(TILE)
    with serving(config, in_image, service) as fetch:
        answer = fetch("/api/v1/predict", tile)
        assert (answer["model"]["name"], answer["results"][0]["status"]) == ("kather-crc", "ok"), answer
        step("Classified a tile")
        form = b'--b0b\r\nContent-Disposition: form-data; name="file"; filename="a.tif"\r\n\r\n%b\r\n--b0b--\r\n'
        job = "/api/v1/slides/" + fetch("/api/v1/slides", form % make(SLIDE), "multipart/form-data; boundary=b0b")["id"]
        wait_for(lambda: fetch(job)["state"] not in ("queued", "running"))
        assert fetch(job)["state"] == "done", fetch(job)
        assert len((table := fetch(f"{job}/tiles.csv")).splitlines()) > 20, table
        step("Scanned a slide into the workspace")
    make(TILES)
    run(*in_image([]), *config["Entrypoint"], "train", "/workspace/tiles", "--name=lab", "--mpp=0.5")
    step("Trained a model")
    with serving(config, in_image, service, "--model=lab") as fetch:
        answer = fetch("/api/v1/predict", make("Image.fromarray(make_tile('lympho', 96, 999)).save(file, 'PNG')"))
        assert (answer["model"]["name"], answer["results"][0]["fused"]["product"]["label"]) == ("lab", "lympho"), answer
        assert fetch(f"{job}/tiles.csv") == table, "the workspace did not outlast the service"
        step("Served it")


if __name__ == "__main__":
    cpu_service = check_compose()
    step("The Compose file is valid")
    with ExitStack() as stack:
        check_image(*(build_with_docker if has_docker_engine() else build_with_buildah)(stack), cpu_service)
