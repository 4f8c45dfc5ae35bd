"""The sealed cache, for serving code that knows its callers' names."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeAlias

from kvseal.core import prompt
from kvseal.core.address import Address, Keyspace
from kvseal.core.boundary import Boundary, tenant_label
from kvseal.core.encoding import Field, encode
from kvseal.core.epoch import phase
from kvseal.core.errors import ConfigError
from kvseal.core.keyring import Keyring
from kvseal.core.mounted import Mounted
from kvseal.core.policy import Policy
from kvseal.core.salt import Salt
from kvseal.store import metrics, purge, usage
from kvseal.store.backend import Backend
from kvseal.store.buffers import Buffer
from kvseal.store.connect import connect
from kvseal.store.entries import DEFAULT_MAX_ENTRY_BYTES, Entries
from kvseal.store.reporting import Reporter

if TYPE_CHECKING:
    import torch

RingSource: TypeAlias = Keyring | Callable[[], Keyring] | str | os.PathLike[str]
TokenIds: TypeAlias = Iterable[int]

MAX_KEPT_BOUNDARIES = 1024


class SealedCache:
    """What is put under one boundary can be got under that boundary only.

    Reads and writes raise ConfigError for a wrong argument, and nothing for a fault of the store.
    One instance may be shared by threads and across forks.
    """

    def __init__(
        self,
        backend: Backend,
        ring: RingSource,
        *,
        prefix: str = "default",
        ttl: int = 600,
        epoch: int = 900,
        generation: int = 0,
        max_entry_bytes: int = DEFAULT_MAX_ENTRY_BYTES,
        clock: Callable[[], float] = time.time,
    ) -> None:
        # Or every call would be a miss, as if the store were down.
        if isinstance(backend, str):
            raise ConfigError("SealedCache takes a back end; for a URL, use SealedCache.connect")
        self._backend = backend
        self._ring = _ring_source(ring)
        self._policy = policy = Policy(ttl=ttl, epoch=epoch, generation=generation)
        self._keyspace = Keyspace(prefix)
        self._max_entry_bytes = max_entry_bytes
        self._clock = clock
        self._report = Reporter()
        # The label, digest and phase of recent boundaries: three keyed hashes less for each call.
        self._boundaries: dict[tuple[bytes, Boundary], tuple[str, str, int]] = {}
        self._entries = Entries(
            backend,
            ring=self._ring,
            policy=lambda: policy,
            prefix=prefix,
            max_entry_bytes=max_entry_bytes,
            clock=clock,
        )

    @classmethod
    def connect(
        cls,
        url: str,
        ring: RingSource,
        *,
        prefix: str = "default",
        ttl: int = 600,
        epoch: int = 900,
        generation: int = 0,
        max_entry_bytes: int = DEFAULT_MAX_ENTRY_BYTES,
    ) -> Self:
        """Use the store at `url`, which need not be up yet.

        `ring` is a keyring, the path of one (followed as it changes), or a function that gives one.
        An entry lasts `ttl` seconds unused, and its boundary starts afresh every `epoch` seconds.
        A hit renews it, but never past `epoch` seconds from its write. Clocks up to a minute apart
        cause misses at worst. `prefix` starts every key and bounds every purge, and a higher
        `generation` leaves all earlier entries behind. `max_entry_bytes` may be just under 512 MiB
        at most, and a larger entry is refused before it is buffered, in either direction.
        """
        return cls(
            connect(url),
            ring,
            prefix=prefix,
            ttl=ttl,
            epoch=epoch,
            generation=generation,
            max_entry_bytes=max_entry_bytes,
        )

    def put(
        self,
        boundary: Boundary,
        token_ids: TokenIds,
        payload: Buffer,
        *,
        step: int = 0,
        extra: bytes | str = b"",
    ) -> bool:
        """Store any buffer, and return whether that worked."""
        return self.put_many(boundary, [(token_ids, payload)], step=step, extra=extra)[0]

    def get(
        self, boundary: Boundary, token_ids: TokenIds, *, step: int = 0, extra: bytes | str = b""
    ) -> memoryview | None:
        """What was put with the same arguments, in a buffer that is the caller's, or None."""
        return self.get_many(boundary, [token_ids], step=step, extra=extra)[0]

    def put_many(
        self,
        boundary: Boundary,
        items: Iterable[tuple[TokenIds, Buffer]],
        *,
        step: int = 0,
        extra: bytes | str = b"",
    ) -> list[bool]:
        """`put` for each pair of token ids and payload, pipelined."""
        pairs = list(items)
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
            raise ConfigError("put_many takes pairs of token ids and a payload")
        prompts = _whole([token_ids for token_ids, _ in pairs])
        addresses = self._addresses(boundary, prompts, step, extra, "buffer")
        return self._put(addresses, [payload for _, payload in pairs])

    def get_many(
        self,
        boundary: Boundary,
        prompts: Iterable[TokenIds],
        *,
        step: int = 0,
        extra: bytes | str = b"",
    ) -> list[memoryview | None]:
        """`get` for each sequence of token ids, fetched in one round trip.

        Small payloads share a buffer, so keeping one of them can keep up to 4 MiB.
        """
        wanted = list(prompts)
        addresses = self._addresses(boundary, _whole(wanted), step, extra, "buffer")
        return self._get(addresses, len(wanted))

    def put_blocks(
        self,
        boundary: Boundary,
        token_ids: TokenIds,
        payloads: Iterable[Buffer],
        *,
        block_size: int,
        first: int = 0,
        step: int = 0,
        extra: bytes | str = b"",
    ) -> list[bool]:
        """Store one payload for each block of `block_size` tokens, from block number `first` on."""
        blocks = list(payloads)

        def prompts(ring: Keyring) -> list[bytes]:
            chain = prompt.chain(ring, token_ids, block_size)
            if type(first) is not int or not 0 <= first <= len(chain) - len(blocks):
                raise ConfigError(
                    f"{len(blocks)} payloads from block {first} on do not fit "
                    f"the prompt's {len(chain)} whole blocks"
                )
            return chain[first : first + len(blocks)]

        addresses = self._addresses(boundary, prompts, step, extra, "block", block_size)
        return self._put(addresses, blocks)

    def get_blocks(
        self,
        boundary: Boundary,
        token_ids: TokenIds,
        *,
        block_size: int,
        step: int = 0,
        extra: bytes | str = b"",
    ) -> list[memoryview]:
        """The payloads of the longest prefix whose blocks are all stored."""

        def prompts(ring: Keyring) -> list[bytes]:
            return prompt.chain(ring, token_ids, block_size)

        addresses = self._addresses(boundary, prompts, step, extra, "block", block_size)
        if addresses is None:
            _unknown_tenant().miss("bad_config")
            return []
        return self._entries.get_run(addresses)

    def put_tensor(
        self,
        boundary: Boundary,
        token_ids: TokenIds,
        tensor: "torch.Tensor",
        *,
        step: int = 0,
        extra: bytes | str = b"",
    ) -> bool:
        """Store a dense tensor with its dtype and shape, from any device and any strides."""
        from kvseal.store import tensors

        addresses = self._addresses(boundary, _whole([token_ids]), step, extra, "tensor")
        if addresses and tensors.packed_size(tensor) > self._max_entry_bytes:
            metrics.tenant(addresses[0].salt.tenant_label).drop("too_large")
            return False
        return self._put(addresses, [tensors.pack(tensor)])[0]

    def get_tensor(
        self,
        boundary: Boundary,
        token_ids: TokenIds,
        *,
        device: "torch.device | str" = "cpu",
        step: int = 0,
        extra: bytes | str = b"",
    ) -> "torch.Tensor | None":
        """What `put_tensor` stored, contiguous and on `device`, or None."""
        from kvseal.store import tensors

        addresses = self._addresses(boundary, _whole([token_ids]), step, extra, "tensor")
        [payload] = self._get(addresses, 1)
        tensor = None if payload is None else tensors.unpack(payload)
        return None if tensor is None else tensor.to(device)

    def purge(
        self,
        *,
        tenant: str | None = None,
        revision: str | None = None,
        all: bool = False,
        before_generation: int | None = None,
    ) -> int:
        """Delete one tenant's entries, one revision's, or all under the prefix.

        It returns their number once a further scan has found none, and else raises StoreError.
        With `before_generation` it leaves newer entries alone, so their writers need not stop.
        """
        if [tenant is not None, revision is not None, all is True].count(True) != 1:
            raise ConfigError("a purge needs exactly one of tenant, revision and all=True")
        label = None if tenant is None else self.tenant_label(tenant)
        return purge.purge(
            self._backend,
            self._keyspace,
            revision=revision,
            tenant_label=label,
            before_generation=before_generation,
        )

    def top_tenants(self, limit: int = 10) -> list[tuple[str, int]]:
        """Tenant labels and their hits in this epoch and the last. It may raise StoreError."""
        return usage.top_tenants(self._backend, self._keyspace, limit)

    def tenant_label(self, tenant: str) -> str:
        """What stands for a tenant in store keys, metrics, logs and `top_tenants`."""
        return tenant_label(self._ring(), tenant)

    def close(self) -> None:
        self._entries.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _addresses(
        self,
        boundary: Boundary,
        prompts: Callable[[Keyring], list[bytes]],
        step: int,
        extra: bytes | str,
        *form: Field,
    ) -> list[Address] | None:
        """None if there is no keyring. `form` keeps buffers, tensors and blocks apart."""
        if not isinstance(boundary, Boundary):
            raise ConfigError(f"a Boundary is needed, not {type(boundary).__name__}")
        if type(step) is not int or not 0 <= step < 2**63:
            raise ConfigError("step must be a whole number, 0 or more")
        if not isinstance(extra, bytes | str):
            raise ConfigError(f"extra must be bytes or a string, not {type(extra).__name__}")
        try:
            ring = self._ring()
        except Exception as error:
            self._report.fault("load the keyring", error)
            return None
        salt = self._salt(ring, boundary)
        tagged = encode(*form, extra)
        return [Address(salt, boundary, fingerprint, step, tagged) for fingerprint in prompts(ring)]

    def _salt(self, ring: Keyring, boundary: Boundary) -> Salt:
        epoch = self._policy.epoch
        known = self._boundaries.get((ring.identity, boundary))
        if known is None:
            if len(self._boundaries) >= MAX_KEPT_BOUNDARIES:
                self._boundaries.clear()
            digest = boundary.digest(ring)
            known = (tenant_label(ring, boundary.tenant), digest, phase(ring, epoch, digest))
            self._boundaries[ring.identity, boundary] = known
        label, digest, offset = known
        return Salt(label, self._policy.generation, int((self._clock() + offset) // epoch), digest)

    def _put(self, addresses: list[Address] | None, payloads: Sequence[Buffer]) -> list[bool]:
        if addresses is not None:
            return self._entries.put_many(list(zip(addresses, payloads, strict=True)))
        for _ in payloads:
            _unknown_tenant().drop("bad_config")
        return [False] * len(payloads)

    def _get(self, addresses: list[Address] | None, count: int) -> list[memoryview | None]:
        if addresses is not None:
            return self._entries.get_many(addresses)
        for _ in range(count):
            _unknown_tenant().miss("bad_config")
        return [None] * count


def _whole(prompts: list[TokenIds]) -> Callable[[Keyring], list[bytes]]:
    return lambda ring: [prompt.fingerprint(ring, token_ids) for token_ids in prompts]


def _unknown_tenant() -> metrics.TenantMetrics:
    """With no keyring there is no label."""
    return metrics.tenant("other")


def _ring_source(ring: RingSource) -> Callable[[], Keyring]:
    if isinstance(ring, Keyring):
        return lambda: ring
    if isinstance(ring, str | os.PathLike):
        return Mounted(Path(ring), Keyring.loads)
    if not callable(ring):
        raise ConfigError("ring must be a Keyring, the path of one, or a function that returns one")

    def checked() -> Keyring:
        if not isinstance(found := ring(), Keyring):
            raise ConfigError(f"the ring function returned {type(found).__name__}, not a Keyring")
        return found

    return checked
