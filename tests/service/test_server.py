"""The process: options, signals, and what it leaves alone."""

import dataclasses
import os
import signal
import socket
import subprocess
import sys

import httpx
import psutil
import pytest
from click.testing import CliRunner

from histovote.cli.commands.serve import serve as command
from histovote.cli.main import main
from histovote.service.settings import Settings
from tests.serving import WORKERS, encode, form, wait_for
from tests.synthetic import make_tile

URL = "/api/v1/predict"
TILE = encode(make_tile())
REGION = encode(make_tile(size=1000), "JPEG")

posix = pytest.mark.skipif(os.name != "posix", reason="needs signals")


@pytest.fixture
def settings(monkeypatch):
    """What `histovote serve` would run with."""

    def settings(*arguments, **env):
        seen = []
        monkeypatch.setattr("histovote.service.app.run", seen.append)
        result = CliRunner().invoke(main, ["serve", *arguments], env=env)
        return seen[0] if seen else result

    return settings


def test_every_setting_is_an_option_and_a_variable(settings):
    assert {option.name for option in command.params} == {field.name for field in dataclasses.fields(Settings)}
    for option in command.params:
        assert option.envvar == "HISTOVOTE_" + option.opts[0][2:].replace("-", "_").upper()
    assert settings(HISTOVOTE_REGISTRY=None, HISTOVOTE_API_KEY="") == Settings(host="127.0.0.1")
    found = settings("--port", "1", HISTOVOTE_PORT="2", HISTOVOTE_MAX_FILES="3", HISTOVOTE_API_KEY="sesame\n")
    assert (found.port, found.max_files, found.api_key) == (1, 3, "sesame")


@pytest.mark.parametrize(
    "arguments",
    [
        ["--api-key", ""],
        ["--api-key", "a b"],
        ["--host", ""],
        ["--port", "70000"],
        ["--queue-mb", "0"],
        ["--root-path", "x"],
    ],
    ids=" ".join,
)
def test_a_wrong_option_is_a_usage_error(settings, arguments):
    result = settings(*arguments)
    assert result.exit_code == 2
    assert arguments[0] in result.output


def test_a_failed_start_names_its_cause(registry):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = CliRunner().invoke(main, ["serve", "--port", str(taken.getsockname()[1])])
    assert (result.exit_code, "--port" in result.output) == (1, True)
    result = CliRunner().invoke(main, ["serve", "--port", "0", "--registry", str(registry.root), "--model", "tyo"])
    assert (result.exit_code, "toy" in result.output) == (1, True)


@posix
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "SIGINT"])
def test_a_signal_lets_the_requests_in_flight_finish(registry, serve, number):
    server = serve(registry.root)

    def slow_body():
        yield TILE[:100]
        wait_for(lambda: server.metric("histovote_queue_bytes") == 100)
        server.process.send_signal(number)
        wait_for(
            lambda: not any(each.status == "LISTEN" for each in psutil.Process(server.process.pid).net_connections())
        )
        yield TILE[100:]

    assert server.client.post(URL, content=slow_body()).json()["results"][0]["label"] == "tumor"
    assert server.process.wait(30) == 0
    assert server.events("stopped")


@posix
def test_a_second_ctrl_c_does_not_wait_for_an_upload(registry, serve):
    server = serve(registry.root)
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(f"POST {URL} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\nx".encode())
        wait_for(lambda: server.metric("histovote_queue_bytes") == 1)
        server.process.send_signal(signal.SIGINT)
        wait_for(lambda: len(psutil.Process(server.process.pid).net_connections()) == 1)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(10) == 0


@posix
def test_a_shutdown_delay_turns_readiness_off_first(registry, serve):
    options = ["--shutdown-delay", 30, "--root-path", "/lab/", "--api-key", "sesame", "--workers", WORKERS]
    server = serve(registry.root, *options)
    assert server.client.get("/openapi.json").json()["servers"] == [{"url": "/lab"}]
    assert server.client.get("/static/swagger/swagger-ui.css").status_code == 200
    assert isinstance(server.client.get("/v2").json()["error"], str)
    server.process.terminate()
    wait_for(lambda: server.client.get("/health/ready").status_code == 503)
    assert server.client.post(URL, content=TILE, headers={"x-api-key": "sesame"}).status_code == 200


def test_work_for_a_client_that_has_gone_is_dropped(server):
    before = server.metric("histovote_batch_size_sum")
    request = httpx.Request("POST", f"{server.url}{URL}", files=form([REGION] * 12))
    head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(f"POST {URL}?mpp=2 HTTP/1.1\r\n{head}\r\n".encode() + request.read())
        wait_for(lambda: server.metric("histovote_batch_size_sum") > before)
    wait_for(lambda: server.metric("histovote_requests_total", route=URL, status="499"))
    assert server.metric("histovote_queue_tiles") == server.metric("histovote_queue_bytes") == 0
    assert server.metric("histovote_batch_size_sum") - before < 12 * 60**2 / 2


AUDIT = """
import os, sys

def audit(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR) and arguments[0] != os.devnull
    if writes or event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "tempfile.mkstemp"):
        os.write(2, f"AUDIT {event} {arguments}\\n".encode())

sys.addaudithook(audit)
os.write(2, b"auditing\\n")
"""


@posix
def test_serving_writes_no_file_and_opens_no_connection(registry, serve, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(AUDIT)
    with socket.create_server(("127.0.0.1", 0)) as collector:
        env = {
            "PYTHONPATH": str(tmp_path),
            "PYTHONDONTWRITEBYTECODE": "1",
            "FASTAPI_OTEL_AUTO_CONFIGURE": "true",
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.getsockname()[1]}",
        }
        server = serve(registry.root, "--workers", WORKERS, env=env)
        assert server.client.post(URL, files=form([encode(make_tile(size=1100), "TIFF"), TILE])).status_code == 200
        assert {each.laddr.port for each in psutil.Process(server.process.pid).net_connections()} == {server.port}
        server.process.terminate()
        server.process.wait(30)
        collector.setblocking(False)
        with pytest.raises(BlockingIOError):
            collector.accept()
    assert {line for line in server.log_path.read_text().splitlines() if not line.startswith("{")} == {"auditing"}


@posix
def test_a_log_that_nobody_reads_stalls_nothing():
    script = """
from histovote.service.monitoring import json_logs, log
with json_logs("info"):
    for number in range(20_000):
        log("request", number=number)
"""
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) as process:
        assert process.wait(60) == 0
