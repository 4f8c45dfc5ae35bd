"""Salting a request under the keyring and the policy of this moment, and sending it."""

import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import aiohttp

from kvseal.core.keyring import Keyring
from kvseal.core.pod import Pod
from kvseal.gate.access import Access
from kvseal.gate.engine import Engine
from kvseal.gate.refusal import unavailable
from kvseal.gate.salting import Caller, Era, salt_of
from kvseal.gate.screening.routes import Route
from kvseal.gate.screening.screened import Screened
from kvseal.gate.tenants import Tenants


@dataclass(frozen=True, repr=False)
class Sent:
    reply: aiohttp.ClientResponse
    salt: str
    ring: Keyring
    era: Era
    caller: Caller


@dataclass(frozen=True)
class Dispatch:
    pod: Pod
    engine: Engine
    tenants: Tenants

    async def send(
        self,
        route: Route,
        judge: Callable[[], Awaitable[Caller]],
        screened: Screened,
        access: Access,
        held: contextlib.ExitStack,
    ) -> Sent:
        """Letting go of `held` closes an unfinished reply's connection, which aborts it."""
        for _ in range(2):
            # Only now: a slow upload must not carry a key past its revocation, or an old
            # generation past a purge. Nothing is awaited from here to the signing.
            caller = await judge()
            ring, policy, tenant = self.pod.ring(), self.pod.policy(), caller.identity.tenant
            own = policy.for_tenant(tenant)
            era = Era(tenant, ring.identity, own.generation)
            boundary = caller.scoped(own, screened.narrowing)
            salt = salt_of(boundary, screened.opening, ring, policy, time.time())
            access.tenant_label, access.boundary_digest = salt.tenant_label, salt.boundary_digest
            signed = salt.sign(ring, boundary.revision)
            with contextlib.ExitStack() as attempt:
                attempt.enter_context(self.tenants.during(era))
                reply = await self.engine.send(
                    route.method, route.path, screened.salted(signed), access.request_id
                )
                attempt.callback(reply.close)
                if reply.headers.get("X-Kvseal-Salt") != "refused":
                    held.push(attempt.pop_all())
                    return Sent(reply, signed, ring, era, caller)
            # An emergency rotation can fall between our signing and the engine's checking.
            if self.pod.ring().identity == ring.identity:
                break
        raise unavailable("salt_refused", "the engine and the gate hold different keys")
