"""What the store has of one prompt, in each pool, and what follows from that."""

import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from kvseal.state.pools import NULL_BLOCK, PoolKind, PoolSpec


@dataclass
class StoredBlocks:
    """A prompt's whole blocks in one pool. A block is `present` only if every rank's share is."""

    spec: PoolSpec
    fingerprints: list[bytes]
    present: list[bool]
    grain: int
    """Hits end at multiples of this many tokens."""
    offered: int = 0
    """The blocks before this one have had their chance to be saved."""

    def needed(self, cached: int, hit: int) -> range:
        """The columns to load for a hit of so many tokens, beyond the engine's `cached` ones."""
        size = self.spec.block_size
        return range(max(self.spec.first_needed(hit), cached // size), hit // size)

    def is_of_use(self, column: int) -> bool:
        """Whether any hit could need it. A short window leaves most of a grain's blocks out."""
        next_end = math.ceil((column + 1) * self.spec.block_size / self.grain) * self.grain
        return self.spec.first_needed(next_end) <= column

    def lacking(self, columns: Iterable[int]) -> list[int]:
        return [at for at in columns if not self.present[at] and self.is_of_use(at)]

    def has(self, columns: range) -> bool:
        return all(self.present[columns.start : columns.stop])

    @property
    def next_whole(self) -> float:
        """How many tokens must be computed before there is more to offer."""
        is_over = self.offered == len(self.present)
        return math.inf if is_over else (self.offered + 1) * self.spec.block_size

    def offer(self, computed: int, table: Sequence[int], checkpoints: Container[int]) -> list[int]:
        """The columns to save, of those that are whole once so many tokens are computed."""
        whole, rest = divmod(computed, self.spec.block_size)
        stop = min(whole, len(self.present))
        columns: Sequence[int] = range(self.offered, stop)
        self.offered = max(self.offered, stop)
        if self.spec.kind is PoolKind.CHECKPOINT:
            # The running state is its block's only in the step that ends where the block does.
            running = None if rest else whole - 1
            columns = [at for at in columns if at == running or table[at] in checkpoints]
        return [at for at in self.lacking(columns) if table[at] != NULL_BLOCK]


def longest_hit(pools: Sequence[StoredBlocks], cached: int, most: int) -> int:
    """The most tokens, up to `most`, at whose end every pool has what a hit needs."""
    grain = math.lcm(*(pool.spec.block_size for pool in pools))
    for pool in pools:
        stop = len(pool.present)
        if pool.spec.kind is PoolKind.PREFIX:
            stop = [*pool.present, False].index(False)
        most = min(most, stop * pool.spec.block_size)
    hits = range(most // grain * grain, cached, -grain)
    return next((hit for hit in hits if all(p.has(p.needed(cached, hit)) for p in pools)), cached)
