"""The pools of an engine's cache: what each holds, and which ids address it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

# Id 0 of every space. It pads block tables, and belongs to nobody.
NULL_BLOCK = 0


class PoolKind(StrEnum):
    """Which of a request's blocks are held, and so which of them a hit needs."""

    PREFIX = "prefix"
    """Every block from the start: full attention and MLA."""
    WINDOW = "window"
    """The last blocks only: sliding and chunked attention."""
    CHECKPOINT = "checkpoint"
    """One state, which stands for all the tokens before it: Mamba and linear attention."""


@dataclass(frozen=True)
class IdSpace:
    """The block ids of one allocator, from 0 to `size` - 1. Several pools may draw on it."""

    name: str
    size: int


@dataclass(frozen=True)
class PoolSpec:
    """Layers that share a block table. Column c of that table is for the c-th block of tokens."""

    name: str
    kind: PoolKind
    space: IdSpace
    block_size: int
    window: int = 0
    """How many earlier tokens the next one attends to. If `chunked`, a chunk's length."""
    chunked: bool = False

    def first_needed(self, computed: int) -> int:
        """The first column that a request still needs, once it has computed so many tokens."""
        if self.kind is PoolKind.PREFIX:
            return 0
        kept = computed % self.window if self.chunked else self.window or 1
        return max(computed - kept, 0) // self.block_size

    def span(self, columns: int) -> tuple[int, int]:
        """The columns that must name a block for as long as a request's row has that many."""
        return self.first_needed(columns * self.block_size - 1), columns


@dataclass(frozen=True)
class Pool:
    """A pool on one rank, with the tensors that its ids address.

    The first dimension of each counts blocks, or equal parts of blocks.
    """

    spec: PoolSpec
    layers: Sequence["Tensor"]
    parts: Sequence[Sequence["Tensor"]] = ()
    """The layers by what writes them, as a model, its indexer or a draft. By default, all one."""
    overlaid: bool = False
    """Whether other pools have the same memory, so only its own blocks show that it is used."""


def spaces_of(pools: Iterable[PoolSpec]) -> list[IdSpace]:
    return list(dict.fromkeys(pool.space for pool in pools))
