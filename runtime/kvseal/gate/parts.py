"""The parts of a gate that outlive a request."""

from collections.abc import Callable
from dataclasses import dataclass

from kvseal.core.pod import Pod
from kvseal.gate.adapters import AdapterTenants
from kvseal.gate.drain import Drain
from kvseal.gate.engine import Engine
from kvseal.gate.identity import Authenticator
from kvseal.gate.ports.pool import Pool
from kvseal.gate.refusal import Refusal
from kvseal.gate.replicas import Replicas
from kvseal.gate.resume.resumption import Resumption
from kvseal.gate.revocation import Revocation
from kvseal.gate.routing.hop import Hop
from kvseal.gate.routing.router import Router
from kvseal.gate.routing.siblings import Siblings
from kvseal.gate.screening.routes import Routes
from kvseal.gate.screening.workers import Workers
from kvseal.gate.settings import Settings
from kvseal.gate.stored.responses import StoredResponses
from kvseal.gate.tenants import Tenants
from kvseal.gate.usage.log import UsageLog
from kvseal.gate.usage.totals import Totals


@dataclass(frozen=True, kw_only=True)
class Gate:
    settings: Settings
    pod: Pod
    authenticator: Authenticator
    revocation: Revocation
    adapters: Callable[[], AdapterTenants]
    engine: Engine
    routes: Routes
    workers: Workers
    tenants: Tenants
    replicas: Replicas
    siblings: Siblings
    router: Router
    hop: Hop
    resumption: Resumption
    responses: StoredResponses
    connections: Pool
    drain: Drain
    usage_log: UsageLog
    totals: Totals

    def require_files(self) -> None:
        """Raise ConfigError unless every mounted file loads."""
        self.pod.ring()
        self.pod.policy()
        self.adapters()
        self.authenticator.check()

    def require_ready(self) -> None:
        """Raise KvsealError, with the cause, unless new requests should be sent here."""
        if self.drain.begun:
            raise Refusal(503, "draining", "the gate is draining")
        self.require_files()
        self.engine.require_healthy()

    async def sweep(self) -> None:
        """Drop what has expired, and what the policy or the keyring no longer allows."""
        await self.revocation.sweep()
        await self.resumption.streams.sweep()
        await self.responses.store.sweep()
