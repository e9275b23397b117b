"""`Host` and `Origin`. The names here are only sent as headers: nothing connects to them."""

import re
import socket
from pathlib import Path

import pytest

from tests.serving import encode
from tests.synthetic import make_tile

URL = "/api/v1/predict"
TILE = encode(make_tile())
ROOT = Path(__file__).parents[2]


def outcome(client, host, origin=None):
    response = client.post(URL, content=TILE, headers={"Host": host} | ({"Origin": origin} if origin else {}))
    return "ok" if response.status_code == 200 else (response.status_code, response.json()["error"]["code"])


@pytest.mark.parametrize(
    "host",
    ["localhost", "LocalHost.:8000", "a.localhost", "127.0.0.1:1", "[::1]:8000", "192.0.2.7", socket.gethostname()],
)
def test_its_own_names_and_any_address_are_answered(server, host):
    assert outcome(server.client, host) == outcome(server.client, host, f"http://{host}") == "ok"


@pytest.mark.parametrize(
    "host", ["site.example", "site", "localhost.site.example", "127.0.0.1.example:80", "site.example@localhost", ""]
)
def test_another_host_is_refused_on_every_route(server, host):
    assert outcome(server.client, host) == (403, "host_not_allowed")
    for path in ("/", "/metrics", "/health/ready", "/api/v1/models", "/v2"):
        assert server.client.get(path, headers={"Host": host}).status_code == 403


@pytest.mark.parametrize("origin", ["https://site.example", "null", "http://192.0.2.7", "http://127.0.0.1.example"])
def test_another_sites_page_is_refused(server, origin):
    assert outcome(server.client, "127.0.0.1:8000", origin) == (403, "origin_not_allowed")


def test_allow_host_takes_names_as_people_type_them(registry, serve):
    client = serve(registry.root, "--allow-host", "https://Lab.example:8443/", "--allow-host", "a,*.b.example").client
    for host in ("lab.example", "a:8000", "x.b.example"):
        # A proxy may pass on the name, or replace it with the service's address.
        assert outcome(client, host) == outcome(client, "127.0.0.1", f"https://{host}") == "ok"
    assert outcome(client, "xb.example") == (403, "host_not_allowed")


def test_compose_allows_the_names_of_its_services(registry, serve):
    [names] = re.findall(r"HISTOVOTE_ALLOW_HOST=([^$]*)", (ROOT / "docker-compose.yml").read_text())
    client = serve(registry.root, env={"HISTOVOTE_ALLOW_HOST": names}).client
    assert {outcome(client, f"{host}:8000") for host in ("cpu", "gpu", "127.0.0.1", "localhost")} == {"ok"}
    assert outcome(client, "site.example") == (403, "host_not_allowed")


def test_with_a_key_any_name_will_do_as_in_the_kubernetes_example(start):
    assert "name: HISTOVOTE_API_KEY" in (ROOT / "docs/operations.md").read_text()
    client = start(api_key="sesame")
    assert client.get("/health/ready", headers={"Host": "192.0.2.7:8000"}).status_code == 200
    client.headers["Authorization"] = "Bearer sesame"
    assert client.get("/metrics", headers={"Host": "192.0.2.7:8000"}).status_code == 200
    assert outcome(client, "histovote.lab.svc.cluster.local", "https://lab.example") == "ok"
