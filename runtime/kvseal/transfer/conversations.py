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
    ends_by: float
    """The latest that its salt can turn over."""


class Conversations:
    """A mark is a keyed hash. It lasts `ttl`, and goes with a purge, as cached state does."""

    def __init__(self, snapshot: PolicySnapshot, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._snapshot, self._epoch_began = snapshot, clock()
        self._marks: OrderedDict[tuple[str, bytes], _Mark] = OrderedDict()  # the oldest is first
        self._counts: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self._marks)

    def follow(self, snapshot: PolicySnapshot) -> None:
        """Forget what has expired, and what the policy no longer lets be kept."""
        before, self._snapshot = self._snapshot, snapshot
        if snapshot.epoch_number != before.epoch_number:
            self._epoch_began = self._clock()
        if not snapshot.same_as(before):
            for key in [k for k, one in self._marks.items() if snapshot.bar(one.holder) in ORDERED]:
                self._forget(key)
        oldest = self._clock() - min(snapshot.policy.ttl, snapshot.policy.epoch)
        while self._marks and self._marks[key := next(iter(self._marks))].left_at <= oldest:
            self._forget(key)

    def note(self, holder: Holder, fingerprints: Sequence[bytes]) -> int:
        """Mark a prompt, given by its blocks. Returns how often its conversation has come back.

        One that is about to turn over counts as new, since what it saved would soon be of no use.
        """
        policy, salt, now = self._snapshot.policy, holder.salt, self._clock()
        if not (fingerprints and policy.max_write_rate) or self._snapshot.bar(holder):
            return 0
        # Its phase is not known here, but the older of the two live buckets ends with this epoch.
        is_older = salt.bucket == self._snapshot.epoch_number
        returns, ends_by = 0, (self._epoch_began if is_older else now) + policy.epoch
        # Not at the last block: a chat template may end a prompt with tokens that it later drops.
        end = max(len(fingerprints) - 2, 0)
        for at in reversed(range(len(fingerprints))):
            if (key := (salt.boundary_digest, fingerprints[at])) in self._marks:
                last = self._forget(key)
                # The same prompt again, as a retry or another sample, is no new turn.
                returns = last.returns + (at < end)
                if last.holder.salt.bucket == salt.bucket:
                    ends_by = min(ends_by, last.ends_by)
                break
        key = salt.boundary_digest, fingerprints[end]
        if self._counts[holder.tenant] < MAX_MARKS and key not in self._marks:
            self._marks[key] = _Mark(holder, returns, now, ends_by)
            self._counts[holder.tenant] += 1
        return returns if ends_by - now > min(policy.ttl, policy.epoch * 2 / 3) else 0

    def _forget(self, key: tuple[str, bytes]) -> _Mark:
        mark = self._marks.pop(key)
        self._counts[tenant := mark.holder.tenant] -= 1
        if not self._counts[tenant]:
            del self._counts[tenant]
        return mark
