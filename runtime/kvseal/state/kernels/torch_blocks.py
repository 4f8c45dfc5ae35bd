"""Zeroing and copying whole blocks, in torch. Each view is of bytes, and has blocks first."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from kvseal.state.device import Device


class Zeroer:
    def __init__(self, views: Sequence[Tensor], device: Device) -> None:
        self.views, self.device = views, device

    def zero(self, blocks: Sequence[int]) -> None:
        self.device.launch(self._zero, self.device.upload(blocks))

    def holds_data(self, blocks: Sequence[int]) -> Tensor:
        """A flag for each, on the device."""
        flags = self.device.upload([0] * len(blocks))
        self.device.launch(self._look, blocks, flags)
        return flags

    @torch.inference_mode()
    def _zero(self, index: Tensor) -> None:
        for view in self.views:
            in_words(view)[0].index_fill_(0, index, 0)

    @torch.inference_mode()
    def _look(self, blocks: Sequence[int], flags: Tensor) -> None:
        for flag, block in zip(flags, blocks, strict=True):
            for view in self.views:
                flag |= view[block].any()


class Copier:
    """A block's row is each view's part of it in turn, whatever the views' strides."""

    def __init__(self, views: Sequence[Tensor], device: Device) -> None:
        self.views, self.device = views, device
        self.block_bytes = sum(view[0].numel() for view in views)

    def gather(self, blocks: Sequence[int], rows: Tensor) -> None:
        self.device.launch(self._gather, self.device.upload(blocks), rows)

    def scatter(self, blocks: Sequence[int], rows: Tensor) -> None:
        self.device.launch(self._scatter, self.device.upload(blocks), rows)

    @torch.inference_mode()
    def _gather(self, index: Tensor, rows: Tensor) -> None:
        for view, columns in self._columns(rows):
            gathered = view[index]
            columns.copy_(gathered)
            gathered.zero_()  # an allocator hands memory out as it finds it

    @torch.inference_mode()
    def _scatter(self, index: Tensor, rows: Tensor) -> None:
        for view, columns in self._columns(rows):
            view[index] = columns

    def _columns(self, rows: Tensor) -> Iterator[Sequence[Tensor]]:
        parts = rows.split_with_sizes([view[0].numel() for view in self.views], dim=1)
        for view, part in zip(self.views, parts, strict=True):
            yield in_words(view, torch.unflatten(part, 1, view.shape[1:]))


def in_words(*tensors: Tensor) -> Sequence[Tensor]:
    """The same bytes eight at a time, which is quicker, if all of them are aligned for that."""
    try:
        return [tensor.view(torch.int64) for tensor in tensors]
    except RuntimeError:
        return tensors
