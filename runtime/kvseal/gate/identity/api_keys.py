"""API keys in a folder that is laid out like a mounted Secret: a file for each tenant.

Each use of a key looks at its own file, so a revoked key is refused at once. The whole folder is
read only to find new keys.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from aiohttp import web

from kvseal.core.boundary import tenant_label
from kvseal.core.errors import ConfigError
from kvseal.core.keyring import Keyring
from kvseal.gate import metrics
from kvseal.gate.identity import Identity, key_file, key_folder
from kvseal.gate.identity.credentials import identify
from kvseal.gate.identity.key_folder import Stamp, TenantFile, settled, stamp_of
from kvseal.gate.refusal import unauthenticated

# Looking for files that were edited in place takes no more of a core than this.
SCAN_SHARE = 0.01
MAX_SCAN_PAUSE_SECONDS = 10

log = logging.getLogger(__name__)


class _Keys(NamedTuple):
    """One reading of the folder. It is replaced whole, since a thread makes the next."""

    files: dict[str, TenantFile]
    tenants: dict[bytes, str]


class ApiKeys:
    """An authenticator that finds the tenant whose file holds the request's key."""

    def __init__(self, folder: Path, ring: Callable[[], Keyring]) -> None:
        self._folder = folder
        self._ring = ring
        self._keys = _Keys({}, {})
        self._fault: str | None = None
        self._stamp: Stamp | None = None
        self._next_scan = 0.0
        self._loading = asyncio.Lock()
        self._load()
        self.check()

    async def refresh(self) -> None:
        await self._load_if(
            lambda: time.monotonic() > self._next_scan or stamp_of(self._folder) != self._stamp
        )

    def check(self) -> None:
        if fault := self._fault:
            raise ConfigError(fault)

    async def authenticate(self, request: web.BaseRequest) -> Identity:
        return await identify(request, self._verify)

    async def would_admit(self, identity: Identity) -> bool:
        return not await self.has_revoked(identity)

    async def has_revoked(self, identity: Identity) -> bool:
        return await self._holder(identity.key_digest) != identity.tenant

    async def _verify(self, key: str) -> Identity:
        # The lookup is by digest, so its timing says nothing about a key.
        digest = key_file.digest_of(key)
        if (tenant := await self._holder(digest)) is None:
            raise unauthenticated("the API key is not valid")
        return Identity(tenant, key_digest=digest)

    async def _holder(self, digest: bytes) -> str | None:
        def has_changed() -> bool:
            files, tenants = self._keys
            tenant = tenants.get(digest)
            return bool(tenant and files[tenant].stamp != stamp_of(f"{self._folder}/{tenant}"))

        if has_changed():
            await self._load_if(has_changed)
        self.check()
        return self._keys.tenants.get(digest)

    async def _load_if(self, is_due: Callable[[], bool]) -> None:
        async def load() -> None:
            async with self._loading:
                if is_due():
                    await asyncio.to_thread(self._load)

        # A client's disconnect must not free the lock while the thread is still at work.
        await asyncio.shield(load())

    def _load(self) -> None:
        began, stamp = time.thread_time(), settled(stamp_of(self._folder))
        try:
            files = key_folder.read(self._folder, self._keys.files)
            if files != self._keys.files:
                self._follow(files)
        except OSError as error:
            self._fault = f"cannot read the folder of API keys {self._folder}: {error.strerror}"
        except ConfigError as error:
            self._fault = str(error)
        else:
            self._fault, self._stamp = None, stamp
            pause = min((time.thread_time() - began) / SCAN_SHARE, MAX_SCAN_PAUSE_SECONDS)
            self._next_scan = time.monotonic() + pause

    def _follow(self, files: dict[str, TenantFile]) -> None:
        keys = {tenant: file.keys for tenant, file in files.items()}
        same = keys == {tenant: file.keys for tenant, file in self._keys.files.items()}
        self._keys = _Keys(files, self._keys.tenants if same else _index(keys, self._ring()))


def _index(files: dict[str, key_file.KeyFile], ring: Keyring) -> dict[bytes, str]:
    """Map each digest to its one tenant, and log what is wrong, by label."""
    holders: defaultdict[bytes, list[str]] = defaultdict(list)
    problems = []
    for tenant, file in sorted(files.items()):
        for digest in file.digests:
            holders[digest].append(tenant)
        for problem in file.problems or ([] if file.digests else ["it holds no key"]):
            problems.append(f"the key file of tenant {tenant_label(ring, tenant)}: {problem}")
    for tenants in holders.values():
        if len(tenants) > 1:
            labels = ", ".join(tenant_label(ring, tenant) for tenant in tenants)
            problems.append(f"tenants {labels} share a key, so it is refused; give each its own")
    for problem in problems[: key_file.MAX_LOGGED_PROBLEMS]:
        log.warning("%s", problem)
    index = {digest: tenants[0] for digest, tenants in holders.items() if len(tenants) == 1}
    log.info("loaded %d API keys of %d tenants", len(index), len(set(index.values())))
    metrics.KEY_PROBLEMS.set(len(problems))
    return index
