"""What the supervisor tells every rank before a step, and what a rank answers."""

from dataclasses import dataclass, field
from typing import NamedTuple

NOBODY = 0


@dataclass(slots=True)
class BlockChanges:
    """The blocks of one id space that change hands in a step."""

    scrub: list[int] = field(default_factory=list)
    witness: list[int] = field(default_factory=list)
    """The self-test's blocks among those. They are read before the scrub and after it."""
    grants: dict[int, int] = field(default_factory=dict)
    """Block to owner. It takes effect after the scrub."""
    witness_pools: dict[int, int] = field(default_factory=dict)
    """The pool that each of the witness's blocks was in, where pools are `overlaid`."""


@dataclass(slots=True)
class StepPlan:
    """What each rank does before a step. It has no salt: an engine logs it when it crashes."""

    step: int
    changes: dict[str, BlockChanges] = field(default_factory=dict)
    """By id space."""
    left: list[str] = field(default_factory=list)
    joined: dict[str, tuple[int, int]] = field(default_factory=dict)
    """Request to its ticket and its owner. It takes effect after `left`."""
    spans: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """For each request whose blocks changed, a start and a stop in each pool's table.

    It uses no column from the stop on, and has a block in each one from the start up to there.
    Ranks check by these, and not by lengths of their own.
    """


class Lease(NamedTuple):
    """The owner and the step of a transfer's plan. It lapses if a block then changes hands."""

    owner: int
    step: int


class Finding(NamedTuple):
    """An entry of a request's block table that was not its boundary's."""

    ticket: int
    pool: int
    column: int
    block: int
    owner: int
