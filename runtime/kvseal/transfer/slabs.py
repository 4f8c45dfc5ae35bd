"""Rows on the host for batches of any size, cut from pinned slabs of one size.

Torch keeps what it has pinned for ever, and reuses it only for the same power of two. Batches that
were pinned one by one would come to hold a whole backlog's worth for each size.
"""

import threading

import torch

from kvseal.state.device import Device


class Slabs:
    """Thread-safe. A slab goes back to torch when the last rows that were cut from it have gone."""

    def __init__(self, device: Device, largest: int) -> None:
        self._device, self._size = device, 1 << (2 * largest - 1).bit_length()
        self._lock = threading.Lock()
        self._rest = torch.empty(0, dtype=torch.uint8, device="cpu")

    def rows(self, count: int, width: int) -> torch.Tensor:
        if not self._device.queues:
            return self._device.host_buffer(count, width)
        size = count * width
        with self._lock, torch.inference_mode(False):
            if len(self._rest) < size:
                self._rest = self._device.host_buffer(self._size)
            rows, self._rest = self._rest[:size], self._rest[size:]
            return rows.view(count, width)
