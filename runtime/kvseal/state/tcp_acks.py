"""Acks for the ranks of several pods, in a `TCPStore`, which is how PyTorch's ranks meet.

Each rank keeps one key up to date, and waits for no reply. The supervisor reads them all at once.
"""

import json
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from torch.distributed import DistError, TCPStore  # type: ignore[attr-defined]

from kvseal.core.errors import KvsealError
from kvseal.state.acks import Count
from kvseal.state.plan import Finding

PATIENCE_SECONDS = 120
VERDICT = "acks/verdict"
Address = tuple[str, int]


class _Record(NamedTuple):
    """What a rank has said so far."""

    step: int
    found_in: int
    """The step of its last finding."""
    counts: list[int]
    findings: list[list[int]]
    """Those of the steps that may be in flight, each after the number of its step."""


def connect(address: Address) -> TCPStore:
    return TCPStore(*address, timeout=timedelta(seconds=PATIENCE_SECONDS))


class TcpAcks:
    """`depth` is more steps than can be in flight."""

    def __init__(self, ranks: int, depth: int, address: Address, is_copy: bool = False) -> None:
        self._ranks, self.depth, self.address = ranks, depth, address
        self._store = connect(address)
        self._keys = [f"acks/{rank}" for rank in range(ranks)]
        self._records = [_Record(0, 0, [0] * len(Count), [])] * ranks
        self._violated_in = 0
        if not is_copy:
            for key, value in zip([*self._keys, VERDICT], [*self._records, [0, 0]], strict=True):
                _write(self._store, key, value)
            self._read()  # a write has no reply, and these must come before any rank's

    def __reduce__(self) -> tuple[Any, ...]:
        return TcpAcks, (self._ranks, self.depth, self.address, True)

    def sender(self, rank: int) -> "_Sender":
        return _Sender(self, self._keys[rank])

    def joined(self) -> None:
        """Nothing closes a store to others but the network's policy."""

    def collect(self, step: int) -> list[Finding]:
        # A rank posts before it computes, so by the time of the output there is seldom a wait.
        if not self._wait(lambda: self._late(step) is None, pause=0.0001):
            late = self._late(step)
            raise KvsealError(f"rank {late} did not confirm that it had checked step {step}")
        found = (one for record in self._records for one in record.findings)
        return [Finding(*fields) for its_step, *fields in found if its_step == step]

    def judge(self, step: int, *, violated: bool) -> None:
        self._violated_in = step if violated else self._violated_in
        if violated or self._has_findings_after(step - self.depth):
            _write(self._store, VERDICT, [step, self._violated_in])

    def counts(self, what: Count) -> list[int]:
        self._read()
        return [record.counts[what - 1] for record in self._records]

    def is_sound(self, step: int) -> bool:
        """As a sender's, which has this object to itself."""
        settled = max(step - self.depth, 0)  # a violation up to here has been contained
        self._read()
        if not self._wait(lambda: self._late(step) is None):
            return False
        if self._has_findings_after(settled) and not self._wait(lambda: self._verdict[0] >= step):
            return False
        return self._verdict[1] <= settled

    def _late(self, step: int) -> int | None:
        return next((rank for rank, one in enumerate(self._records) if one.step < step), None)

    def _has_findings_after(self, step: int) -> bool:
        return any(record.found_in > max(step, 0) for record in self._records)

    def _wait(self, is_done: Callable[[], bool], pause: float = 0.002) -> bool:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not is_done():
            self._read()
            if is_done():
                break
            if time.monotonic() > deadline:
                return False
            time.sleep(pause)
            pause = min(2 * pause, 0.002)
        return True

    def _read(self) -> None:
        try:
            values = self._store.multi_get([*self._keys, VERDICT])
        except DistError as error:
            raise _lost() from error
        *records, verdict = json.loads(b"[%s]" % b",".join(values))
        self._records = [_Record(*record) for record in records]
        self._verdict: list[int] = verdict


class _Sender:
    def __init__(self, acks: TcpAcks, key: str) -> None:
        # A connection of its own, so that the model's thread never waits behind a read.
        self._acks, self._key, self._store = acks, key, connect(acks.address)
        self._record = _Record(0, 0, [0] * len(Count), [])
        self._lock = threading.Lock()

    def post(self, step: int, findings: Sequence[Finding]) -> None:
        with self._lock:
            _, found_in, counts, earlier = self._record
            kept = [one for one in earlier if one[0] > step - self._acks.depth]
            kept += ([step, *map(int, finding)] for finding in findings)
            self._record = _Record(step, step if findings else found_in, counts, kept)
            _write(self._store, self._key, self._record)

    def count(self, what: Count) -> None:
        with self._lock:
            self._record.counts[what - 1] += 1
            # The others go with their step. A save may end when no more steps are coming.
            if what is Count.SAVES:
                _write(self._store, self._key, self._record)

    def is_sound(self, step: int) -> bool:
        try:
            return self._acks.is_sound(step)
        except KvsealError:
            return False


def _write(store: TCPStore, key: str, value: object) -> None:
    try:
        store.set(key, json.dumps(value))
    except DistError as error:
        raise _lost() from error


def _lost() -> KvsealError:
    return KvsealError("the replica's leader is out of reach, so no step can be confirmed")
