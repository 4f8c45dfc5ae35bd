"""Identity settings in a mounted file, which take effect without a restart."""

import contextlib
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from aiohttp import web

from kvseal.core.errors import ConfigError
from kvseal.core.mounted import Mounted
from kvseal.gate.identity import Authenticator, Identity


@dataclass
class _Loaded:
    authenticator: Authenticator
    realm: str
    refreshed: bool = False


class LiveIdentity:
    """An authenticator that hands each call to the one that the file now describes."""

    def __init__(self, path: Path, build: Callable[[bytes], Authenticator]) -> None:
        self._build = build
        self._last: _Loaded | None = None
        self._current = Mounted(path, self._load)

    async def refresh(self) -> None:
        with contextlib.suppress(ConfigError):  # `check` reports it
            await self._ready(again=True)

    def check(self) -> None:
        loaded = self._current()
        if loaded.refreshed:
            loaded.authenticator.check()

    async def authenticate(self, request: web.BaseRequest) -> Identity:
        loaded = await self._ready()
        loaded.authenticator.check()
        return replace(await loaded.authenticator.authenticate(request), realm=loaded.realm)

    async def would_admit(self, identity: Identity) -> bool:
        loaded = await self._ready()
        return loaded.realm == identity.realm and await loaded.authenticator.would_admit(identity)

    async def has_revoked(self, identity: Identity) -> bool:
        """Ask only the settings that proved the identity, so that a change fails no request."""
        loaded = self._current()
        return loaded.realm == identity.realm and await loaded.authenticator.has_revoked(identity)

    def _load(self, data: bytes) -> _Loaded:
        # A kubelet rewrites every file of a ConfigMap when one changes. Starting afresh then would
        # lose the issuer's keys, and a turn of the switch during its outage would fail requests.
        realm = hashlib.sha256(data).hexdigest()
        if self._last is None or self._last.realm != realm:
            self._last = _Loaded(self._build(data), realm)
        return self._last

    async def _ready(self, *, again: bool = False) -> _Loaded:
        """The current authenticator, once it has fetched its keys: a request waits, not fails."""
        loaded = self._current()
        if again or not loaded.refreshed:
            await loaded.authenticator.refresh()
            loaded.refreshed = True
        return loaded
