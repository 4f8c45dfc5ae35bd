"""How often each conversation has come back, which decides what the write budget is spent on.

A prompt leaves a mark near its end, and a later one that runs past the mark is its next turn. A
preamble that prompts only share has no mark in it. Marks are kept by boundary, so no prompt is ever
taken for the sequel of another boundary's.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvseal.state.salts import Holder
from kvseal.state.snapshot import ORDERED, PolicySnapshot

# For each tenant, so that none can crowd out another's. Past it, new ones go unmarked.
MAX_MARKS = 20_000


class _Mark(NamedTuple):
    holder: Holder
    returns: int
    left_at: float


class Conversations:
    """A mark is a keyed hash. It lasts `ttl`, and goes with a purge, as cached state does."""

    def __init__(self, snapshot: PolicySnapshot, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._snapshot = snapshot
        self._marks: OrderedDict[tuple[str, bytes], _Mark] = OrderedDict()  # the oldest is first
        self._counts: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self._marks)

    def follow(self, snapshot: PolicySnapshot) -> None:
        """Forget what has expired, and what the policy no longer lets be kept."""
        before, self._snapshot = self._snapshot, snapshot
        if not snapshot.same_as(before):
            for key in [k for k, one in self._marks.items() if snapshot.bar(one.holder) in ORDERED]:
                self._forget(key)
        oldest = self._clock() - min(snapshot.policy.ttl, snapshot.policy.epoch)
        while self._marks and self._marks[key := next(iter(self._marks))].left_at <= oldest:
            self._forget(key)

    def note(self, holder: Holder, fingerprints: Sequence[bytes]) -> int:
        """Mark a prompt, given by its blocks. Returns how often its conversation has come back."""
        if not (fingerprints and self._snapshot.policy.max_write_rate) or self._snapshot.bar(
            holder
        ):
            return 0
        # Not at the last block: a chat template may end a prompt with tokens that it later drops.
        boundary, end = holder.salt.boundary_digest, max(len(fingerprints) - 2, 0)
        returns = 0
        for at in reversed(range(len(fingerprints))):
            if (key := (boundary, fingerprints[at])) in self._marks:
                # The same prompt again, as a retry or another sample, is no new turn.
                returns = self._forget(key).returns + (at < end)
                break
        key = boundary, fingerprints[end]
        if self._counts[holder.tenant] < MAX_MARKS and key not in self._marks:
            self._marks[key] = _Mark(holder, returns, self._clock())
            self._counts[holder.tenant] += 1
        return returns

    def _forget(self, key: tuple[str, bytes]) -> _Mark:
        mark = self._marks.pop(key)
        self._counts[tenant := mark.holder.tenant] -= 1
        if not self._counts[tenant]:
            del self._counts[tenant]
        return mark
