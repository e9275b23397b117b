"""A shorter way to the routes that classify. FastAPI's routing and query parsing cost more than decoding a tile."""

from collections.abc import Iterable
from functools import lru_cache
from inspect import signature

from fastapi.routing import APIRoute
from pydantic import ValidationError
from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from histovote.service.middleware import route_path
from histovote.service.options import Options


class DirectRoutes:
    """Calls a POST route's function itself. The function may take the request, the path's parts and `options`.

    Any other request goes to FastAPI, as does one with a wrong option, so FastAPI words that error.
    """

    def __init__(self, app: ASGIApp, routes: Iterable[BaseRoute]) -> None:
        self._app = app
        posts = [route for route in routes if isinstance(route, APIRoute) and route.methods == {"POST"}]
        self._routes = [(route, "options" in signature(route.endpoint).parameters) for route in posts]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST" and (options := _read_options(scope["query_string"])):
            path = route_path(scope)
            for route, takes_options in self._routes:
                if found := route.path_regex.match(path):
                    scope["route"] = route
                    arguments = found.groupdict() | ({"options": options} if takes_options else {})
                    response = await route.endpoint(Request(scope, receive), **arguments)
                    return await response(scope, receive, send)  # type: ignore[no-any-return]
        return await self._app(scope, receive, send)


@lru_cache(maxsize=16)
def _read_options(query: bytes) -> Options | None:
    try:
        return Options.model_validate(dict(QueryParams(query)))
    except ValidationError:
        return None
