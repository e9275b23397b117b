"""Several workers, seen from outside as one service."""

import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import psutil
import pytest

from histovote.embedding.embedder import Embedder
from histovote.names import DEFAULT_ENCODER
from tests.serving import assert_same, encode, form, wait_for
from tests.synthetic import make_tile

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers need Linux")

URL = "/api/v1/predict"
TILE = encode(make_tile())


@pytest.fixture
def start(registry, serve):
    """`start(*options)` gives a server with two workers. Its three `clients` are each connected to one process."""
    with ExitStack() as stack:

        def start(*options):
            server = serve(registry.root, "--workers", 2, "--poll-interval", 0.02, *options)
            server.clients = [server.client]
            for _ in range(2):
                server.clients.append(stack.enter_context(httpx.Client(base_url=server.url, trust_env=False)))
                server.clients[-1].get("/health/live")
            assert [len(worker.net_connections()) for worker in workers(server)] == [1, 1]
            return server

        yield start


def workers(server):
    return psutil.Process(server.process.pid).children()


def version(client, path=URL):
    return client.post(path, content=TILE).json()["model"]["version"]


def stalled_upload(server, size):
    connection = socket.create_connection(("127.0.0.1", server.port))
    head = f"POST {URL} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size + 1}\r\n\r\n"
    connection.sendall(head.encode() + bytes(size))
    wait_for(lambda: server.metric("histovote_queue_bytes") == size)
    return connection


def test_answers_metrics_and_limits_are_those_of_one_service(start, registry):
    server, files = start("--queue-mb", 1), [TILE, encode(make_tile("stroma", 700)), b"bad"]
    with registry.load("toy") as model:
        for client in server.clients:
            assert_same(client.post(URL, files=form(files)).json()["results"], model.predict(files))
            assert client.post("/api/v1/explain", content=TILE).status_code == 200
    for client in server.clients:
        server.client = client
        assert server.metric("histovote_requests_total", route=URL) == 3
        assert server.metric("histovote_verdicts_total") == 6
        assert server.metric("histovote_model_loads_total") == server.metric("histovote_ready") == 1
    with stalled_upload(server, 800_000):
        assert [client.post(URL, content=bytes(300_000)).status_code for client in server.clients] == [503] * 3


def test_the_main_process_gives_up_its_client_while_workers_are_busy(start):
    server, many = start(), form([TILE] * 20)

    def clients_of_main():
        return [each for each in psutil.Process(server.process.pid).net_connections() if each.raddr]

    def ask(client):
        return len(client.post(URL, files=many).json()["results"])

    assert ask(server.client) == 20 and len(clients_of_main()) == 1
    with ThreadPoolExecutor(3) as threads:
        wait_for(lambda: list(threads.map(ask, server.clients)) == [20] * 3 and not clients_of_main())
    assert ask(server.client) == 20
    assert sum(len(worker.net_connections()) for worker in workers(server)) == 3


def test_a_swap_is_made_once_and_no_worker_lags(start, registry, publish):
    publish(seed=1)
    server = start()
    for number in (2, 1, 2):
        registry.set_alias("toy", "default", number)
        wait_for(lambda number=number: version(server.clients[number - 1]) == number)
        assert [version(client) for client in server.clients] == [number] * 3
    wait_for(lambda: server.metric("histovote_model_bytes", version="1") == 0)
    assert server.metric("histovote_model_loads_total") == 4


def test_named_models_share_one_memory_limit(start, publish):
    for name in "abc":
        publish(name)
    (publish("broken").folder / "small.onnx").write_bytes(b"x")
    server, names = start("--model-memory-mb", 120), ["a", "b", "toy", "c"] * 6
    assert 2 <= 120 * 2**20 / server.metric("histovote_model_bytes") < 3

    def ask(name):
        return server.client.post(f"/api/v1/models/{name}/predict", content=TILE).json()

    with ThreadPoolExecutor(8) as threads:
        assert [answer["model"]["name"] for answer in threads.map(ask, names)] == names
    first, second, third = (client.get("/api/v1/models").json()["serving"] for client in server.clients)
    assert first == second == third and len(first) == 2
    assert [ask(name)["error"]["code"] for name in ("broken", "absent")] == ["corrupt_file", "model_not_found"]


def test_an_encoder_is_loaded_once_and_only_by_the_main_process(start, registry):
    server = start()
    answers = [client.post("/api/v1/embed", content=TILE).json() for client in server.clients]
    with Embedder(registry.encoders.get(DEFAULT_ENCODER), "cpu") as embedder:
        for answer in answers:
            assert answer["results"][0]["embedding"] == pytest.approx(embedder.embed(TILE)[0], abs=1e-4)
    assert [event["model"] for event in wait_for(lambda: server.events("model_loaded")[1:])] == [
        f"encoder {DEFAULT_ENCODER}"
    ]
    assert server.client.post("/api/v1/embed?encoder=absent", content=TILE).status_code == 404
    assert [each["ref"] for each in server.client.get("/api/v1/models").json()["serving"]] == ["toy"]


def test_a_dead_worker_is_replaced_and_what_it_held_is_freed(start):
    server = start()
    assert [version(client) for client in server.clients] == [1, 1, 1]
    with stalled_upload(server, 1000):
        for worker in (dead := workers(server)):
            worker.kill()
        wait_for(lambda: len(server.events("worker_ended")) == 2)
        assert version(server.client) == 1
    assert server.metric("histovote_queue_bytes") == 0
    assert server.metric("histovote_verdicts_total") == 4
    wait_for(lambda: len({*workers(server)} - {*dead}) == 2)


def test_workers_end_with_the_main_process(start):
    server = start()
    left = workers(server)
    server.process.kill()
    wait_for(lambda: all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in left))


@pytest.mark.parametrize("signals", [["TERM"], ["INT", "INT"]], ids=" ".join)
def test_one_signal_waits_for_requests_and_a_second_ctrl_c_does_not(start, signals):
    server = start()
    left = workers(server)
    with stalled_upload(server, 1000) as connection:
        for name in signals:
            os.kill(server.process.pid, getattr(signal, f"SIG{name}"))
            wait_for(lambda: len(workers(server)) < 2)
        if len(signals) == 1:
            connection.sendall(b"x")
            assert connection.recv(12) == b"HTTP/1.1 422"
        assert server.process.wait(10) == 0
    assert not any(each.is_running() for each in left)
    assert not server.events("worker_ended")
