"""Who may use the service: whoever has the API key or, when there is none, any client but another site's web page."""

import hmac
import ipaddress
import re
import socket
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import lru_cache

from histovote.service.errors import HttpError
from histovote.service.settings import Settings, host_name

KEY_HEADER = "X-API-Key"
PROBES = frozenset({"/health/live", "/health/ready", "/v2/health/live", "/v2/health/ready"})
PAGES = frozenset({"/", "/docs", "/openapi.json", "/favicon.ico"})
STATIC = "/static/"


def is_public(path: str) -> bool:
    """Whether a path is open without the API key. Any route that is not listed here needs it."""
    return path in PROBES or path in PAGES or path.startswith(STATIC)


def check_access(settings: Settings, path: str, headers: dict[bytes, bytes]) -> None:
    if settings.api_key is None:
        _check_site(headers.get(b"host"), headers.get(b"origin"), settings.host, settings.allow_host)
    elif not is_public(path):
        _check_key(headers, settings.api_key.encode())


def check_own_page(settings: Settings, headers: Mapping[str, str]) -> None:
    """For a request that writes. With no key, a page at another port of this machine is another site's too."""
    origin = headers.get("origin", "")
    if settings.api_key is not None or (origin and _matches(host_name(origin), settings.allow_host)):
        return
    ports = {found[1] for text in (origin, headers.get("host", "")) if (found := re.search(r":(\d+)$", text))}
    # Only to a secure or local address does a browser say where a request is from.
    if headers.get("sec-fetch-site", "same-site" if len(ports) > 1 else "none") not in ("same-origin", "none"):
        raise HttpError(
            403, "origin_not_allowed", "The service has no API key, so only its own page may change things."
        )


def _check_key(headers: dict[bytes, bytes], key: bytes) -> None:
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    offers = [headers.get(KEY_HEADER.lower().encode(), b""), token.strip() if scheme.lower() == b"bearer" else b""]
    if not any(hmac.compare_digest(offer, key) for offer in offers):
        raise HttpError(401, "unauthorized", f"Send the API key as `{KEY_HEADER}` or `Authorization: Bearer`.")


@lru_cache(maxsize=16)
def _check_site(host: bytes | None, origin: bytes | None, listening: str, allowed: tuple[str, ...]) -> None:
    """A web page can post to any address, and can point its own name at this machine (DNS rebinding) to read answers.

    The first shows in `Origin` and the second in `Host`. An IP address in `Host` is safe, since no site can repoint it.
    """
    name = None if host is None else host_name(host.decode("latin-1"))
    own = ("localhost", "*.localhost", listening.lower(), socket.gethostname().lower())
    if name is not None and not _is_address(name) and not _matches(name, own + allowed):
        raise HttpError(
            403,
            "host_not_allowed",
            "The service has no API key, so it answers only to its own name and to IP addresses. "
            "To use this name, start it with --allow-host NAME.",
        )
    if origin is not None and (site := host_name(origin.decode("latin-1"))) != name and not _matches(site, allowed):
        raise HttpError(
            403,
            "origin_not_allowed",
            "The service has no API key, so it refuses requests from other sites' pages. "
            "If this page came through your own proxy, start the service with --allow-host NAME.",
        )


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
