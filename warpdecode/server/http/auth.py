"""Decides who may use the server: the holders of an API key, and which web pages."""

import hashlib
import hmac
import re
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from warpdecode.options import ServerOptions
from warpdecode.server.errors import ApiError
from warpdecode.server.respond import error_response

KEY_INDEX = "warpdecode.key_index"  # In a request's scope: which of the keys it came with.
_LOCAL_PAGE = r"https?://(([a-z0-9_-]+\.)*localhost|127(\.[0-9]{1,3}){3}|\[::1\])(:[0-9]+)?"
_WEB_VIEW = r"(app|file|tauri|vscode-file|vscode-webview)://.*"  # No website can have these.
# An address, a name of one word, or a name in a domain that nobody can register.
_PRIVATE_HOST = re.compile(r"[0-9.]+|\[.*\]|[^.]*|.*\.(localhost|local|internal)")


class KeyGuard:
    """Requires a key on every path but /health. It wraps the router, so new routes are covered."""

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        self._digests = [_digest(key.encode()) for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] == "/health":
            await self._app(scope, receive, send)
        elif (index := self._find_key(scope)) is not None:
            scope[KEY_INDEX] = index
            await self._app(scope, receive, send)
        else:
            message = "The API key is missing or wrong. Send it as a bearer token or in x-api-key."
            error = ApiError(message, status=401, code="invalid_api_key")
            response = error_response(error, scope)
            response.headers["WWW-Authenticate"] = "Bearer"
            await response(scope, receive, send)

    def _find_key(self, scope: Scope) -> int | None:
        """Either header will do: some clients fill both, one of them with a placeholder."""
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        for key in (headers.get(b"x-api-key", b""), token if scheme.lower() == b"bearer" else b""):
            offered = _digest(key.strip())
            for index, digest in enumerate(self._digests):
                if hmac.compare_digest(offered, digest):
                    return index
        return None


def _digest(key: bytes) -> bytes:
    """Comparing digests hides the key's length as well as its content."""
    return hashlib.sha256(key).digest()


def with_cors(app: ASGIApp, origins: Sequence[str]) -> CORSMiddleware:
    """Let local pages, editors' web views and `origins` read replies. It answers preflights."""
    return CORSMiddleware(
        app,
        allow_origins=origins,
        allow_origin_regex=f"{_LOCAL_PAGE}|{_WEB_VIEW}",
        allow_methods=["*"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=["x-request-id", "Retry-After"],
    )


class OriginGuard:
    """Refuses foreign web pages if there is no key. CORS alone would only hide the reply."""

    def __init__(self, cors: CORSMiddleware, options: ServerOptions) -> None:
        self._cors, self._options = cors, options

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        origin = self._origin(scope) if scope["type"] == "http" else None
        if origin is None or self._cors.is_allowed_origin(origin):
            await self._cors(scope, receive, send)
            return
        message = (
            f"This server has no API key, so it refuses the origin {origin[:200]!r}. "
            "Start it with a key, or name the origin in --allowed-origins."
        )
        error = ApiError(message, status=403, code="origin_not_allowed").logged_as(message)
        await error_response(error, scope)(scope, receive, send)

    def _origin(self, scope: Scope) -> str | None:
        """A site that points its own name at 127.0.0.1 (DNS rebinding) sends GETs with no Origin.

        Their Host gives it away: a public name with our own port. A proxy that passes Host on has
        a port of its own, and with --no-api-key other machines may know us by any name.
        """
        headers = Headers(scope=scope)
        if "origin" in headers or self._options.no_api_key:
            return headers.get("origin")
        host = headers.get("host", "").lower()
        name, _, port = host.rpartition(":") if ":" in host else (host, "", "80")
        is_ours = name == self._options.host.lower() or _PRIVATE_HOST.fullmatch(name)
        return f"http://{host}" if port == str(scope["server"][1]) and not is_ours else None
