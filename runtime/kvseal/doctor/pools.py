"""Zeroing and sealed transfers, on pools that have the shapes of real models'."""

import contextlib
import math
import random
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from kvseal.doctor.rank import Rank
from kvseal.doctor.result import Figure, require, seconds
from kvseal.state.device import Device
from kvseal.state.kernels import choice
from kvseal.state.pools import PoolKind
from kvseal.state.scrubber import Scrubber
from kvseal.transfer.layout import Layout

SHARE_OF_A_FILL = 0.9
MOST_SAVED_BYTES = 256 << 20
FEWEST_BLOCKS = 3


@dataclass(frozen=True)
class Shape:
    """One rank's pool. In a layer, a block is so many tokens of so many heads of so many bytes."""

    name: str
    layers: int
    block: tuple[int, int, int]
    kind: PoolKind = PoolKind.PREFIX
    apart: bool = False
    """Whether each layer is an allocation of its own."""
    save_rate: float = 0
    """The aim, in bytes a second."""

    @property
    def block_bytes(self) -> int:
        return self.layers * math.prod(self.block)


SHAPES = (
    Shape("Llama 3.1 8B in vLLM", 32, (64, 8, 512)),
    # A replica's 3.7 GB/s is shared by its ranks.
    Shape("Llama 3.1 70B in vLLM, one rank of 8", 80, (64, 1, 512), save_rate=3.7e9 / 8),
    Shape("Llama 3.1 70B in SGLang, one rank of 8", 160, (16, 1, 256), apart=True),
    Shape("DeepSeek V3 in vLLM", 61, (64, 1, 1152)),
    Shape("Qwen3-Next's recurrent state in vLLM", 12, (1, 1, 2_146_304), PoolKind.CHECKPOINT),
)


class TrialPool:
    """A pool of about `size` bytes, none of which is zero."""

    def __init__(self, shape: Shape, device: Device, size: int) -> None:
        self._shape, self._device = shape, device
        self._blocks = max(size // shape.block_bytes, FEWEST_BLOCKS)
        self._whole = device.buffer(shape.layers, self._blocks, *shape.block)
        parts = [from_dlpack(part) if shape.apart else part for part in self._whole]
        self._layers: list[Tensor] = [part.transpose(1, 2) for part in parts]
        self._fill()

    def kernels(self) -> None:
        views = Layout(self._layers, self._blocks).views
        choice.proven_zeroer(views, self._device)
        choice.proven_copier(views, self._device)

    def scrub(self) -> Figure:
        scrubber, count = Scrubber(self._layers, self._blocks), self._blocks // 2
        chosen = random.Random(0).sample(range(self._blocks), count)  # noqa: S311
        before = self._sums()
        scrubber.zero(chosen)
        before[chosen] = 0
        require(torch.equal(self._sums(), before), "other bytes than the blocks' own were zeroed")
        plain = self._whole.view(-1)[: count * self._shape.block_bytes].view(torch.int64)

        def scrub() -> None:
            scrubber.zero(chosen)
            self._device.synchronize()

        def fill() -> None:
            plain.zero_()
            self._device.synchronize()

        ours, theirs = seconds(scrub, fill)
        self._fill()
        text = f"{_rate(plain.nbytes / ours)}, {theirs / ours:.2f} of a fill"
        return Figure(f"{text} (aim {SHARE_OF_A_FILL})", theirs / ours >= SHARE_OF_A_FILL)

    def transfers(self) -> Figure:
        size, aim = self._shape.block_bytes, self._shape.save_rate
        count = min((self._blocks - 1) // 2, MOST_SAVED_BYTES // size)
        saved, loaded = range(1, 1 + count), range(self._blocks - count, self._blocks)
        with contextlib.closing(Rank(self._layers, self._blocks, self._shape.kind)) as rank:

            def save() -> None:
                rank.save(saved)
                rank.wait_for_saves()

            def load() -> None:
                rank.load(loaded)
                require(rank.wait_for_load(), "what was saved could not be loaded")

            out, back = (count * size / taken for taken in seconds(save, load, turns=3))
        is_same = all(torch.equal(one[1 : 1 + count], one[-count:]) for one in self._layers)
        require(is_same, "what was loaded is not what was saved")
        text = f"saves {_rate(out)}{f' (aim {_rate(aim)})' * bool(aim)}, loads {_rate(back)}"
        return Figure(text, out >= aim)

    def _fill(self) -> None:
        # Each byte is odd. A byte at a time would take a CPU eight times as long.
        self._whole.view(-1).view(torch.int64).random_().bitwise_or_(0x0101010101010101)

    def _sums(self) -> Tensor:
        """Each block's words, summed in each layer."""
        return self._whole.flatten(2).view(torch.int64).sum(2).T


def _rate(bytes_a_second: float) -> str:
    return f"{bytes_a_second / 1e9:,.2f} GB/s"
