"""What the ledger tells every rank before a step, and what a rank answers."""

from dataclasses import dataclass, field
from typing import NamedTuple

NOBODY = 0
# It pads block tables, and belongs to nobody.
NULL_BLOCK = 0


@dataclass(slots=True)
class StepPlan:
    """Numbers and request ids alone, because an engine logs them when it crashes."""

    step: int
    scrub: list[int] = field(default_factory=list)
    witness: list[int] = field(default_factory=list)
    """The self-test's blocks among those. They are read before the scrub and after it."""
    grants: dict[int, int] = field(default_factory=dict)
    """Block to owner. It takes effect after the scrub."""
    left: list[str] = field(default_factory=list)
    joined: dict[str, tuple[int, int]] = field(default_factory=dict)
    """Request to its ticket and its owner. It takes effect after `left`."""
    spans: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """For each request whose blocks changed, a start and a stop in each block table.

    It uses no column from the stop on, and has a block in each one from the start up to there.
    """


class Lease(NamedTuple):
    """The terms on which a transfer was planned. It lapses if a block changes hands after that."""

    owner: int
    step: int


class Finding(NamedTuple):
    """An entry of a request's block table that was not its boundary's."""

    ticket: int
    table: int
    column: int
    block: int
    owner: int
