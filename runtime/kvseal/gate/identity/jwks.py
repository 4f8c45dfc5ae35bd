"""An issuer's public keys, from a file or a URL, as they roll over."""

import asyncio
import contextlib
import functools
import hashlib
import json
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

import aiohttp
import jwt
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from yarl import URL

from kvseal.core.errors import ConfigError
from kvseal.core.mounted import Mounted

REFRESH_SECONDS = 300
# Anyone can send an unknown key id, so this is all that they can make us ask of the issuer.
RETRY_SECONDS = 5
# An issuer's outage should not be ours, but a key that it withdrew must not live for ever.
KEEP_SECONDS = 6 * 3600
FETCH_TIMEOUT = aiohttp.ClientTimeout(total=5)
MAX_BYTES = 2**20
MIN_RSA_BITS = 2048
LOOPBACK = ("localhost", "127.0.0.1", "::1")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class KeySet:
    """The signing keys of a JWKS, each bound to one allowed algorithm."""

    keys: Sequence[jwt.PyJWK]

    @classmethod
    def loads(cls, data: bytes, algorithms: Sequence[str]) -> Self:
        try:
            members = [dict(member) for member in json.loads(data)["keys"]]
        except (ValueError, KeyError, TypeError, RecursionError):
            raise ConfigError('it is not a JWKS, which is JSON like {"keys": [...]}') from None
        if any("d" in member for member in members):
            raise ConfigError("it holds a private key; give only the public ones")
        if not (keys := [key for member in members for key in _signing_keys(member, algorithms)]):
            raise ConfigError(f"it holds no sound signing key for {' or '.join(algorithms)}")
        return cls(keys)

    @functools.cached_property
    def digests(self) -> dict[jwt.PyJWK, bytes]:
        """Of each key itself, since an issuer may give a new key an old one's id."""
        form = Encoding.DER, PublicFormat.SubjectPublicKeyInfo
        return {one: hashlib.sha256(one.key.public_bytes(*form)).digest() for one in self.keys}

    def find(self, key_id: object, algorithm: str) -> jwt.PyJWK | None:
        """The key that a token names. It may leave out the id if only one key suits."""
        suited = [key for key in self.keys if key.algorithm_name == algorithm]
        found = [key for key in suited if key_id in (None, key.key_id)]
        return found[0] if len(found) == 1 else None


class KeySource(Protocol):
    """Where an issuer's keys come from."""

    def current(self) -> KeySet:
        """The keys to trust now. Raises ConfigError if there are none."""

    async def refresh(self) -> None:
        """Fetch the keys again if they are old. Called about once a second."""

    async def look_again(self) -> None:
        """Fetch the keys now, since a token names one that is not among them."""


class KeysInFile:
    """A JWKS in a mounted file."""

    def __init__(self, path: Path, algorithms: Sequence[str]) -> None:
        self._mounted = Mounted(path, lambda data: KeySet.loads(data, algorithms))

    def current(self) -> KeySet:
        return self._mounted()

    async def refresh(self) -> None:
        """Do nothing: each request looks at the file."""

    look_again = refresh


class KeysAtUrl:
    """A JWKS that is fetched from the issuer, and kept through its outages."""

    def __init__(
        self, url: str, algorithms: Sequence[str], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._url = _secure_url(url)
        self._algorithms = algorithms
        self._clock = clock
        self._keys = KeySet([])
        self._fault = "it has not answered yet"
        self._fetched = self._tried = -math.inf
        self._fetching: asyncio.Task[None] | None = None

    def current(self) -> KeySet:
        if self._clock() - self._fetched > KEEP_SECONDS:
            raise ConfigError(f"no keys from the JWKS URL at {self._url.host}: {self._fault}")
        return self._keys

    async def refresh(self) -> None:
        if self._clock() - self._fetched > REFRESH_SECONDS:
            await self.look_again()

    async def look_again(self) -> None:
        if self._clock() - self._tried > RETRY_SECONDS:
            self._tried = self._clock()
            self._fetching = asyncio.create_task(self._fetch())
        if self._fetching:
            # Others wait for the same answer, so one client's disconnect must not cancel it.
            await asyncio.shield(self._fetching)

    async def _fetch(self) -> None:
        try:
            self._keys = KeySet.loads(await _download(self._url), self._algorithms)
            self._fetched, self._fault = self._clock(), ""
        except (aiohttp.ClientError, TimeoutError, ConfigError) as error:
            if (fault := str(error) or "it did not answer in time") != self._fault:
                log.warning("the JWKS URL failed: %s", fault)
            self._fault = fault


def _signing_keys(member: dict[str, Any], algorithms: Sequence[str]) -> Iterator[jwt.PyJWK]:
    """The key, bound to each allowed algorithm that it can serve."""
    for algorithm in algorithms:
        if member.get("use", "sig") == "sig" and member.get("alg", algorithm) == algorithm:
            with contextlib.suppress(jwt.PyJWTError, ValueError, TypeError):
                key = jwt.PyJWK(member, algorithm)
                if key.key_type != "RSA" or key.key.key_size >= MIN_RSA_BITS:
                    yield key


def _secure_url(text: str) -> URL:
    with contextlib.suppress(ValueError):
        url = URL(text)
        if url.host and (url.scheme == "https" or (url.scheme == "http" and url.host in LOOPBACK)):
            return url
    raise ConfigError("the JWKS URL must start with https://, or anyone on its path could sign in")


async def _download(url: URL) -> bytes:
    async with (
        aiohttp.ClientSession(timeout=FETCH_TIMEOUT, trust_env=url.scheme == "https") as session,
        session.get(url, allow_redirects=False) as reply,
    ):
        if reply.status != 200:
            raise ConfigError(f"it answered with status {reply.status}")
        data = b""
        async for chunk in reply.content.iter_any():
            if len(data := data + chunk) > MAX_BYTES:
                raise ConfigError(f"its answer is larger than {MAX_BYTES >> 20} MiB")
        return data
