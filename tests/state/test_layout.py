"""A pool's blocks as rows of bytes, and the copies that are made on the way."""

import itertools

import pytest
import torch

from kvseal.core.errors import ConfigError
from kvseal.state import device
from kvseal.state.kernels import choice
from kvseal.transfer.channel import Channel
from kvseal.transfer.layout import Layout
from tests.state.rig import LAYOUTS

BLOCKS, SIZE = 6, 8


def layers(layout="LBHNC", split=1, dtype=torch.bfloat16, content=16, device="cpu"):
    sizes = {"L": 2, "B": BLOCKS * split, "H": 3, "N": SIZE // split, "C": content}
    raw = torch.randn([sizes[axis] for axis in layout], device=device).to(dtype)
    return list(raw.permute([layout.index(axis) for axis in "LBHNC"]))


def read(tensors, blocks, count=BLOCKS):
    where = device.at(tensors[0].device)
    pool = choice.copier(Layout(tensors, count).views, where)
    rows = where.host_buffer(len(blocks), pool.block_bytes)
    Channel(where, rows.numel()).read(pool, blocks, rows, where.mark())
    where.synchronize()
    return rows


def write(tensors, blocks, rows):
    where = device.at(tensors[0].device)
    pool = choice.copier(Layout(tensors, BLOCKS).views, where)
    Channel(where, rows.numel()).write(pool, blocks, rows, where.mark())
    where.synchronize()


def block(tensors, index, split=1):
    rows = slice(index * split, (index + 1) * split)
    return [layer[rows].float().tolist() for layer in tensors]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_block_is_copied_whole_and_no_other_is_touched(layout, place):
    kinds = [(torch.bfloat16, 16), (torch.float8_e4m3fn, 13)]
    for split, (dtype, content) in itertools.product([1, 2], kinds):
        source, target = (layers(layout, split, dtype, content, place) for _ in range(2))
        expected = [block(target, index, split) for index in range(BLOCKS)]
        expected[1], expected[5] = block(source, 4, split), block(source, 2, split)
        write(target, [1, 5], read(source, [4, 2]))
        assert [block(target, index, split) for index in range(BLOCKS)] == expected


def test_a_row_keeps_its_format(place):
    tensors = torch.arange(16, dtype=torch.uint8, device=place).view(2, 2, 1, 2, 2)
    pool = Layout(tensors, blocks=2)
    assert read(tensors, [1], count=2).tolist() == [[4, 5, 6, 7, 12, 13, 14, 15]]
    assert pool.shape == "[(torch.uint8, 1, 2, 2, 3, 2, 1), (torch.uint8, 1, 2, 2, 3, 2, 1)]"


def test_layouts_that_order_a_block_differently_do_not_share_entries():
    assert Layout(layers("LBHNC"), BLOCKS).shape != Layout(layers("LBNHC"), BLOCKS).shape


@pytest.mark.parametrize("shape", [(2, BLOCKS, SIZE, 3, 16), (BLOCKS + 1, 3, SIZE, 16), (BLOCKS,)])
def test_a_layout_that_is_not_known_is_refused(shape):
    with pytest.raises(ConfigError, match="does not know the KV layout"):
        Layout([torch.zeros(shape)], BLOCKS)
