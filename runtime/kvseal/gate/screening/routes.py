"""What becomes of each route. One that is not served is refused, whatever the engine offers."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from kvseal.core.encoding import Field
from kvseal.gate.refusal import Refusal, wrong_method
from kvseal.gate.screening import opening, responses
from kvseal.gate.screening.document import Document
from kvseal.gate.screening.rules import Rules, refused_by

MODELS = "/v1/models"
RESPONSES = "/v1/responses"
# The gate answers this one from its own memory.
STORED = "/v1/responses/{response_id}"
STORED_PATH = re.compile(r"/v1/responses/([\w-]+)", re.ASCII)

# Why a route is refused.
CONTROL = "it controls the engine for every tenant"
MEASURED = "the engine serves only the weights and adapters that were measured"
OWNERS = "it is for the service's owner, who has the admin port"
UNSALTED = "the engine takes no salt on it, so it has no boundary"
UNSCREENED = (
    "the gate does not screen its fields; use the OpenAI or Anthropic route for the same work"
)
UNKNOWN = "the gate does not know it, so cannot keep it within a tenant's boundary"

_REFUSED_FOR_ALL = {
    CONTROL: """
        /start_profile /stop_profile /scale_elastic_ep /is_scaling_elastic_ep
        /checkpoint/prepare /checkpoint/restore /checkpoint/status
    """,
    MEASURED: "/update_weight_version",
    OWNERS: """
        /health /health_generate /ping /ready /metrics /server_info /kvseal/status /kvseal/usage
        /docs /docs/oauth2-redirect /redoc /openapi.json
    """,
    UNSALTED: "/v2/embed /v1/audio/transcriptions /v1/realtime",
    UNSCREENED: "/invocations /v1/systemone /v1/decisions",
    responses.FOREGROUND: "/v1/responses/*/cancel",
}


@dataclass(frozen=True)
class Route:
    """A served path, and how its body is screened.

    A POST that never runs the model is salted all the same, since the engine takes no other.
    """

    path: str
    rules: Rules | None
    """The rule for each field. None for a GET, which has no body."""
    opening: Callable[[Document], list[Field]] = opening.of_nothing
    check: Callable[[Document], None] = lambda _: None
    """A check of the whole body, for what no field shows by itself."""

    @property
    def method(self) -> str:
        return "GET" if self.rules is None else "POST"


class Routes:
    """One engine's routes. `refused` gives paths by their reason; a `*` stands for anything."""

    def __init__(self, served: Iterable[Route], refused: Mapping[str, str]) -> None:
        self.served = {route.path: route for route in served}
        self.refused_fields = {
            name for route in self.served.values() for name in refused_by(route.rules or {})
        }
        """The top-level fields that any route refuses."""
        reasons = *_REFUSED_FOR_ALL.items(), *refused.items()
        self._refused = {path: reason for reason, paths in reasons for path in paths.split()}
        self._patterns = [path for path in self._refused if "*" in path]

    def find(self, method: str, path: str) -> Route:
        route = self.served.get(path)
        if route is None:
            raise Refusal(404, "route_refused", f"this route is refused: {self.reason_for(path)}")
        if method != route.method:
            raise wrong_method(route.method)
        return route

    def reason_for(self, path: str) -> str:
        listed = next((pattern for pattern in self._patterns if fnmatchcase(path, pattern)), path)
        return self._refused.get(listed, UNKNOWN)

    def stored_id(self, path: str) -> str | None:
        found = STORED_PATH.fullmatch(path)
        return found[1] if found and path not in self._refused else None
