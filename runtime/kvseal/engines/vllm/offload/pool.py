"""One worker's KV tensors, read and written as rows of bytes, a row for each block."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from kvseal.core.errors import ConfigError


class Pool:
    """vLLM shows each layer as [kernel blocks, heads, tokens, content], whatever its strides.

    Call `read` and `write` on the model's thread. On a GPU they are queued on its stream, after
    the steps that came before and ahead of those that follow, and the host does not wait. Each
    copy that is made on the way is zeroed, because an allocator hands memory out as it finds it.
    """

    def __init__(self, layers: Iterable[torch.Tensor], blocks: int, block_size: int) -> None:
        # Layers that share their KV share one tensor.
        distinct = {layer.data_ptr(): layer for layer in layers}.values()
        self._layers = [_by_block(layer, blocks, block_size) for layer in distinct]
        self._device = self._layers[0].device
        self._on_gpu = self._device.type != "cpu"
        self.block_bytes = sum(layer[0].numel() for layer in self._layers)
        self.shape = repr([(layer.dtype, *layer.shape[1:], *_order(layer)) for layer in distinct])

    def staging(self, blocks: int) -> torch.Tensor:
        with torch.inference_mode(False):  # or another thread could not zero it
            return torch.empty(blocks, self.block_bytes, dtype=torch.uint8, pin_memory=self._on_gpu)

    def read(self, blocks: Sequence[int]) -> Callable[[], torch.Tensor]:
        """Copy the blocks as they are now. Any thread may call the result to get the rows."""
        index = self._index(blocks)
        staged = self.staging(len(blocks))
        rows = torch.empty_like(staged, device=self._device) if self._on_gpu else staged
        with _zeroed_on_failure(rows):
            for layer, columns in self._columns(rows):
                gathered = layer[index]
                columns.copy_(gathered)
                gathered.zero_()
        if not self._on_gpu:
            return lambda: staged
        staged.copy_(rows, non_blocking=True)
        rows.zero_()
        copied = torch.accelerator.current_stream(self._device).record_event()

        def wait() -> torch.Tensor:
            copied.synchronize()
            return staged

        return wait

    def write(self, blocks: Sequence[int], rows: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Copy the rows in. Any thread may call the result, which zeroes them once it can."""
        index, on_device = self._index(blocks), rows.to(self._device, non_blocking=True)
        with _zeroed_on_failure(on_device):
            for layer, columns in self._columns(on_device):
                layer[index] = columns
        if not self._on_gpu:
            return rows.zero_
        on_device.zero_()
        copied = torch.accelerator.current_stream(self._device).record_event()

        def wipe() -> torch.Tensor:
            copied.synchronize()
            return rows.zero_()

        return wipe

    def _index(self, blocks: Sequence[int]) -> torch.Tensor:
        return torch.tensor(blocks, pin_memory=self._on_gpu).to(self._device, non_blocking=True)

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


@contextlib.contextmanager
def _zeroed_on_failure(rows: torch.Tensor) -> Iterator[None]:
    """A device that runs out of memory half-way drops the transfer, and the engine goes on."""
    try:
        yield
    except BaseException:
        rows.zero_()
        raise


def _by_block(layer: torch.Tensor, blocks: int, block_size: int) -> torch.Tensor:
    """The layer's bytes, with the kernel's blocks grouped into the scheduler's."""
    if (
        layer.dim() != 4
        or layer.stride(3) != 1
        or len(layer) * layer.size(2) != blocks * block_size
    ):
        raise ConfigError(
            f"the sealed store does not know the KV layout {list(layer.shape)} for {blocks} blocks "
            f"of {block_size} tokens; serve this model without a store"
        )
    return torch.unflatten(layer.view(torch.uint8), 0, (blocks, -1))


def _order(layer: torch.Tensor) -> list[int]:
    """A kernel may read a block as raw memory, so the order within it is part of the layout."""
    return sorted(range(1, 4), key=layer.stride)
