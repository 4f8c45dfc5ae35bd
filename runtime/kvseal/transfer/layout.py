"""One pool's tensors on one rank, seen as rows of bytes, a row for each block."""

from collections.abc import Sequence

import torch

from kvseal.core.errors import ConfigError


class Layout:
    """A row is each layer's part of the block in turn, whatever the layers' strides."""

    def __init__(self, layers: Sequence[torch.Tensor], blocks: int) -> None:
        # Layers that share their KV share one tensor.
        distinct = {layer.data_ptr(): layer for layer in layers}.values()
        self.views = [_by_block(layer, blocks) for layer in distinct]
        self.block_bytes = sum(view[0].numel() for view in self.views)
        self.shape = repr([(layer.dtype, *layer.shape[1:], *_order(layer)) for layer in distinct])


def unknown_layout(layer: torch.Tensor, blocks: int) -> ConfigError:
    return ConfigError(
        f"the sealed store does not know the KV layout {list(layer.shape)} for {blocks} blocks; "
        "serve this model without a store"
    )


def _by_block(layer: torch.Tensor, blocks: int) -> torch.Tensor:
    """The layer's bytes, with the kernel's blocks grouped into the scheduler's."""
    if layer.dim() < 2 or layer.stride(-1) != 1 or len(layer) % blocks:
        raise unknown_layout(layer, blocks)
    return torch.unflatten(layer.view(torch.uint8), 0, (blocks, -1))


def _order(layer: torch.Tensor) -> list[int]:
    """The order of a block's dimensions in memory, where a kernel may read it raw."""
    return sorted(range(1, layer.dim()), key=layer.stride)
