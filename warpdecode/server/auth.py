"""Guards every route but /health with the API key."""

import hashlib
import hmac

from starlette.types import ASGIApp, Receive, Scope, Send

from warpdecode.protocol import StartupError
from warpdecode.server.errors import ApiError
from warpdecode.server.respond import error_response


class KeyGuard:
    """Stands before the router, so that a new route is guarded without asking to be."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        if not key or key != key.strip() or not (key.isascii() and key.isprintable()):
            raise StartupError(
                "The API key (--api-key or WARPDECODE_API_KEY) must be printable ASCII, not empty "
                "and without spaces around it. To serve without a key, leave both unset."
            )
        self._app = app
        self._digest = _digest(key.encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] == "/health" or self._has_key(scope):
            await self._app(scope, receive, send)
            return
        message = "The API key is missing or wrong. Send it as a bearer token or in x-api-key."
        error = ApiError(message, status=401, code="invalid_api_key")
        response = error_response(error, scope["path"])
        response.headers["WWW-Authenticate"] = "Bearer"
        await response(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        """Either header will do: some clients fill both, one of them with a placeholder."""
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offered = [headers.get(b"x-api-key", b""), token if scheme.lower() == b"bearer" else b""]
        return any(hmac.compare_digest(_digest(key.strip()), self._digest) for key in offered)


def _digest(key: bytes) -> bytes:
    """Comparing digests hides the key's length as well as its content."""
    return hashlib.sha256(key).digest()
