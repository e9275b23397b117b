"""Who may use the service: whoever has the API key or, when there is none, any client but another site's web page."""

import hmac
import ipaddress
import socket
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache

from histovote.service.errors import HttpError
from histovote.service.settings import Settings, parse_site

KEY_HEADER = "X-API-Key"
PROBES = frozenset({"/health/live", "/health/ready", "/v2/health/live", "/v2/health/ready"})
PAGES = frozenset({"/", "/docs", "/openapi.json", "/favicon.ico"})
STATIC = "/static/"

_PORTS = {"http": 80, "https": 443}


def is_public(path: str) -> bool:
    """Whether a path is open without the API key. Any route that is not listed here needs it."""
    return path in PROBES or path in PAGES or path.startswith(STATIC)


def check_access(settings: Settings, method: str, path: str, headers: dict[bytes, bytes]) -> None:
    """A web page can post to any address, and can point its own name at this machine (DNS rebinding) to read answers.

    The first shows in `Origin` and the second in `Host`. With a key, neither matters.
    """
    if settings.api_key is not None:
        if not is_public(path):
            _check_key(headers, settings.api_key.encode())
        return
    host = headers.get(b"host", b"localhost").decode("latin-1")
    if not _is_own_host(host, settings.host, settings.allow_host):
        raise HttpError(
            403,
            "host_not_allowed",
            "The service has no API key, so it answers only to its own name and to IP addresses. "
            "To use this name, start it with --allow-host NAME.",
        )
    if _is_from_other_site(method, host, headers, settings.allow_host):
        raise HttpError(
            403,
            "origin_not_allowed",
            "The service has no API key, so it refuses requests from other sites' pages. "
            "If this page came through your own proxy, start the service with --allow-host NAME.",
        )


def _check_key(headers: dict[bytes, bytes], key: bytes) -> None:
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    offers = [headers.get(KEY_HEADER.lower().encode(), b""), token.strip() if scheme.lower() == b"bearer" else b""]
    if not any(hmac.compare_digest(offer, key) for offer in offers):
        raise HttpError(401, "unauthorized", f"Send the API key as `{KEY_HEADER}` or `Authorization: Bearer`.")


@lru_cache(maxsize=16)
def _is_own_host(host: str, listening: str, allowed: tuple[str, ...]) -> bool:
    name = parse_site(host).name
    with suppress(ValueError):
        ipaddress.ip_address(name)
        return True  # No site can repoint an address.
    return _matches(name, ("localhost", "*.localhost", listening.lower(), socket.gethostname().lower(), *allowed))


def _is_from_other_site(method: str, host: str, headers: dict[bytes, bytes], allowed: tuple[str, ...]) -> bool:
    """A page with another scheme or port is another site's, though it has the same name."""
    # A browser knows best, but it says so only to a secure or local address.
    relation = headers.get(b"sec-fetch-site")
    foreign = relation not in (None, b"same-origin", b"none")
    if b"origin" not in headers:
        return foreign and method not in ("GET", "HEAD")  # Any site may link to the page.
    page, own = parse_site(headers[b"origin"].decode("latin-1")), parse_site(host)
    if foreign or not page.scheme:
        return True
    port = _PORTS[page.scheme] if page.port is None else page.port
    if _matches(page.name, allowed):
        # A proxy may have replaced `Host`, or dropped its port.
        return relation is None and page.name == own.name and own.port not in (None, port)
    if page.name != own.name or relation:
        return page.name != own.name
    # Another site's page can't add this header: the browser would ask first, and be refused.
    scheme = "https" if headers.get(b"x-forwarded-proto", b"").lower().startswith(b"https") else "http"
    return (page.scheme, port) != (scheme, _PORTS[scheme] if own.port is None else own.port)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
