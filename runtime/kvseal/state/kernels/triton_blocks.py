"""Zeroing and copying whole blocks, in Triton: one launch, whatever the layers.

A program takes one tile of one block's pieces. No kernel is compiled anew for another count or
address, so the code that passed the proof is the code that serves.
"""

from array import array
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from kvseal.state.device import Device
from kvseal.state.kernels import torch_blocks
from kvseal.state.kernels.pieces import pieces_of
from kvseal.state.uploads import Uploads


class Zeroer(torch_blocks.Zeroer):
    def __init__(self, views: Sequence[Tensor], device: Device) -> None:
        super().__init__(views, device)
        self._tiles, self._uploads = _Tiles(views, device), Uploads(device)

    def zero(self, blocks: Sequence[int]) -> None:
        upload = self._uploads.upload(array("q", blocks))
        self._tiles.launch(zero_blocks, blocks, upload.on_device)
        upload.release(self.device.mark())

    def holds_data(self, blocks: Sequence[int]) -> Tensor:
        flags = self.device.upload([0] * len(blocks))
        self._tiles.launch(find_data, blocks, self.device.upload(blocks), flags)
        return flags


class Copier(torch_blocks.Copier):
    def __init__(self, views: Sequence[Tensor], device: Device) -> None:
        super().__init__(views, device)
        self._tiles = _Tiles(views, device)

    def gather(self, blocks: Sequence[int], rows: Tensor) -> None:
        self._copy(gather_blocks, blocks, rows)

    def scatter(self, blocks: Sequence[int], rows: Tensor) -> None:
        self._copy(scatter_blocks, blocks, rows)

    def _copy(self, kernel: Any, blocks: Sequence[int], rows: Tensor) -> None:
        if rows.shape != (len(blocks), self.block_bytes) or not rows.is_contiguous():
            raise ValueError(f"{len(blocks)} blocks do not fit rows of {list(rows.shape)}")
        row_units = self.block_bytes // self._tiles.unit
        self._tiles.launch(kernel, blocks, self.device.upload(blocks), rows, row_units)


class _Tiles:
    def __init__(self, views: Sequence[Tensor], device: Device) -> None:
        pieces = pieces_of(views)
        self._device, self._blocks = device, len(views[0])
        self._table, self._tiles, self.unit = device.upload(pieces.table), pieces.tiles, pieces.unit
        self._shape = pieces.unit, pieces.height, pieces.width

    def launch(self, kernel: Any, blocks: Sequence[int], uploaded: Tensor, *more: object) -> None:
        # A kernel works with bare addresses, and would go wherever such an id led it.
        if min(blocks) < 0 or max(blocks) >= self._blocks:
            raise IndexError(f"a block is outside the pool of {self._blocks}")
        where = self._table, self._tiles, uploaded
        self._device.launch(kernel[len(blocks) * self._tiles,], *where, *more, *self._shape)


@triton.jit
def _locate(pieces, tiles, blocks, UNIT: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """This program's block among `blocks`, its bytes, their places in a row, and which are real.

    The compiler sees that all is a multiple of UNIT, and so moves that many bytes at once.
    """
    nth = (tl.program_id(0) // tiles).to(tl.int64)
    piece = pieces + 4 * (tl.program_id(0) % tiles * HEIGHT + tl.arange(0, HEIGHT))
    address = (tl.load(piece) + tl.load(blocks + nth) * tl.load(piece + 1)) * UNIT
    start = tl.multiple_of(address.to(tl.pointer_type(tl.uint8)), UNIT)
    in_row, length = tl.load(piece + 2) * UNIT, tl.load(piece + 3).to(tl.int32) * UNIT
    columns = tl.arange(0, WIDTH)[None, :]
    return nth, start[:, None] + columns, in_row[:, None] + columns, columns < length[:, None]


@triton.jit(do_not_specialize=["pieces", "tiles", "blocks"])
def zero_blocks(
    pieces, tiles, blocks, UNIT: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
):
    _, memory, _, inside = _locate(pieces, tiles, blocks, UNIT, HEIGHT, WIDTH)
    tl.store(memory, tl.zeros((HEIGHT, WIDTH), tl.uint8), mask=inside)


@triton.jit(do_not_specialize=["pieces", "tiles", "blocks", "flags"])
def find_data(
    pieces, tiles, blocks, flags, UNIT: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
):
    nth, memory, _, inside = _locate(pieces, tiles, blocks, UNIT, HEIGHT, WIDTH)
    found = tl.max((tl.load(memory, mask=inside, other=0) != 0).to(tl.int32))
    tl.store(flags + nth, 1, mask=found != 0)


@triton.jit(do_not_specialize=["pieces", "tiles", "blocks", "row_units"])
def gather_blocks(
    pieces,
    tiles,
    blocks,
    rows,
    row_units,
    UNIT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
):
    nth, memory, in_row, inside = _locate(pieces, tiles, blocks, UNIT, HEIGHT, WIDTH)
    tl.store(rows + nth * row_units * UNIT + in_row, tl.load(memory, mask=inside), mask=inside)


@triton.jit(do_not_specialize=["pieces", "tiles", "blocks", "row_units"])
def scatter_blocks(
    pieces,
    tiles,
    blocks,
    rows,
    row_units,
    UNIT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
):
    nth, memory, in_row, inside = _locate(pieces, tiles, blocks, UNIT, HEIGHT, WIDTH)
    tl.store(memory, tl.load(rows + nth * row_units * UNIT + in_row, mask=inside), mask=inside)
