"""Copies blocks between a pool and pinned rows on the host, beside the model's work."""

import contextlib
from collections.abc import Iterator

import torch

from kvseal.state.device import Device, Event
from kvseal.state.kernels.torch_blocks import Copier


class Channel:
    """A stream, and a buffer of `size` bytes on the device that its copies pass through in turn.

    A copy takes the same launches whatever the layers, and the host waits for none. The buffer is
    zero again by the copy's end. Use it only on the model's thread.
    """

    def __init__(self, device: Device, size: int) -> None:
        self._device, self.stream = device, device.side_stream()
        with self.stream():
            self._buffer = device.buffer(size) if device.queues else None

    def read(self, pool: Copier, blocks: list[int], rows: torch.Tensor, after: Event) -> Event:
        """Fill the rows. Returns when the blocks have been read, and may change again."""
        with self._staged(rows, after) as staged:
            pool.gather(blocks, staged)
            gathered = self._device.mark()
            if staged is not rows:
                self._device.copy(rows, staged)
        return gathered

    def write(self, pool: Copier, blocks: list[int], rows: torch.Tensor, after: Event) -> None:
        with self._staged(rows, after) as staged:
            if staged is not rows:
                self._device.copy(staged, rows)
            pool.scatter(blocks, staged)

    def mark(self) -> Event:
        """The end of all that it has been asked, a copy that failed half way included."""
        with self.stream():
            return self._device.mark()

    @contextlib.contextmanager
    def _staged(self, rows: torch.Tensor, after: Event) -> Iterator[torch.Tensor]:
        """On its stream, a place for the rows that kernels can reach. A CPU reaches the rows."""
        with self.stream():
            self._device.follow(after)
            if self._buffer is None:
                yield rows
                return
            staged = self._buffer[: rows.numel()].view_as(rows)
            try:
                yield staged
            finally:
                self._device.launch(staged.zero_)
