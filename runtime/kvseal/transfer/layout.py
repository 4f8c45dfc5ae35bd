"""One pool's tensors on one rank, read and written as rows of bytes, a row for each block."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch

from kvseal.core.errors import ConfigError
from kvseal.state import device


class Layout:
    """A row is each layer's part of the block in turn, whatever the layers' strides.

    Call `read` and `write` on the model's thread. On a GPU they are queued on its stream, after
    the steps that came before and ahead of those that follow, and the host does not wait. Each
    copy that is made on the way is zeroed, because an allocator hands memory out as it finds it.
    """

    def __init__(self, layers: Sequence[torch.Tensor], blocks: int) -> None:
        # Layers that share their KV share one tensor.
        distinct = {layer.data_ptr(): layer for layer in layers}.values()
        self._layers = [_by_block(layer, blocks) for layer in distinct]
        self._device = device.at(self._layers[0].device)
        self.block_bytes = sum(layer[0].numel() for layer in self._layers)
        self.shape = repr([(layer.dtype, *layer.shape[1:], *_order(layer)) for layer in distinct])

    def new_rows(self, blocks: int) -> torch.Tensor:
        return self._device.host_buffer(blocks, self.block_bytes)

    def read(self, blocks: Sequence[int]) -> Callable[[], torch.Tensor]:
        """Copy the blocks as they are now. Any thread may call the result to get the rows."""
        index, staged = self._device.upload(blocks), self.new_rows(len(blocks))
        queues = self._device.queues
        rows = torch.empty_like(staged, device=self._device.place) if queues else staged
        with _zeroed_on_failure(rows):
            for layer, columns in self._columns(rows):
                gathered = layer[index]
                columns.copy_(gathered)
                gathered.zero_()
        if queues:
            staged.copy_(rows, non_blocking=True)
            rows.zero_()
        return self._once_copied(lambda: staged)

    def write(self, blocks: Sequence[int], rows: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Copy the rows in. Any thread may call the result, which zeroes them once it can."""
        index = self._device.upload(blocks)
        on_device = rows.to(self._device.place, non_blocking=True)
        with _zeroed_on_failure(on_device):
            for layer, columns in self._columns(on_device):
                layer[index] = columns
        if on_device is not rows:
            on_device.zero_()
        return self._once_copied(rows.zero_)

    def _once_copied(self, then: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
        wait = self._device.mark()

        def wait_and_then() -> torch.Tensor:
            wait()
            return then()

        return wait_and_then

    def _columns(self, rows: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each layer with its part of the rows, in the widest words that fit, for speed."""
        parts = rows.split_with_sizes([layer[0].numel() for layer in self._layers], dim=1)
        for layer, part in zip(self._layers, parts, strict=True):
            columns = torch.unflatten(part, 1, layer.shape[1:])
            try:
                pair = layer.view(torch.int64), columns.view(torch.int64)
            except RuntimeError:
                pair = layer, columns
            yield pair


def unknown_layout(layer: torch.Tensor, blocks: int) -> ConfigError:
    return ConfigError(
        f"the sealed store does not know the KV layout {list(layer.shape)} for {blocks} blocks; "
        "serve this model without a store"
    )


@contextlib.contextmanager
def _zeroed_on_failure(rows: torch.Tensor) -> Iterator[None]:
    """Zero a copy that is left half made. A device may run out of memory, and the engine go on."""
    try:
        yield
    except BaseException:
        rows.zero_()
        raise


def _by_block(layer: torch.Tensor, blocks: int) -> torch.Tensor:
    """The layer's bytes, with the kernel's blocks grouped into the scheduler's."""
    if layer.dim() < 2 or layer.stride(-1) != 1 or len(layer) % blocks:
        raise unknown_layout(layer, blocks)
    return torch.unflatten(layer.view(torch.uint8), 0, (blocks, -1))


def _order(layer: torch.Tensor) -> list[int]:
    """The order of a block's dimensions in memory, where a kernel may read it raw."""
    return sorted(range(1, layer.dim()), key=layer.stride)
