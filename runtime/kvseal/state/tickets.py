"""The ledger's records of boundaries and of requests."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from kvseal.state.salts import RESERVED_LABEL, Holder
from kvseal.state.snapshot import Cause


@dataclass(eq=False, slots=True)
class Owner:
    """A boundary during one epoch. Its number is never used again."""

    number: int
    holder: Holder
    bar: Cause | None = None
    """Why nothing may be kept for it, if that is so."""
    blocks: defaultdict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    """By id space."""
    zeroing: int = 0
    tickets: int = 0
    saving: int = 0
    boundary: str = field(init=False)
    """Its digest."""

    def __post_init__(self) -> None:
        self.boundary = self.holder.salt.boundary_digest

    @property
    def held(self) -> int:
        return sum(map(len, self.blocks.values())) + self.saving

    @property
    def is_reserved(self) -> bool:
        """Whether it is the self-test's."""
        return self.holder.tenant == RESERVED_LABEL


@dataclass(eq=False, slots=True)
class Ticket:
    """A request's right to use its owner's blocks."""

    number: int
    request_id: str
    owner: Owner
    request: Any = field(default=None, repr=False)
    """The engine's own object, until the ticket ends."""
    written: defaultdict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    """The blocks that it was granted, by id space."""
    ended: bool = False
    reported: bool = False
    preempted_in: int = 0

    @property
    def boundary(self) -> str:
        return self.owner.boundary
