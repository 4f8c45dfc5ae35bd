"""Reaching the replica that holds a stream or a stored response, over mutual TLS.

A client's credential never goes along. The replica that asks has checked it, and vouches for the
caller in a header that only the replicas' port reads.
"""

import asyncio
import secrets
from collections.abc import Mapping

import aiohttp
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV
from yarl import URL

from kvseal.core.keyring import Keyring
from kvseal.gate.replica_tls import ReplicaTls

# What the asking replica vouches for: the binder of a stream, or the boundary of a caller.
LAST_EVENT, OWNER = "Last-Event-ID", "X-Kvseal-Owner"
# The caller's label, so that each tenant's requests count against its own caps there too.
TENANT = "X-Kvseal-Tenant"
RANDOM_BYTES = 12
ANSWER_SECONDS = 5


class NoHolder(Exception):
    """The replica that an id names is no more, or the id names none."""


def name_of(host: str, port: int) -> str:
    """What a replica is called, in ids and in placement."""
    return str(URL.build(scheme="https", host=host, port=port))


class Replicas:
    def __init__(self, pod_ip: str | None, port: int, tls: ReplicaTls) -> None:
        self.tls = tls
        self.own = name_of(pod_ip, port) if pod_ip else ""
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(force_close=True, limit=0),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def close(self) -> None:
        await self._session.close()

    def new_id(self, ring: Keyring) -> str:
        """An id that holds our address, sealed, so that any replica can find us and no client."""
        plain = secrets.token_bytes(RANDOM_BYTES) + self.own.encode()
        return AESSIV(ring.identity_key("holder")).encrypt(plain, None).hex()

    def other_holder(self, id_: str, ring: Keyring) -> str | None:
        try:
            plain = AESSIV(ring.identity_key("holder")).decrypt(bytes.fromhex(id_), None)
        except (InvalidTag, ValueError):
            raise NoHolder("no replica knows it") from None
        holder = plain[RANDOM_BYTES:].decode()
        return holder if holder not in ("", self.own) else None

    async def ask(
        self, holder: str, method: str, path: str, vouched: Mapping[str, str]
    ) -> aiohttp.ClientResponse:
        # Whatever an id says, nothing is sent in clear.
        url = URL(holder + path).with_scheme("https")
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                return await self._session.request(
                    method, url, headers=vouched, ssl=self.tls.client(), allow_redirects=False
                )
        except (aiohttp.ClientError, TimeoutError):
            raise NoHolder("its replica cannot be reached, or has been replaced") from None
