"""What is recorded of each request. Nothing in it is text that a client wrote."""

import json
import logging
import secrets
import time
from dataclasses import dataclass, field

from kvseal.gate import metrics

CLIENT_LEFT = 499  # nginx's status for it

log = logging.getLogger(__name__)


@dataclass
class Access:
    """A request's line, filled in by its stages. Until it is answered, it reads as aborted."""

    request_id: str = field(default_factory=lambda: secrets.token_hex(16))
    route: str = "other"
    tenant_label: str | None = None
    boundary_digest: str | None = None
    dropped_fields: int = 0
    cached_tokens: int | None = None
    status: int = CLIENT_LEFT
    outcome: str = "aborted"
    started: float = field(default_factory=time.monotonic)
    reply_headers: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.reply_headers["X-Request-Id"] = self.request_id

    @property
    def answered(self) -> bool:
        return self.status != CLIENT_LEFT

    def record(self) -> None:
        metrics.REQUESTS.labels(self.route, self.status, self.outcome).inc()
        line = {
            "requestId": self.request_id,
            "route": self.route,
            "status": self.status,
            "outcome": self.outcome,
            "tenantLabel": self.tenant_label,
            "boundaryDigest": self.boundary_digest,
            "droppedFields": self.dropped_fields,
            "cachedTokens": self.cached_tokens,
            "seconds": round(time.monotonic() - self.started, 3),
        }
        log.info("%s", json.dumps(line))
