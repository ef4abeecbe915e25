"""Authenticates requests, and limits the type, size and depth of their bodies."""

import contextlib
import ipaddress
import json
import secrets
from typing import Any

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from moejax.server.errors import APIError
from moejax.text.conversation import list_values_at_depth

_MAX_JSON_DEPTH = 128


class AuthMiddleware:
    """Checks the API key or, on loopback without a key, the `Host` header.

    It also provides `request.state.cleanup`, an `ExitStack` that is closed however the request
    ends, and after the last chunk of a streamed response.
    """

    def __init__(self, app: ASGIApp, api_key: str | None, is_loopback: bool) -> None:
        self._app = app
        self._api_key = api_key
        self._is_loopback = is_loopback

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == "/health":
            return await self._app(scope, receive, send)
        request = Request(scope)
        if error := self._find_access_error(request):
            return await error.to_response()(scope, receive, send)
        with contextlib.ExitStack() as request.state.cleanup:
            return await self._app(scope, receive, send)

    def _find_access_error(self, request: Request) -> APIError | None:
        if self._api_key:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            is_match = secrets.compare_digest(key.strip().encode("latin-1"), self._api_key.encode())
            if scheme.lower() != "bearer" or not is_match:
                return APIError(401, "the API key is missing or incorrect", code="invalid_api_key")
        elif self._is_loopback:
            # With DNS rebinding, a web page could otherwise read the responses.
            host = request.headers.get("host", "localhost")
            if not _is_localhost_or_address(host):
                message = (
                    f"Host must be localhost or an IP address, not {host:.100}, unless the server "
                    "has an API key (--api-key)"
                )
                return APIError(403, message)
        return None


def _is_localhost_or_address(host: str) -> bool:
    """Returns whether the `Host` header `host` is immune to DNS rebinding."""
    name = (host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]).lower()
    with contextlib.suppress(ValueError):
        return bool(ipaddress.ip_address(name))
    return name == "localhost" or name.endswith(".localhost")


async def read_json_body(request: Request, max_bytes: int) -> Any:
    """Returns the parsed body of `request`, or raises `APIError`."""
    # A web page can post other content types without a CORS preflight request.
    content_type = request.headers.get("content-type", "").partition(";")[0]
    if content_type.strip().lower() != "application/json":
        raise APIError(415, "the Content-Type must be application/json")
    size_error = APIError(
        413, f"the request body is larger than the limit of {max_bytes} bytes (--max-body)"
    )
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise size_error
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            raise size_error
    try:
        content = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise APIError(400, f"the request body is not valid JSON: {error}") from None
    # The parser accepts JSON that is deep enough to overflow the stack of later code.
    deep_values = list_values_at_depth(content, _MAX_JSON_DEPTH)
    if any(isinstance(value, dict | list) for value in deep_values):
        raise APIError(400, f"the request body must not be nested more than {_MAX_JSON_DEPTH} deep")
    return content
