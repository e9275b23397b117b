"""`Host` and `Origin`. The names here are only sent as headers: nothing connects to them."""

import re
import socket
from contextlib import nullcontext
from pathlib import Path

import pytest

from histovote.service.errors import HttpError
from histovote.service.middleware import check_access
from histovote.service.settings import Settings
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


@pytest.mark.parametrize(
    ("host", "origin", "more", "status"),
    [
        ("192.0.2.5:8323", "http://192.0.2.5", {}, 403),
        ("192.0.2.5:8323", "https://192.0.2.5", {}, 403),
        ("192.0.2.5:8323", "https://192.0.2.5:8323", {}, 403),
        ("192.0.2.5", "http://192.0.2.5:8323", {}, 403),
        ("192.0.2.5", "https://192.0.2.5", {}, 403),
        ("[::1]:8323", "http://[::1]", {}, 403),
        ("localhost:8000", "localhost:8000", {}, 403),
        ("localhost", "http://localhost", {"Sec-Fetch-Site": "cross-site"}, 403),
        ("localhost", None, {"Sec-Fetch-Site": "same-site"}, 403),
        ("127.0.0.1:8000", "https://site.example", {"Sec-Fetch-Site": "same-origin"}, 403),
        ("lab.example:8000", "http://lab.example:8888", {}, 403),
        ("lab.example:8000", "http://lab.example", {}, 403),
        ("lab.example", "https://lab.example:8888", {"Sec-Fetch-Site": "same-site"}, 403),
        ("192.0.2.5:8323", "http://192.0.2.5:8323", {}, 200),
        ("192.0.2.5:80", "http://192.0.2.5", {}, 200),
        ("192.0.2.5", "https://192.0.2.5", {"X-Forwarded-Proto": "https"}, 200),
        ("192.0.2.5", "https://192.0.2.5:8443", {"Sec-Fetch-Site": "same-origin"}, 200),
        ("lab.example", "http://lab.example:8080", {}, 200),
        ("lab.example:443", "https://lab.example", {}, 200),
        ("127.0.0.1:8000", "https://lab.example", {"Sec-Fetch-Site": "same-origin"}, 200),
    ],
)
def test_a_page_at_another_port_or_scheme_is_another_sites(host, origin, more, status):
    named = {"Host": host, "Origin": origin} | more
    headers = {name.lower().encode(): value.encode() for name, value in named.items() if value}
    for method in ("POST", "PATCH", "DELETE"):
        with pytest.raises(HttpError, match="other sites") if status == 403 else nullcontext():
            check_access(Settings(allow_host=("lab.example",)), method, URL, headers)


def test_any_site_may_link_to_the_page_but_not_post_to_it(server):
    assert server.client.get("/", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 200
    assert outcome(server.client, "192.0.2.5:8323", "http://192.0.2.5") == (403, "origin_not_allowed")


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


def test_with_a_key_any_name_will_do(start):
    client = start(api_key="sesame")
    assert client.get("/health/ready", headers={"Host": "192.0.2.7:8000"}).status_code == 200
    client.headers["Authorization"] = "Bearer sesame"
    assert client.get("/metrics", headers={"Host": "192.0.2.7:8000"}).status_code == 200
    assert outcome(client, "histovote.lab.svc.cluster.local", "https://lab.example") == "ok"
