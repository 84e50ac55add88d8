"""Guards every route but /health with the API keys."""

import hashlib
import hmac
from collections.abc import Sequence

from starlette.types import ASGIApp, Receive, Scope, Send

from warpdecode.server.errors import ApiError
from warpdecode.server.respond import error_response

KEY_INDEX = "warpdecode.key_index"  # In a request's scope: which of the keys it came with.


class KeyGuard:
    """Stands before the router, so that a new route is guarded without asking to be."""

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
            response = error_response(error, scope["path"])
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
