"""The way of one request through the gate."""

import contextlib
import functools
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from aiohttp import web

from kvseal.core.binder import Binder
from kvseal.core.boundary import tenant_label
from kvseal.core.errors import ConfigError
from kvseal.core.pod import Pod
from kvseal.gate import body, metrics
from kvseal.gate.access import Access
from kvseal.gate.adapters import AdapterTenants
from kvseal.gate.dispatch import Dispatch
from kvseal.gate.drain import Drain
from kvseal.gate.engine import Engine
from kvseal.gate.identity import Authenticator
from kvseal.gate.ports.pool import Group, Pool
from kvseal.gate.redaction import EventRedactor, Filter, Redactor
from kvseal.gate.refusal import Refusal, blocked, unauthenticated, unavailable
from kvseal.gate.relay import EVENTS, in_pieces, relay, whole
from kvseal.gate.replicas import LAST_EVENT, TENANT, Replicas
from kvseal.gate.resume import resumption
from kvseal.gate.resume.resumption import Resumption
from kvseal.gate.revocation import Revocation
from kvseal.gate.salting import Caller
from kvseal.gate.screening.routes import MODELS, RESPONSES, STORED, Route, Routes
from kvseal.gate.screening.screened import Screened
from kvseal.gate.screening.workers import Workers
from kvseal.gate.stored.responses import Responses
from kvseal.gate.stored.tap import Tap
from kvseal.gate.tenants import Tenants

