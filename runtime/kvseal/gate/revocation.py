"""Ending the requests of a tenant that is blocked, and those whose key is revoked."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from kvseal.core.errors import ConfigError
from kvseal.core.pod import Pod
from kvseal.gate.identity import Authenticator, Identity
from kvseal.gate.refusal import Refusal, blocked, unauthenticated


class Revocation:
    def __init__(self, pod: Pod, authenticator: Authenticator) -> None:
        self._pod, self._authenticator = pod, authenticator
        # Each request's scope, and why it must end, once it must.
        self._running: dict[Identity, dict[asyncio.Timeout, Refusal | None]] = {}

    @contextlib.asynccontextmanager
    async def watching(self, identity: Identity) -> AsyncIterator[None]:
        """Raise a Refusal from this block, wherever it is waiting, if the identity is revoked."""
        scope, scopes = asyncio.timeout(None), self._running.setdefault(identity, {})
        scopes[scope] = None
        try:
            async with scope:
                yield
        except TimeoutError as error:
            raise scopes[scope] or error from None
        finally:
            del scopes[scope]
            if not scopes:
                del self._running[identity]

    async def sweep(self) -> None:
        # A file that does not load revokes nobody. It only keeps new requests out.
        with contextlib.suppress(ConfigError):
            for identity in list(self._running):
                if refusal := await self._judge(identity):
                    self._end(identity, refusal)

    async def _judge(self, identity: Identity) -> Refusal | None:
        if self._pod.policy().for_tenant(identity.tenant).blocked:
            return blocked()
        if await self._authenticator.has_revoked(identity):
            return unauthenticated("the API key was revoked")
        return None

    def _end(self, identity: Identity, refusal: Refusal) -> None:
        scopes = self._running.get(identity, {})
        for scope, ending in scopes.items():
            if not ending:
                scopes[scope] = refusal
                scope.reschedule(0)
