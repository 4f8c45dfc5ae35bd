"""Passing a request through a list of stages, and turning whatever they raise into a reply."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from aiohttp import web

from kvseal.core.errors import ConfigError
from kvseal.gate import metrics
from kvseal.gate.exchange import Exchange
from kvseal.gate.parts import Gate
from kvseal.gate.refusal import Refusal, unavailable
from kvseal.gate.routing import hop

# A stage returns the reply, raises a Refusal, or returns None to go on to the next.
Stage = Callable[[Gate, Exchange], Awaitable[web.StreamResponse | None]]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Handler:
    gate: Gate
    stages: Sequence[Stage]

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        exchange = Exchange(request, self.gate.routes)
        access = exchange.access
        with self.gate.usage_log.recording(access):
            try:
                response = await self._answer(exchange)
            finally:
                access.end()
                if not access.elsewhere:
                    metrics.REQUESTS.labels(access.route, access.status, access.outcome).inc()
        # Only a client that is let in may keep its connection.
        let_in = access.tenant_label is not None and access.status not in (401, 403)
        let_in |= exchange.from_sibling
        if self.gate.drain.begun or not let_in or "Connection" in access.reply_headers:
            response.force_close()
        return response

    async def _answer(self, exchange: Exchange) -> web.StreamResponse:
        try:
            with self.gate.drain.awaiting(), metrics.IN_FLIGHT.track_inprogress():
                return await self._pass_stages(exchange)
        except Refusal as raised:
            return _refuse(raised, exchange)
        except ConfigError:
            # The cause names paths in the pod, so it goes to the log and the admin port instead.
            refusal = unavailable("files_unavailable", "the gate's files do not load")
        except Exception:
            log.exception("request %s met a fault in the gate", exchange.access.request_id)
            refusal = Refusal(500, "gate_failed", "the gate met a fault")
        return _refuse(refusal, exchange)

    async def _pass_stages(self, exchange: Exchange) -> web.StreamResponse:
        async with exchange.while_connected:
            with exchange.while_in_flight, exchange.while_body_held:
                for stage in self.stages:
                    if (response := await stage(self.gate, exchange)) is not None:
                        return response
        raise RuntimeError("no stage answered")


def _refuse(refusal: Refusal, exchange: Exchange) -> web.Response:
    request, access = exchange.request, exchange.access
    hop.note_refusal(refusal, exchange)
    access.outcome, access.refused_field = refusal.code, refusal.field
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
