"""The access log: one line of JSON for each request. Only its two ids come from a client."""

import contextlib
import json
import re
import secrets
import sys
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Self

from aiohttp import web

from kvseal.gate import limits

CLIENT_LEFT = 499  # nginx's status for it
REQUEST_ID = re.compile(rf"[A-Za-z0-9._:=+/;-]{{1,{limits.REQUEST_ID_CHARACTERS}}}")
# W3C Trace Context, version 00. Neither id may be all zeros.
TRACEPARENT = re.compile(r"00-(?!0{32})([0-9a-f]{32})-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")


@dataclass(kw_only=True, slots=True)
class Access:
    """A request's line, filled in by its stages. Until it is answered, it reads as aborted."""

    request_id: str
    """The client's or its gateway's, if it sent one, and otherwise the same as `own_id`."""
    own_id: str
    """What the engine knows it by. Engines share ids among tenants, so no client may choose it."""
    traceparent: str | None = None
    route: str = "other"
    status: int = CLIENT_LEFT
    outcome: str = "aborted"
    refused_field: str | None = None
    dropped_fields: int = 0
    tenant_label: str | None = None
    boundary_digest: str | None = None
    model: str | None = None
    """The served model or adapter that it is counted under. None for another replica's request."""
    elsewhere: bool = False
    """Whether the line is another replica's to write: it has the request, or was only asking."""
    reached_engine: bool = False
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    first_token_seconds: float | None = None
    seconds: float = 0
    reply_headers: dict[str, str] = field(default_factory=dict)
    began_at: float = field(default_factory=time.time)
    _began: float = field(default_factory=time.monotonic)

    @classmethod
    def of(cls, request: web.BaseRequest) -> Self:
        own_id = secrets.token_hex(16)
        request_id = _well_formed(request, "X-Request-Id", REQUEST_ID) or own_id
        return cls(
            request_id=request_id,
            own_id=own_id,
            traceparent=_well_formed(request, "traceparent", TRACEPARENT),
            reply_headers={"X-Request-Id": request_id},
        )

    @property
    def answered(self) -> bool:
        return self.status != CLIENT_LEFT

    def end(self) -> None:
        self.seconds = time.monotonic() - self._began

    def write(self) -> None:
        first = self.first_token_seconds
        line = {
            "requestId": self.request_id,
            "time": datetime.fromtimestamp(self.began_at, UTC).isoformat(timespec="milliseconds"),
            "engineRequestId": self.own_id if self.reached_engine else None,
            "traceId": self.traceparent and self.traceparent.split("-")[1],
            "route": self.route,
            "status": self.status,
            "outcome": self.outcome,
            "field": self.refused_field,
            "droppedFields": self.dropped_fields,
            "tenantLabel": self.tenant_label,
            "boundaryDigest": self.boundary_digest,
            "model": self.model,
            "promptTokens": self.prompt_tokens,
            "cachedTokens": self.cached_tokens,
            "completionTokens": self.completion_tokens,
            "firstTokenSeconds": first and round(first, 3),
            "seconds": round(self.seconds, 3),
        }
        # Not through `logging`, which would add a prefix and cost more than all the rest.
        with contextlib.suppress(OSError):
            sys.stderr.write(f"{json.dumps(line)}\n")


def _well_formed(request: web.BaseRequest, header: str, form: re.Pattern[str]) -> str | None:
    values = request.headers.getall(header, [])
    return values[0] if len(values) == 1 and form.fullmatch(values[0]) else None
