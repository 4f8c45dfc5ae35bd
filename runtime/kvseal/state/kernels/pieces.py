"""Where each piece of a block lies in memory, as one table for any number of layers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from kvseal.state.device import Numbers

# The bytes that one program covers, and the most that a thread moves at once.
TILE, WIDEST = 8192, 16
MOST_IN_TILE = 128


class Pieces(NamedTuple):
    table: Numbers
    """For each piece, in units: its address in block 0, how far it is from one block to the next,
    where it goes in a row, and its length. Pieces of no length fill the last tile."""
    unit: int
    width: int
    """No piece has more bytes."""
    height: int
    """The pieces in a tile."""

    @property
    def tiles(self) -> int:
        return len(self.table) // self.height


def pieces_of(views: Sequence[Tensor]) -> Pieces:
    """Each view is of bytes, and has blocks first. The pieces are in the order of a block's row."""
    runs = list(map(_runs, views))
    usual = sum(len(starts) * length for starts, length in runs) // sum(len(s) for s, _ in runs)
    width = min(1 << (usual - 1).bit_length(), TILE)
    height, parts = min(TILE // width, MOST_IN_TILE), []
    for view, (starts, length) in zip(views, runs, strict=True):
        cuts = np.arange(0, length, width)
        part = np.zeros((len(starts), len(cuts), 4), dtype=np.int64)
        part[..., 0] = starts[:, None] + cuts
        part[..., 1] = view.stride(0)
        part[..., 3] = np.minimum(length - cuts, width)
        parts.append(part.reshape(-1, 4))
    table = np.concatenate(parts)
    table[:, 2] = table[:, 3].cumsum() - table[:, 3]
    unit = int(np.gcd.reduce(table, axis=None, initial=WIDEST))
    return Pieces(np.pad(table // unit, ((0, -len(table) % height), (0, 0))), unit, width, height)


def _runs(view: Tensor) -> tuple[Numbers, int]:
    """The address of each unbroken run of block 0's bytes, and the length that all of them have."""
    axes, length = list(zip(view.shape[1:], view.stride()[1:], strict=True)), 1
    while axes and (axes[-1][0] == 1 or axes[-1][1] == length):
        length *= axes.pop()[0]
    starts = np.array([view.data_ptr()], dtype=np.int64)
    for size, stride in axes:
        starts = np.add.outer(starts, np.arange(size) * stride).ravel()
    return starts, length
