"""What the planner asks of each rank's mover."""

from dataclasses import dataclass, field, replace

from kvseal.core.salt import Salt
from kvseal.state.plan import Lease


@dataclass(frozen=True)
class Transfer:
    """A request's blocks in one pool, each with the fingerprint of the prompt up to its end."""

    request_id: str = field(repr=False)
    salt: Salt = field(repr=False)
    lease: Lease
    pool: int
    fingerprints: list[bytes] = field(repr=False)
    blocks: list[int]

    def batches(self, size: int) -> list["Transfer"]:
        runs = [slice(at, at + size) for at in range(0, len(self.blocks), size)]
        return [
            replace(self, fingerprints=self.fingerprints[run], blocks=self.blocks[run])
            for run in runs
        ]