Serve = Callable[[web.BaseRequest, str | None, Access], Awaitable[web.StreamResponse]]

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    pod: Pod
    authenticator: Authenticator
    revocation: Revocation
    adapters: Callable[[], AdapterTenants]
    engine: Engine
    routes: Routes
    dispatch: Dispatch
    workers: Workers
    tenants: Tenants
    replicas: Replicas
    resumption: Resumption
    responses: Responses
    connections: Pool
    drain: Drain

    def require_files(self) -> None:
        self.pod.ring()
        self.pod.policy()
        self.adapters()
        self.authenticator.check()

    async def sweep(self) -> None:
        """Drop what has expired, and what the policy or the keyring no longer allows."""
        await self.revocation.sweep()
        await self.resumption.streams.sweep()
        await self.responses.shelf.sweep()

    async def handle_client(self, request: web.BaseRequest) -> web.StreamResponse:
        return await self._handle(request, self._serve_client)

    async def handle_replica(self, request: web.BaseRequest) -> web.StreamResponse:
        response = await self._handle(request, self._serve_replica)
        # Each request has its own handshake, so none gets by on a keyring that has been replaced.
        response.force_close()
        return response

    async def _handle(self, request: web.BaseRequest, serve: Serve) -> web.StreamResponse:
        access, path = Access(), request.rel_url.raw_path
        if (stored := self.routes.stored_id(path)) or path in self.routes.served:
            access.route = STORED if stored else path
        try:
            with self.drain.awaiting(), metrics.IN_FLIGHT.track_inprogress():
                response = await serve(request, stored, access)
        except Refusal as refusal:
            response = _refuse(refusal, request, access)
        except ConfigError:
            # The cause names paths in the pod, so it goes to the log and the admin port instead.
            fault = unavailable("files_unavailable", "the gate's files do not load")
            response = _refuse(fault, request, access)
        except Exception:
            log.exception("request %s met a fault in the gate", access.request_id)
            response = _refuse(Refusal(500, "gate_failed", "the gate met a fault"), request, access)
        finally:
            access.record()
        # Only a client that is let in may keep its connection.
        if self.drain.begun or access.tenant_label is None or access.status in (401, 403):
            response.force_close()
        return response

    async def _serve_replica(
        self, request: web.BaseRequest, stored: str | None, access: Access
    ) -> web.StreamResponse:
        access.reply_headers["Connection"] = "close"
        with self.connections.serving(request, Group("replicas", request.headers.get(TENANT, ""))):
            if stored:
                return await self.responses.for_replica(stored, request, access)
            return await self.resumption.for_replica(request, access)

    async def _serve_client(
        self, request: web.BaseRequest, stored: str | None, access: Access
    ) -> web.StreamResponse:
        if stored or LAST_EVENT not in request.headers:
            self.drain.require_admitting()
        caller = await self._identify(request, access)
        tenant = caller.identity.tenant
        with self.connections.serving(request, Group("tenant", tenant)):
            async with self.revocation.watching(caller.identity):
                if stored:
                    return await self._fetch(request, stored, caller, access)
                route = self.routes.find(request.method, request.rel_url.raw_path)
                if LAST_EVENT in request.headers:
                    return await self._resume(request, caller, access)
                with contextlib.ExitStack() as held:
                    held.enter_context(self.tenants.admit(tenant))
                    return await self._begin(request, route, caller, access, held)

    async def _identify(self, request: web.BaseRequest, access: Access) -> Caller:
        self.authenticator.check()
        identity = await self.authenticator.authenticate(request)
        access.tenant_label = tenant_label(self.pod.ring(), identity.tenant)
        self.tenants.note(identity.tenant)
        if self.pod.policy().for_tenant(identity.tenant).blocked:
            raise blocked()
        return Caller.of(request, identity, self.pod.provenance)

    async def _judge_again(
        self, request: web.BaseRequest, access: Access, tenant: str, adapters: Sequence[str] = ()
    ) -> Caller:
        """A body can take minutes to come, so what let the request in may have lapsed."""
        caller = await self._identify(request, access)
        if caller.identity.tenant != tenant:
            raise unauthenticated("the credential changed hands while the request was being sent")
        if adapters and self.engine.may_have_adapters:
            self.adapters().require(tenant, adapters)
        return caller

    async def _fetch(
        self, request: web.BaseRequest, id_: str, caller: Caller, access: Access
    ) -> web.StreamResponse:
        tenant = caller.identity.tenant
        with self.tenants.admit(tenant), self.tenants.holding_body(tenant) as hold:
            return await self.responses.for_client(id_, caller, hold, request, access)

    async def _resume(
        self, request: web.BaseRequest, caller: Caller, access: Access
    ) -> web.StreamResponse:
        """It takes no second place among the tenant's requests: a stream has only one reader."""
        binder = self.resumption.binder_of(request, access, caller.boundary)
        # We have no use for the body, but a client reads nothing until it has sent it.
        if request.can_read_body:
            with self.tenants.holding_body(caller.identity.tenant) as hold:
                await body.read(request, hold)
            await self._judge_again(request, access, caller.identity.tenant)
        return await self.resumption.for_client(binder, request, access)

    async def _begin(
        self,
        request: web.BaseRequest,
        route: Route,
        caller: Caller,
        access: Access,
        held: contextlib.ExitStack,
    ) -> web.StreamResponse:
        self.engine.require_healthy()
        tenant, resumable = caller.identity.tenant, resumption.is_asked_for(request)
        with contextlib.ExitStack() as holding:
            hold = holding.enter_context(self.tenants.holding_body(tenant))
            screened, keep = Screened(), None
            if route.method == "POST":
                screened = await self.workers.screen(route, await body.read(request, hold), tenant)
            if route.path == RESPONSES:
                screened, keep = await self.responses.begin(screened, caller, hold)
            adapters = screened.adapters(self.pod.provenance.model)
            judge = functools.partial(self._judge_again, request, access, tenant, adapters)
            sent = await self.dispatch.send(route, judge, screened, access, held)
            usage_added = screened.usage_added
            del screened  # a stream may last for minutes
            if keep:  # it has the conversation until the response is whole
                held.push(holding.pop_all())

        if route.path == MODELS and sent.reply.status == 200:
            own = self.adapters().listing(
                tenant, self.pod.provenance.model, await whole(sent.reply)
            )
            return await in_pieces(request, "application/json", access, own)
        events = sent.reply.status == 200 and sent.reply.content_type == EVENTS
        redactor: Filter = Redactor(sent.salt)
        if events:
            redactor = EventRedactor(sent.salt, usage_added=usage_added)
        if keep:
            redactor = Tap(redactor, keep, events=events)
        if not (events and resumable and sent.era.may_keep(self.pod)):
            return await relay(request, sent.reply, redactor, access)
        streams = self.resumption.streams
        binder = Binder.of(sent.caller.boundary, sent.ring, self.replicas.new_id(sent.ring))
        # Its connection to the engine stays open while its client is away.
        held.enter_context(self.connections.counting(Group("tenant", tenant)))
        stream = streams.start(binder, route.path, sent, redactor, held.pop_all())
        return await streams.send(stream, request, access)


def _refuse(refusal: Refusal, request: web.BaseRequest, access: Access) -> web.Response:
    access.outcome = refusal.code
    if not access.answered:
        access.status = refusal.status
    elif request.transport:
        # Too late for a status. With no last chunk, half a reply cannot pass for a whole one.
        request.transport.abort()
    anthropic = access.route.startswith("/v1/messages") or "Anthropic-Version" in request.headers
    return web.json_response(
        refusal.for_anthropic() if anthropic else refusal.for_openai(),
        status=refusal.status,
        headers={**(refusal.headers or {}), **access.reply_headers},
    )
