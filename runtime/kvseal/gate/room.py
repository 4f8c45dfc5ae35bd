"""The room that a request takes on this replica, and what decides where it asks for it."""

import contextlib

from kvseal.gate import limits, metrics
from kvseal.gate.exchange import Exchange
from kvseal.gate.parts import Gate
from kvseal.gate.refusal import unavailable
from kvseal.gate.routing.offer import Claim
from kvseal.gate.routing.placement import conversation_key
from kvseal.gate.screening import opening


def count(gate: Gate, exchange: Exchange, key: bytes | None = None) -> None:
    """Count a request as served here, unless its tenant is at its cap."""
    admitted = gate.tenants.admit(exchange.tenant, _cap(gate, exchange))
    exchange.while_in_flight.enter_context(admitted)
    # Only the engine's work is load, or a tenant's slow downloads could keep others off a replica.
    if gate.settings.siblings and exchange.request.method == "POST":
        exchange.while_in_flight.enter_context(gate.router.running(key))
    if label := exchange.access.tenant_label:
        exchange.while_in_flight.enter_context(gate.totals.in_flight(label))


def arriving(gate: Gate, exchange: Exchange) -> contextlib.AbstractContextManager[None]:
    """Cap a tenant's unplaced requests at what the replicas that one may ask could take.

    No replica counts them yet, so a capped tenant's slow uploads could otherwise fill this gate.
    """
    if not exchange.movable:
        return contextlib.nullcontext()
    replicas = 1 + min(len(gate.siblings.ready()), 2 * limits.OFFERS)
    return gate.tenants.arriving(exchange.tenant, _cap(gate, exchange) * replicas)


def hold_body(gate: Gate, exchange: Exchange) -> None:
    holding = gate.tenants.holding_body(exchange.tenant)
    exchange.reserve = exchange.while_body_held.enter_context(holding)


def take(gate: Gate, exchange: Exchange, claim: Claim) -> None:
    """Give a request its room on this replica, or raise a Refusal."""
    gate.engine.require_healthy()
    if not gate.router.has_room(claim):
        raise unavailable("no_room", "this replica has more than its share of the requests")
    count(gate, exchange, claim.key)
    place = "home" if claim.home else "spilled" if claim.key else "anywhere"
    metrics.PLACEMENTS.labels(place).inc()


def conversation(gate: Gate, exchange: Exchange) -> bytes | None:
    """The key that places a request, or None if it has no cache to gain from."""
    caller, screened, ring = exchange.caller, exchange.screened, gate.pod.ring()
    own = gate.pod.policy().for_tenant(exchange.tenant)
    if exchange.route.opening is opening.of_nothing or not caller.may_cache(own):
        return None
    digest = caller.scoped(own, screened.narrowing).digest(ring)
    return conversation_key(ring, digest, screened.opening)


def _cap(gate: Gate, exchange: Exchange) -> int:
    own = gate.pod.policy().for_tenant(exchange.tenant).max_requests
    return own or gate.settings.max_tenant_requests
