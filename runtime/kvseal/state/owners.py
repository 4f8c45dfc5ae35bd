"""A rank's copies of who owns each block of an id space: on the host, and on a device."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from kvseal.state.device import Device
from kvseal.state.device import Numbers as Numbers
from kvseal.state.plan import NOBODY, BlockChanges, Lease


class Owners:
    def __init__(self, blocks: int) -> None:
        # One more, which is nobody's, stands for every id that is out of range.
        self.by_block: Numbers = np.full(blocks + 1, NOBODY, dtype=np.int64)
        self.listeners: list[Callable[[Mapping[int, int]], None]] = []
        """Each is given the blocks that change hands, with their new owners."""
        self._since: Numbers = np.zeros(blocks, dtype=np.int64)
        # A step's few are quicker one by one, through a memoryview, than through NumPy.
        self._views = self.by_block.data, self._since.data

    def follow(self, changes: BlockChanges, step: int) -> None:
        changed = changes.grants
        if changes.scrub:
            changed = dict.fromkeys(changes.scrub, NOBODY) | changed
        by_block, since = self._views
        for block, owner in changed.items():
            by_block[block] = owner
            since[block] = step
        for listener in self.listeners:
            listener(changed)

    def holds(self, lease: Lease, blocks: list[int]) -> bool:
        unchanged = (self.by_block[blocks] == lease.owner) & (self._since[blocks] <= lease.step)
        return bool(unchanged.all())

    def of(self, block: int) -> int:
        return int(self.by_block.take(block, mode="clip"))


class DeviceOwners:
    """The copy on a device, of each pool's owners. A check brings it up to date as it begins."""

    def __init__(self, by_pool: Sequence[Owners], device: Device) -> None:
        spaces = list(dict.fromkeys(by_pool))
        sizes = [len(owners.by_block) for owners in spaces]
        self.whole = device.upload(np.concatenate([owners.by_block for owners in spaces]))
        parts = dict(zip(spaces, self.whole.split_with_sizes(sizes), strict=True))
        self.by_pool = [parts[owners] for owners in by_pool]
        self._changes: list[tuple[int, dict[int, int]]] = []
        for owners, part in parts.items():
            changes: dict[int, int] = {}
            self._changes.append((int(part.storage_offset()), changes))
            owners.listeners.append(changes.update)

    def take_changes(self) -> list[int]:
        """Each place in `whole` that is out of date, and its new owner."""
        taken: list[int] = []
        for start, changes in self._changes:
            for block, owner in changes.items():
                taken += start + block, owner
            changes.clear()
        return taken
