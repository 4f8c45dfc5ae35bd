"""Zeroes whole blocks of a rank's KV tensors, on any device. It knows nothing of owners."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvseal.core.errors import ConfigError
from kvseal.state import device
from kvseal.state.kernels import choice
from kvseal.state.kernels.torch_blocks import in_words


class _Lane(NamedTuple):
    """A stretch of memory in which block b is the `width` bytes at `start + b * width`."""

    storage: int
    start: int
    width: int


class Scrubber:
    """Zeroes blocks of one id space. A layer's first dimension counts blocks, or their parts.

    It zeroes memory and not values, so it covers any dtype, the padding within a block, and layers
    that overlay each other. On a GPU it is one launch on the current stream, with no waiting.
    """

    def __init__(self, layers: Sequence[torch.Tensor], blocks: int) -> None:
        self._device = device.at(layers[0].device if layers else torch.device("cpu"))
        self.blocks = blocks
        memory = {layer.untyped_storage().data_ptr(): _bytes_under(layer) for layer in layers}
        self._lanes = list(_lanes(layers, blocks))
        # Each is [lanes, blocks, bytes]. An engine's pool usually makes just one.
        self._spans = list(_spans(self._lanes, memory, blocks))
        self._zeroer = choice.zeroer([span.transpose(0, 1) for span in self._spans], self._device)
        self._zero: Callable[[list[int]], None]
        self._zero = self._zeroer.zero if self._device.queues else self._zero_on_host

    def zero(self, blocks: list[int]) -> None:
        if blocks:
            self._zero(blocks)

    def zero_all(self) -> None:
        for span in self._spans:
            self._device.launch(span.zero_)

    def holds_data(self, blocks: list[int]) -> torch.Tensor:
        """A flag for each, on the pool's device, so that the caller chooses when to wait."""
        return self._zeroer.holds_data(blocks)

    def covers(self, layer: torch.Tensor) -> bool:
        """Whether each of a tensor's blocks lies inside the memory that is zeroed for it."""
        return all(
            any(_holds(lane, piece, length) for lane in self._lanes)
            for piece, length in _pieces(layer, self.blocks)
        )

    def _zero_on_host(self, blocks: list[int]) -> None:
        # Lane by lane and upwards, so that the CPU's prefetcher can follow. NumPy does that in one
        # call however many blocks there are, and three times as fast as torch.
        index = np.array(sorted(blocks))
        for lanes, array in self._arrays:
            array[lanes, index] = 0

    @functools.cached_property
    def _arrays(self) -> list[tuple[NDArray[np.int64], NDArray[Any]]]:
        return [(np.arange(len(span))[:, None], in_words(span)[0].numpy()) for span in self._spans]


def _bytes_under(layer: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=layer.device).set_(layer.untyped_storage())


def _pieces(layer: torch.Tensor, blocks: int) -> Iterator[tuple[_Lane, int]]:
    """Where the layer's part of block 0 lies, and how long each piece of it is."""
    if layer.dim() < 2 or len(layer) % blocks:
        raise _unknown_layout(layer)
    by_block, item = torch.unflatten(layer, 0, (blocks, -1)), layer.element_size()
    width = by_block.stride(0)
    axes = list(zip(by_block.shape[1:], by_block.stride()[1:], strict=True))
    # Some layouts put heads, or keys and values, outside the blocks.
    outer = [range(0, size * stride, stride) for size, stride in axes if stride >= width]
    length = 1 + sum((size - 1) * stride for size, stride in axes if stride < width)
    if length > width:
        raise _unknown_layout(layer)
    for offsets in itertools.product(*outer):
        start = (int(layer.storage_offset()) + sum(offsets)) * item
        yield _Lane(layer.untyped_storage().data_ptr(), start, width * item), length * item


def _holds(lane: _Lane, piece: _Lane, length: int) -> bool:
    is_inside = lane.start <= piece.start <= lane.start + lane.width - length
    return is_inside and (piece.storage, piece.width) == (lane.storage, lane.width)


def _lanes(layers: Iterable[torch.Tensor], blocks: int) -> Iterator[_Lane]:
    lane = None
    for piece, length in sorted(piece for layer in layers for piece in _pieces(layer, blocks)):
        if lane and piece.storage == lane.storage:
            if _holds(lane, piece, length):
                continue
            if piece.start < lane.start + blocks * lane.width:
                raise ConfigError(
                    "a KV pool whose blocks overlap is refused: it cannot be scrubbed"
                )
        yield (lane := piece)


def _spans(
    lanes: list[_Lane], memory: dict[int, torch.Tensor], blocks: int
) -> Iterator[torch.Tensor]:
    """Lanes that are evenly spaced join into one view, which one call can zero."""
    while lanes:
        first, count = lanes[0], 1
        gap = max(lanes[min(1, len(lanes) - 1)].start - first.start, blocks * first.width)
        while lanes[count : count + 1] == [first._replace(start=first.start + count * gap)]:
            count += 1
        under = memory[first.storage]
        if lanes[count - 1].start + blocks * first.width > len(under):
            raise ConfigError(
                "a KV pool that ends inside a block is refused: it cannot be scrubbed"
            )
        yield under.as_strided((count, blocks, first.width), (gap, first.width, 1), first.start)
        lanes = lanes[count:]


def _unknown_layout(layer: torch.Tensor) -> ConfigError:
    return ConfigError(f"the KV layout {list(layer.shape)} is refused: it cannot be scrubbed")
