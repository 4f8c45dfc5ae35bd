"""Whether a salt's state may be kept, under the policy and the keyring of this moment."""

from dataclasses import dataclass, field
from enum import StrEnum

from kvseal.core.errors import ConfigError
from kvseal.core.keyring import Keyring
from kvseal.core.pod import Pod
from kvseal.core.policy import Policy
from kvseal.state.salts import RESERVED_LABEL, Holder


class Cause(StrEnum):
    """Why a block is zeroed."""

    EVICTED = "evicted"
    RELEASED = "released"
    ABORTED = "aborted"
    PREEMPTED = "preempted"
    EXPIRED = "expired"
    EPOCH = "epoch"
    PURGED = "purged"
    DISABLED = "disabled"
    REVOKED = "revoked"
    VIOLATION = "violation"
    SELF_TEST = "self_test"


# Those that somebody asked for, and waits to see confirmed.
ORDERED = frozenset({Cause.PURGED, Cause.DISABLED, Cause.REVOKED})


@dataclass(frozen=True)
class PolicySnapshot:
    """The policy, keyring and epoch of one moment. With no ring, nothing may be kept."""

    policy: Policy
    ring: Keyring | None = field(repr=False)
    epoch_number: int

    @classmethod
    def read(cls, pod: Pod, now: float) -> "PolicySnapshot":
        try:
            # The policy first: whoever is shown its digest may count on a keyring as new as it.
            policy = pod.policy()
            return cls(policy, pod.ring(), int(now // policy.epoch))
        except ConfigError:
            return NOTHING_ALLOWED

    def same_as(self, other: "PolicySnapshot") -> bool:
        """Whether nothing has changed. A mounted file gives one object until it does."""
        files = self.policy is other.policy and self.ring is other.ring
        return files and self.epoch_number == other.epoch_number

    def bar(self, holder: Holder) -> Cause | None:
        """Why nothing may be kept for a holder, if that is so."""
        salt = holder.salt
        if salt.tenant_label == RESERVED_LABEL:
            return None
        if self.ring is None or holder.identity != self.ring.identity:
            return Cause.REVOKED
        own = self.policy.for_label(self.ring, salt.tenant_label)
        if salt.generation < own.generation:
            return Cause.PURGED
        if own.blocked or not own.cache:
            return Cause.DISABLED
        # A salt's phase is under one epoch, and is not known here. So just two buckets can be live.
        return None if 0 <= salt.bucket - self.epoch_number <= 1 else Cause.EPOCH


# Before the files have been read, and while either does not load.
NOTHING_ALLOWED = PolicySnapshot(Policy(enabled=False, batching="PerBoundary"), None, 0)
