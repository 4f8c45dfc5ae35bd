"""One rank with no engine: a pool, its guard and its mover, and a sealed store in memory."""

import time
from collections.abc import Callable, Iterable, Sequence

from torch import Tensor

from kvseal.core.boundary import Boundary, Provenance
from kvseal.core.errors import KvsealError
from kvseal.core.keyring import Keyring
from kvseal.core.policy import Policy
from kvseal.core.salt import Salt
from kvseal.state.acks import Count
from kvseal.state.file_acks import FileAcks
from kvseal.state.guard import RankGuard
from kvseal.state.plan import BlockChanges, Lease, StepPlan
from kvseal.state.pools import IdSpace, Pool, PoolKind, PoolSpec
from kvseal.store.entries import Entries
from kvseal.transfer.layout import Layout
from kvseal.transfer.mover import Mover
from kvseal.transfer.plan import Transfer
from kvseal.transfer.store import BlockFormat, BlockStore

SPACE, OWNER, NEXT_OWNER = "kv", 1, 2
PATIENCE_SECONDS = 120
PROVENANCE = Provenance(model="-", weights="-", tokenizer="-", revision="doctor", region="-")
POLICY = Policy(ttl=3600, epoch=86400)


class Rank:
    """Every block but the null one is `OWNER`'s at first."""

    def __init__(
        self, layers: Sequence[Tensor], blocks: int, kind: PoolKind = PoolKind.PREFIX
    ) -> None:
        self.acks, self.step, self._saves = new_acks(), 0, 0
        spec = PoolSpec(SPACE, kind, IdSpace(SPACE, blocks), block_size=1)
        self.guard = RankGuard(self.acks.sender(0), [Pool(spec, layers)])
        ring, layout = Keyring.generate(), Layout(layers, blocks)
        boundary = Boundary(tenant="doctor", **vars(PROVENANCE))
        bucket = int(time.time() // POLICY.epoch) + 1
        self._salt = Salt.of(boundary, ring, generation=0, bucket=bucket)
        self.entries = Entries.connect(
            "memory://", ring=lambda: ring, policy=lambda: POLICY, prefix="doctor"
        )
        self.store = BlockStore(self.entries, PROVENANCE, BlockFormat.of(layout.block_bytes))
        # A stalled stream is part of some trials, so no load runs out of time.
        self.mover = Mover(self.guard, [layout], [self.store], clock=float)
        self.take_step(grants=dict.fromkeys(range(1, blocks), OWNER))

    def take_step(self, scrub: Iterable[int] = (), grants: dict[int, int] | None = None) -> None:
        self.step += 1
        self.guard.begin(StepPlan(self.step, {SPACE: BlockChanges(list(scrub), [], grants or {})}))
        self.guard.skip()

    def hand_over(self, blocks: Sequence[int]) -> None:
        """Take a step that gives these blocks to another boundary."""
        self.take_step(blocks, dict.fromkeys(blocks, NEXT_OWNER))

    def save(self, blocks: Sequence[int], name: str = "") -> None:
        self._saves += 1
        self.mover.save([self._transfer(blocks, name)])

    def load(self, blocks: Sequence[int], name: str = "") -> None:
        """Start loading what was saved under that name into these blocks."""
        self.mover.start_loads([self._transfer(blocks, name)])

    def stored(self, count: int, name: str = "") -> list[bytes]:
        transfer = self._transfer(range(count), name)
        addresses = self.store.addresses(self._salt, transfer.fingerprints)
        return list(map(bytes, self.entries.get_run(addresses)))

    def wait_for_saves(self, but: int = 0) -> None:
        wait_until(lambda: self.acks.counts(Count.SAVES)[0] >= self._saves - but)

    def wait_for_load(self) -> bool:
        """Whether it worked."""
        ended: dict[str, bool] = {}
        wait_until(lambda: ended.update(self.mover.finish_loads()) or ended)
        return all(ended.values())

    def close(self) -> None:
        self.mover.close()
        self.entries.close()

    def _transfer(self, blocks: Sequence[int], name: str) -> Transfer:
        fingerprints = [f"{name} {at}".encode().ljust(32) for at in range(len(blocks))]
        return Transfer(name, self._salt, Lease(OWNER, self.step), 0, fingerprints, list(blocks))


def new_acks(findings: int = 8) -> FileAcks:
    acks = FileAcks(ranks=1, depth=8, findings=findings)
    acks.joined()
    return acks


def wait_until(is_done: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not is_done():
        if time.monotonic() > deadline:
            raise KvsealError(f"nothing happened for {PATIENCE_SECONDS} s")
        time.sleep(0.001)
