"""How a gate was started. What changes while it runs is in the pod's mounted files."""

from dataclasses import dataclass, field
from pathlib import Path

from kvseal.gate import limits


@dataclass(frozen=True, kw_only=True)
class Settings:
    engine: str
    engine_socket: Path
    host: str
    port: int
    admin_host: str
    admin_port: int
    admin_token: str | None = field(default=None, repr=False)
    replica_port: int
    pod_ip: str | None = None
    siblings: tuple[tuple[str, int], ...] = ()
    """The hosts and ports by which other replicas are found. With none, no request moves."""
    tls: Path | None = None
    adapter_tenants: Path | None = None
    media_hosts: frozenset[str] = frozenset()
    pass_fields: frozenset[str] = frozenset()
    model_aliases: tuple[str, ...] = ()
    allowed_origins: frozenset[str] = frozenset()
    max_tenant_requests: int = limits.TENANT_REQUESTS
    """For each tenant that the policy gives no cap."""
    resume_grace: float = 60
    drain_timeout: float = 300
