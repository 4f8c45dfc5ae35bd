"""A rank's copies of who owns each block of an id space: on the host, and on a device."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from kvseal.state.device import Device
from kvseal.state.plan import NOBODY, BlockChanges, Lease

Numbers = NDArray[np.int64]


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
    """The copy on a device, which follows the host's. Nothing here waits for that device."""

    def __init__(self, owners: Owners, device: Device) -> None:
        self._device = device
        self._by_block = device.upload(owners.by_block)
        owners.listeners.append(self._follow)

    def of(self, blocks: torch.Tensor) -> torch.Tensor:
        return self._by_block[blocks.clamp(0, len(self._by_block) - 1)]

    def _follow(self, changed: Mapping[int, int]) -> None:
        index, owners = self._device.upload([list(changed), list(changed.values())])
        self._by_block.index_copy_(0, index, owners)
