"""The error that every refused or failed request becomes."""

import re
from typing import Any, Self

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    503: "overloaded_error",
}
_QUOTED = re.compile(r"""(?<!\w)(['"])(\\.|\\$|[^\\])*?(\1|$)""")  # As `repr` writes a string.


class ApiError(Exception):
    """An HTTP status with a message for the client. `param` names the field at fault.

    `reason` is for the log, which holds no client's text. So a message either quotes such text
    with `repr`, or is replaced by `logged_as`.
    """

    def __init__(
        self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code
        self.reason = _QUOTED.sub("...", message[:1000])

    def logged_as(self, reason: str) -> Self:
        self.reason = reason
        return self

    def body(self) -> dict[str, Any]:
        """OpenAI's error body."""
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    def anthropic_body(self) -> dict[str, Any]:
        """Anthropic's error body, which also keeps OpenAI's `param` and `code`."""
        other = "api_error" if self.status >= 500 else "invalid_request_error"
        kind = _ANTHROPIC_TYPES.get(self.status, other)
        return {"type": "error", "error": self.body()["error"] | {"type": kind}}


def invalid(param: str, problem: str) -> ApiError:
    return ApiError(f"{param}: {problem}", param)
