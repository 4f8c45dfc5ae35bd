"""How the gate says no."""

from collections.abc import Mapping

from kvseal.core.errors import KvsealError

ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
RETRY = {"Retry-After": "1"}


class Refusal(KvsealError):
    """A reply that says no.

    The message and `param` may quote the request, so only the client gets them. Logs get `code`
    and `field`, which must be names of ours or the engine's.
    """

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        field: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.field = field
        self.headers = headers

    def for_openai(self) -> dict[str, object]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    def for_anthropic(self) -> dict[str, object]:
        usual = "api_error" if self.status >= 500 else "invalid_request_error"
        kind = ANTHROPIC_TYPES.get(self.status, usual)
        return {"type": "error", "error": {"type": kind, "message": str(self), "code": self.code}}


def unauthenticated(message: str) -> Refusal:
    return Refusal(401, "invalid_api_key", message, headers={"WWW-Authenticate": "Bearer"})


def blocked() -> Refusal:
    return Refusal(403, "tenant_blocked", "this tenant is blocked; ask the service's owner")


def too_many(what: str) -> Refusal:
    message = f"this tenant has {what} in flight here, which is its limit; try again"
    return Refusal(429, "too_many_requests", message, headers=RETRY)


def invalid(param: str, problem: str) -> Refusal:
    return Refusal(400, "invalid_value", f"{param} {problem}", param=param, field=param)


def wrong_method(allowed: str) -> Refusal:
    message = f"this method is refused: the route takes only {allowed}"
    return Refusal(405, "method_refused", message, headers={"Allow": allowed})


def unavailable(code: str, message: str) -> Refusal:
    return Refusal(503, code, f"{message}; try again", headers=RETRY)
