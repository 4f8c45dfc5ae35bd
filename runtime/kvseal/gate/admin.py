"""The admin port. Anyone may learn whether the gate is up; all else needs the admin token."""

import hmac
import ipaddress
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from aiohttp import web
from prometheus_client import generate_latest

from kvseal.core.boundary import tenant_label
from kvseal.core.errors import KvsealError
from kvseal.gate import metrics
from kvseal.gate.identity.key_file import digest_of
from kvseal.gate.parts import Gate
from kvseal.gate.ports.pool import Group, Pool

PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"
FORBIDDEN = "this needs the gate's KVSEAL_ADMIN_TOKEN, as a bearer token or as ?token="


@dataclass(frozen=True)
class Admin:
    gate: Gate
    connections: Pool
    host: str
    token: str | None = field(repr=False)

    async def handle(self, request: web.BaseRequest) -> web.Response:
        if request.method not in ("GET", "HEAD"):
            return _text(405, "the admin port takes only GET")
        match request.path:
            case "/healthz":
                return _text(200, "alive")
            case "/readyz":
                return await self._ready(tell_why=self._is_admin(request))
            case "/drained":
                await self.gate.drain.finished.wait()
                return _text(200, "drained")
            case "/status":
                return await self._for_admin(request, self._status)
            case "/usage":
                return await self._for_admin(request, self._usage)
            case "/metrics":
                return await self._for_admin(request, self._metrics)
        return _text(404, "no such route")

    async def _for_admin(
        self, request: web.BaseRequest, answer: Callable[[], Awaitable[web.Response]]
    ) -> web.Response:
        if not self._is_admin(request):
            return _text(403, FORBIDDEN)
        try:
            with self.connections.serving(request, Group("admin")):
                return await answer()
        except KvsealError as error:
            return _text(503, str(error))

    def _is_admin(self, request: web.BaseRequest) -> bool:
        """Whether it has the token or, with none set, the port listens only on loopback.

        Who calls does not count, since a mesh's proxy calls on loopback.
        """
        if self.token is None:
            return _is_loopback(self.host)
        bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
        given = request.query.get("token", bearer)
        return given.isascii() and hmac.compare_digest(digest_of(given), digest_of(self.token))

    async def _ready(self, *, tell_why: bool) -> web.Response:
        await self.gate.engine.probe_briefly()
        try:
            self.gate.require_ready()
        except KvsealError as error:
            return _text(503, (self.gate.engine.fault or str(error)) if tell_why else "not ready")
        return _text(200, "ready")

    async def _status(self) -> web.Response:
        gate, tenants = self.gate, self.gate.tenants
        # The engine is asked first, so that the rest is no older than its answer.
        engine = await gate.engine.status()
        # This drops the stale buffers that nobody reads. The others are counted.
        await gate.sweep()
        ring, policy = gate.pod.ring(), gate.pod.policy()
        stale = tenants.stale(ring, policy) + gate.resumption.streams.stale
        seen, used = filter(tenants.has_seen, policy.tenants), gate.totals.all
        return web.json_response(
            {
                "revision": gate.pod.provenance.revision,
                "currentKey": ring.current.id,
                "keys": list(ring.keys),
                "policy": policy.digest,
                "adapters": gate.adapters().digest,
                "engine": engine,
                "fault": engine.get("fault") if engine else None,
                "store": engine.get("store") if engine else None,
                "usage": {"promptTokens": used.prompt_tokens, "cachedTokens": used.cached_tokens},
                "staleRequests": stale.total(),
                "staleRequestsByTenant": {tenant_label(ring, t): n for t, n in stale.items()},
                "tenantsSeen": tenants.seen,
                "policyTenantsSeen": [tenant_label(ring, tenant) for tenant in seen],
            }
        )

    async def _usage(self) -> web.Response:
        return web.json_response(self.gate.totals.report())

    async def _metrics(self) -> web.Response:
        text = generate_latest(metrics.REGISTRY) + await self.gate.engine.scrape()
        return web.Response(body=text, headers={"Content-Type": PROMETHEUS_TEXT})


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _text(status: int, line: str) -> web.Response:
    return web.Response(status=status, text=f"{line}\n")
