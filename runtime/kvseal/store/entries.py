"""Sealed entries by address: the layer for an engine, which knows a salt but no names."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self, TypeAlias

from kvseal.core.address import Address, Keyspace
from kvseal.core.envelope import (
    CLOCK_ALLOWANCE,
    OVERHEAD,
    Cause,
    Envelope,
    Header,
    Read,
    Refused,
    Sealed,
)
from kvseal.core.errors import ConfigError, StoreError
from kvseal.core.keyring import Keyring
from kvseal.core.policy import Policy, TenantPolicy
from kvseal.store import metrics
from kvseal.store.backend import Backend, Found
from kvseal.store.buffers import Buffer, Staging, view_of, wipe
from kvseal.store.connect import connect
from kvseal.store.reporting import Reporter

__all__ = ["Address", "Entries"]

DEFAULT_MAX_ENTRY_BYTES = 256 << 20
# Redis takes no value past 512 MiB.
LARGEST_ENTRY_BYTES = (512 << 20) - OVERHEAD
# A run is looked up in rounds that grow, so a long prompt that is not there costs little.
FIRST_LOOKUP, LOOKUP_GROWTH = 128, 8


class Moment(NamedTuple):
    """The keyring, policy and time that one call works with."""

    ring: Keyring
    policy: Policy
    now: float


class Place(NamedTuple):
    store_key: str
    header: Header


class Hit(NamedTuple):
    payload: memoryview
    place: Place
    expiry: int


Outcome: TypeAlias = Found[Hit | Refused] | StoreError | None


class Entries:
    """Safe across threads and forks. A fault of the store or of a mounted file is only a miss."""

    def __init__(
        self,
        backend: Backend,
        *,
        ring: Callable[[], Keyring],
        policy: Callable[[], Policy],
        prefix: str,
        max_entry_bytes: int = DEFAULT_MAX_ENTRY_BYTES,
        clock: Callable[[], float] = time.time,
    ) -> None:
        if type(max_entry_bytes) is not int or not 0 < max_entry_bytes <= LARGEST_ENTRY_BYTES:
            raise ConfigError(f"max_entry_bytes must be a whole number, 1 to {LARGEST_ENTRY_BYTES}")
        self._backend = backend
        self._ring = ring
        self._policy = policy
        self._keyspace = Keyspace(prefix)
        self._max_entry_bytes = max_entry_bytes
        self._clock = clock
        self._report = Reporter()

    @classmethod
    def connect(
        cls,
        url: str,
        *,
        ring: Callable[[], Keyring],
        policy: Callable[[], Policy],
        prefix: str,
        max_entry_bytes: int = DEFAULT_MAX_ENTRY_BYTES,
    ) -> Self:
        """It raises for a URL that is not valid, but does not wait for the store to be up."""
        backend = connect(url)
        return cls(
            backend, ring=ring, policy=policy, prefix=prefix, max_entry_bytes=max_entry_bytes
        )

    def put_many(self, items: Sequence[tuple[Address, Buffer]]) -> list[bool]:
        """For each payload, whether it was stored."""
        addresses = [address for address, _ in items]
        views = [view_of(payload) for _, payload in items]
        moment = self._moment()
        refusals = [
            bar or ("too_large" if view.nbytes > self._max_entry_bytes else None)
            for bar, view in zip(_bars(addresses, moment), views, strict=True)
        ]
        stored = [False] * len(items)
        if moment and (accepted := [i for i, refusal in enumerate(refusals) if not refusal]):
            written = self._write([(addresses[i], views[i]) for i in accepted], moment)
            for index, done in zip(accepted, written, strict=False):
                stored[index] = done
        for address, view, refusal, done in zip(addresses, views, refusals, stored, strict=True):
            if done:
                _series(address).write(view.nbytes)
            else:
                _series(address).drop(refusal or "store_fault")
        return stored

    def get_many(self, addresses: Sequence[Address]) -> list[memoryview | None]:
        """For each address its payload, in a writable buffer that is the caller's, or None."""
        return self._get(addresses, stop_at_miss=False)

    def get_run(self, addresses: Sequence[Address]) -> list[memoryview]:
        """The payloads up to the first miss, which is the only one that is counted.

        It asks first which are there, so that it fetches nothing from beyond a gap.
        """
        count, reason = self._leading_run(addresses)
        run = [one for one in self._get(addresses[:count], stop_at_miss=True) if one is not None]
        if len(run) == count < len(addresses):
            _series(addresses[count]).miss(reason)
        return run

    def count_present(self, addresses: Sequence[Address]) -> int:
        """How many of the leading addresses hold something. The first that does not is a miss.

        Nothing is opened, so a read of them can still miss.
        """
        count, reason = self._leading_run(addresses)
        if count < len(addresses):
            _series(addresses[count]).miss(reason)
        return count

    def which_present(self, addresses: Sequence[Address]) -> list[bool]:
        """For each address, whether it holds something. It opens nothing and counts no miss."""
        moment = self._moment()
        bars = _bars(addresses, moment)
        allowed = [address for address, bar in zip(addresses, bars, strict=True) if not bar]
        found = iter(self._exists(allowed, moment) or ())
        return [not bar and next(found, False) for bar in bars]

    def close(self) -> None:
        self._backend.close()

    def _moment(self) -> Moment | None:
        try:
            return Moment(self._ring(), self._policy(), self._clock())
        except Exception as error:
            self._report.fault("load the keyring or the policy", error)
            return None

    def _locate(self, address: Address, ring: Keyring) -> Place:
        header = Header.of(address, ring, self._keyspace.prefix)
        return Place(self._keyspace.entry(address, header.address_digest), header)

    def _leading_run(self, addresses: Sequence[Address]) -> tuple[int, str]:
        """How many of the leading addresses hold something, and why the next does not."""
        moment, count = self._moment(), 0
        while asked := addresses[count : max(count * LOOKUP_GROWTH, FIRST_LOOKUP)]:
            reasons = [*_bars(asked, moment), "absent"]
            allowed = next(index for index, reason in enumerate(reasons) if reason)
            if (found := self._exists(asked[:allowed], moment)) is None:
                return count, "store_fault"
            count += (run := [*found, False].index(False))
            if run < len(asked):
                return count, reasons[run] or "absent"
        return count, "absent"

    def _exists(self, addresses: Sequence[Address], moment: Moment | None) -> list[bool] | None:
        """Whether each holds something, in one round trip, or None after a fault."""
        if not (moment and addresses):
            return []
        keys = [self._locate(address, moment.ring).store_key for address in addresses]
        try:
            return self._backend.exists(keys)
        except Exception as error:
            self._report.fault("look entries up", error)
            return None

    def _write(self, items: list[tuple[Address, memoryview]], moment: Moment) -> list[bool]:
        """Whether each was stored, or an empty list after a fault."""
        # A bucket lasts one epoch, so this outlasts it, and is two epochs from its start at most.
        expiry = math.ceil(moment.now) + moment.policy.epoch
        sealed = []
        for address, view in items:
            store_key, header = self._locate(address, moment.ring)
            sealed.append((store_key, Sealed(view, header, store_key, moment.ring.current, expiry)))
        try:
            return self._backend.put(sealed, min(moment.policy.ttl, moment.policy.epoch))
        except Exception as error:
            self._report.fault("store entries", error)
            return []

    def _get(self, addresses: Sequence[Address], stop_at_miss: bool) -> list[memoryview | None]:
        moment = self._moment()
        bars = _bars(addresses, moment)
        allowed = [address for address, bar in zip(addresses, bars, strict=True) if not bar]
        fetched = iter(self._fetch(allowed, moment) if moment and allowed else ())
        hits: list[Hit | None] = []
        ttl = moment.policy.ttl if moment else 0
        for address, bar in zip(addresses, bars, strict=True):
            if bar:
                _series(address).miss(bar)
            hits.append(None if bar else self._count(address, *next(fetched), ttl))
            if stop_at_miss and not hits[-1]:
                break
        for _, unused in fetched:
            if isinstance(unused, Found) and isinstance(unused.result, Hit):
                wipe(unused.result.payload)
        if moment and any(hits):
            self._renew(list(filter(None, hits)), moment.policy)
        return [hit.payload if hit else None for hit in hits]

    def _fetch(self, addresses: list[Address], moment: Moment) -> list[tuple[Place, Outcome]]:
        places = [self._locate(address, moment.ring) for address in addresses]
        opener = functools.partial(self._open, moment, Staging(len(places)))
        wanted = [(place.store_key, functools.partial(opener, place)) for place in places]
        try:
            return list(zip(places, self._backend.get(wanted), strict=True))
        except Exception as error:
            self._report.fault("read entries", error)
            return [(place, StoreError()) for place in places]

    def _open(
        self, moment: Moment, staging: Staging, place: Place, size: int, read: Read
    ) -> Hit | Refused:
        """It counts nothing, because a back end may call it again after a fault."""
        if size > self._max_entry_bytes + OVERHEAD:
            return Refused(Cause.TOO_LARGE)
        try:
            envelope = Envelope.verify(size, read, place.header, moment.ring, moment.now)
            # It was sealed when epochs were longer, and would outlive today's.
            if envelope.expiry > moment.now + moment.policy.epoch + CLOCK_ALLOWANCE:
                return Refused(Cause.OLD_POLICY)
            payload = envelope.decrypt(place.store_key, staging.allocate)
        except Refused as refusal:
            # Its traceback would keep the staging buffer alive.
            return Refused(refusal.cause, refusal.foreign)
        return Hit(payload, place, envelope.expiry)

    def _count(self, address: Address, place: Place, found: Outcome, ttl: float) -> Hit | None:
        """Count what a read found as exactly one hit, miss or reject."""
        series = _series(address)
        if found is None:
            series.miss("absent")
        elif isinstance(found, StoreError):
            self._report.fault("read entries", found)
            series.miss("store_fault")
        elif isinstance(found.result, Hit):
            series.hit(len(found.result.payload), found.ttl, ttl)
            return found.result
        elif found.result.cause.value in metrics.REJECTS:
            series.reject(found.result.cause.value)
            self._report.reject(found.result, place.header, place.store_key)
        else:
            series.miss(found.result.cause.value)
        return None

    def _renew(self, hits: list[Hit], policy: Policy) -> None:
        now = self._clock()
        window, elapsed = divmod(now, policy.epoch)
        ttls = {hit.place.store_key: min(policy.ttl, max(hit.expiry - now, 0.001)) for hit in hits}
        labels = [hit.place.header.tenant_label for hit in hits]
        counter = self._keyspace.counter
        counts = {counter(label.hex(), int(window)): labels.count(label) for label in set(labels)}
        try:
            self._backend.touch(ttls, counts, 2 * policy.epoch - elapsed)
        except Exception as error:
            self._report.fault("renew entries and count their hits", error)


def _bars(addresses: Sequence[Address], moment: Moment | None) -> list[str | None]:
    """For each address, why it is kept from the store, if it is."""
    if not moment:
        return ["bad_config"] * len(addresses)
    ring, rule = moment.ring, moment.policy.for_label
    return [_bar(address, rule(ring, address.salt.tenant_label)) for address in addresses]


def _bar(address: Address, rule: TenantPolicy) -> str | None:
    if rule.blocked or not rule.cache:
        return "disabled"
    # Or work that began before a purge could put back what the purge deleted.
    return "old_policy" if address.salt.generation < rule.generation else None


def _series(address: Address) -> metrics.TenantMetrics:
    return metrics.tenant(address.salt.tenant_label)
