"""How each rank tells the supervisor that it has carried out a step's plan, and what it found.

An engine returns the output of one rank alone, and a violation may be on any.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import Protocol

from kvseal.state.plan import Finding


class Count(IntEnum):
    """What each rank counts from its start."""

    SAVES = 1
    CHECKS = 2
    AUDITS = 3
    FAILED_AUDITS = 4
    WITNESSED = 5
    """Times that the self-test's blocks have been seen to hold data in every part of every pool."""


class AckSender(Protocol):
    """One rank's end. Only `is_sound` may wait, so the model's thread never calls it."""

    def post(self, step: int, findings: Sequence[Finding]) -> None:
        """Confirm a step. Steps are confirmed in order, and after the counts that they made."""

    def count(self, what: Count) -> None: ...

    def is_sound(self, step: int) -> bool:
        """Whether no violation, on any rank, can have spoiled a step that this one has confirmed.

        Ranks compute together, and one may save a block for all. Most findings are only ids that a
        window has left, so after a finding it waits for the supervisor's verdict.
        """


class RankAcks(Protocol):
    """The supervisor's end. It can be pickled, which is how a rank gets its own."""

    def sender(self, rank: int) -> AckSender: ...

    def joined(self) -> None:
        """Note that every rank has its end, so that nobody else can get one."""

    def collect(self, step: int) -> list[Finding]:
        """Wait until every rank has confirmed a step. Raises KvsealError for one that does not."""

    def judge(self, step: int, *, violated: bool) -> None:
        """Tell the ranks the verdict on a step that has been collected."""

    def counts(self, what: Count) -> list[int]:
        """One for each rank. It is no older than the last step that was collected."""
