"""Checking a request's caller, at its start and again before each step that acts on its word."""

import time

from kvseal.core.boundary import tenant_label
from kvseal.gate.exchange import Exchange
from kvseal.gate.identity import Identity
from kvseal.gate.parts import Gate
from kvseal.gate.ports.pool import Group
from kvseal.gate.refusal import blocked, unauthenticated
from kvseal.gate.salting import Caller

FRESH_SECONDS = 0.002


async def authenticate(gate: Gate, exchange: Exchange) -> Identity:
    """The client's identity, or the one that a sibling vouches for, if our own files allow it."""
    gate.authenticator.check()
    if not exchange.from_sibling:
        identity = await gate.authenticator.authenticate(exchange.request)
    elif not await gate.authenticator.would_admit(identity := exchange.caller.identity):
        raise unauthenticated("this replica does not know the key that proved the caller")
    exchange.access.tenant_label = tenant_label(gate.pod.ring(), identity.tenant)
    exchange.checked_at = time.monotonic()
    gate.tenants.note(identity.tenant)
    if gate.pod.policy().for_tenant(identity.tenant).blocked:
        raise blocked()
    return identity


async def identify_again(gate: Gate, exchange: Exchange) -> None:
    """Check the credential again: a body can take minutes to come, and it may have lapsed."""
    identity = await authenticate(gate, exchange)
    if identity.tenant != exchange.tenant:
        raise unauthenticated("the credential changed hands while the request was being sent")
    if identity != exchange.caller.identity:
        exchange.caller = Caller.of(exchange.request, identity, gate.pod.provenance)


async def require_fresh(gate: Gate, exchange: Exchange) -> None:
    """Check again before vouching, unless the last check is newer than a hop is long."""
    if time.monotonic() - exchange.checked_at > FRESH_SECONDS:
        await identify_again(gate, exchange)


async def keep_connected(gate: Gate, exchange: Exchange) -> None:
    """Keep the caller's connection, and end the request if the caller is revoked or blocked."""
    serving = gate.connections.serving(exchange.request, Group("tenant", exchange.tenant))
    exchange.while_connected.enter_context(serving)
    watching = gate.revocation.watching(exchange.caller.identity)
    await exchange.while_connected.enter_async_context(watching)
