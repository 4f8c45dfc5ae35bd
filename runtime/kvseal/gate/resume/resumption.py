"""A request that comes back with a binder."""

import time

from aiohttp import web

from kvseal.core.binder import Binder, InvalidBinder
from kvseal.core.boundary import Boundary
from kvseal.core.pod import Pod
from kvseal.gate import metrics
from kvseal.gate.access import Access
from kvseal.gate.drain import Drain
from kvseal.gate.redaction import Unchanged
from kvseal.gate.refusal import Refusal, invalid
from kvseal.gate.relay import relay
from kvseal.gate.replicas import LAST_EVENT, TENANT, NoHolder, Replicas
from kvseal.gate.resume.stream import gone
from kvseal.gate.resume.streams import Streams

RESUMABLE = "X-Kvseal-Resumable"


class Resumption:
    def __init__(self, pod: Pod, streams: Streams, replicas: Replicas, drain: Drain) -> None:
        self._pod, self.streams, self._replicas, self._drain = pod, streams, replicas, drain

    async def for_client(
        self, binder: Binder, request: web.BaseRequest, access: Access
    ) -> web.StreamResponse:
        ring = self._pod.ring()
        vouched = {LAST_EVENT: request.headers[LAST_EVENT], TENANT: binder.tenant_label}
        try:
            if not (holder := self._replicas.other_holder(binder.stream, ring)):
                return await self._continue(binder, request, access)
            # A kubelet tells a stopping pod of no revoked key, so that pod vouches for nobody.
            self._drain.require_admitting()
            reply = await self._replicas.ask(holder, "POST", access.route, vouched)
        except NoHolder as error:
            raise gone(str(error)) from None
        async with reply:
            return await relay(request, reply, Unchanged(), access)

    async def for_replica(self, request: web.BaseRequest, access: Access) -> web.StreamResponse:
        """Continue a stream for another replica, which has checked its caller by the binder."""
        return await self._continue(self.binder_of(request, access), request, access)

    async def _continue(
        self, binder: Binder, request: web.BaseRequest, access: Access
    ) -> web.StreamResponse:
        return await self.streams.send(self.streams.find(binder, access.route), request, access)

    def binder_of(
        self, request: web.BaseRequest, access: Access, caller: Boundary | None = None
    ) -> Binder:
        ring, text = self._pod.ring(), ",".join(request.headers.getall(LAST_EVENT, []))
        try:
            binder = Binder.verify(text, ring, time.time())
            if caller:
                binder.require(caller, ring)
        except InvalidBinder as error:
            metrics.BAD_BINDERS.labels(error.reason).inc()
            raise _refusal(error) from None
        access.tenant_label, access.boundary_digest = binder.tenant_label, binder.boundary_digest
        return binder


def is_asked_for(request: web.BaseRequest) -> bool:
    given = ",".join(request.headers.getall(RESUMABLE, ["false"])).lower()
    if given not in ("true", "false"):
        raise invalid(RESUMABLE, "must be true or false, once")
    return given == "true"


def _refusal(error: InvalidBinder) -> Refusal:
    match error.reason:
        case "expired" | "key":
            return gone("its binder has expired, or the binder's key has")
        case "provenance":
            return gone("it was made by another revision, or in another region")
        case "caller":
            message = "this stream belongs to another tenant, user, agent or session"
            return Refusal(403, "binder_of_another", message)
    message = f"{LAST_EVENT} is not the id of an event that this service sent"
    return Refusal(400, "invalid_binder", message, param=LAST_EVENT)
