"""Passing a request to a sibling, and its reply back.

The head goes first, as an offer, and the body only once the sibling has accepted. Until the body's
end is sent the sibling can run nothing, so after any fault before then the request may go
elsewhere. After it, only the sibling's own word that it ran nothing allows that.
"""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from aiohttp import web

from kvseal.gate import limits, metrics
from kvseal.gate.exchange import Exchange
from kvseal.gate.redaction import Unchanged
from kvseal.gate.refusal import Refusal
from kvseal.gate.relay import relay
from kvseal.gate.resume.resumption import RESUMABLE
from kvseal.gate.routing.channels import FAULTS, Channel, Channels, Reply
from kvseal.gate.routing.offer import DECLINED, FLEET, LOAD, OFFER, Claim, Offer
from kvseal.gate.routing.siblings import Sibling

# Of the headers of a sibling's refusal, those that its client needs.
PASSED_BACK = ("Retry-After", "WWW-Authenticate")
# Refusals that another replica may not repeat. A 401 may be for a key that is new to this one.
OF_THIS_REPLICA = (401, 429, 503)
# The engine could not be connected to, or turned the request away at its door.
ENGINE_RAN_NOTHING = ("engine_unavailable", "salt_refused")


@dataclass(frozen=True)
class Hop:
    fleet: str
    channels: Channels

    async def pass_on(
        self, exchange: Exchange, sibling: Sibling, claim: Claim
    ) -> web.StreamResponse | None:
        """Relay the sibling's reply. None means that nothing has run there, and nothing will."""
        if len(head := self._head(exchange, claim)) > limits.LARGE_HEAD_BYTES:
            return None
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(sibling.counting())
            try:
                asking = self.channels.asking(sibling.address, head)
                channel, answer = await stack.enter_async_context(asking)
                accepted = answer.status == 100
                sibling.hear(answer, uncounted=not accepted)
                await channel.send_body(exchange.received if accepted else b"")
            except FAULTS:
                sibling.lose()
                metrics.HOPS.labels("unreachable").inc()
                return None
            if accepted:
                with _left_to_sibling(exchange):
                    answer = await _final_reply(sibling, channel)
                    if DECLINED not in answer.headers:
                        return await _relay(exchange, answer)
                exchange.access.elsewhere = False
            metrics.HOPS.labels("declined").inc()
            await _discard(answer)
            return None

    def _head(self, exchange: Exchange, claim: Claim) -> bytes:
        """No text of the client's is in it, but for two ids that were checked, and the offer."""
        access = exchange.access
        lines = [
            f"POST {exchange.route.path} HTTP/1.1",
            "Host: gate",
            "Content-Type: application/json",
            "Transfer-Encoding: chunked",
            f"{FLEET}: {self.fleet}",
            f"{OFFER}: {Offer(exchange.caller, claim).dumps()}",
            f"X-Request-Id: {access.request_id}",
        ]
        if access.traceparent:
            lines.append(f"traceparent: {access.traceparent}")
        if exchange.resumable:
            lines.append(f"{RESUMABLE}: true")
        if "Anthropic-Version" in exchange.request.headers:  # it picks the shape of a refusal
            lines.append("Anthropic-Version: any")
        return "\r\n".join([*lines, "", ""]).encode()


async def accept(exchange: Exchange, load: int) -> None:
    """Have the gate that made an offer send the body."""
    exchange.accepted = True
    del exchange.access.reply_headers[LOAD]
    await exchange.request.writer.write(f"HTTP/1.1 100 Continue\r\n{LOAD}: {load}\r\n\r\n".encode())


def note_refusal(refusal: Refusal, exchange: Exchange) -> None:
    """Settle whether a refusal ends its request, and so which end of a hop has the line."""
    access = exchange.access
    if not exchange.from_sibling:
        if access.elsewhere:  # the sibling counts what it has used
            access.elsewhere, access.model = False, None
        return
    ran_nothing = not access.reached_engine or refusal.code in ENGINE_RAN_NOTHING
    access.elsewhere = not exchange.accepted or (ran_nothing and refusal.status in OF_THIS_REPLICA)
    if access.elsewhere:
        access.reply_headers[DECLINED] = refusal.code


@contextlib.contextmanager
def _left_to_sibling(exchange: Exchange) -> Iterator[None]:
    """The sibling logs and counts the request. We add a line, with no usage, only if we end it."""
    exchange.access.elsewhere = True
    metrics.IN_FLIGHT.dec()
    try:
        yield
    finally:
        metrics.IN_FLIGHT.inc()


async def _final_reply(sibling: Sibling, channel: Channel) -> Reply:
    try:
        return await channel.reply()
    except FAULTS:
        sibling.lose()
        metrics.HOPS.labels("failed").inc()
        message = "the replica that had this request stopped before it had answered; try again"
        raise Refusal(502, "replica_failed", message) from None


async def _relay(exchange: Exchange, reply: Reply) -> web.StreamResponse:
    access = exchange.access
    exchange.release_body()
    metrics.HOPS.labels("relayed").inc()
    access.reply_headers |= {
        name: reply.headers[name] for name in PASSED_BACK if name in reply.headers
    }
    response = await relay(exchange.request, reply, Unchanged(), access)
    if access.outcome == "engine_failed":
        access.elsewhere, access.model, access.outcome = False, None, "replica_failed"
    return response


async def _discard(reply: Reply) -> None:
    """Read a refusal to its end, so that its connection can be used again."""
    with contextlib.suppress(*FAULTS):
        async with asyncio.timeout(limits.OFFER_SECONDS):
            await reply.content.read()
