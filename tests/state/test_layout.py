"""A pool's blocks as rows of bytes, and the copies that are made on the way."""

import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kvseal.core.errors import ConfigError
from kvseal.transfer.layout import Layout
from tests.state.rig import LAYOUTS

BLOCKS, SIZE = 6, 8


def layers(layout="LBHNC", split=1, dtype=torch.bfloat16, content=16, device="cpu"):
    sizes = {"L": 2, "B": BLOCKS * split, "H": 3, "N": SIZE // split, "C": content}
    raw = torch.randn([sizes[axis] for axis in layout], device=device).to(dtype)
    return list(raw.permute([layout.index(axis) for axis in "LBHNC"]))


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
        rows = Layout(source, BLOCKS).read([4, 2])()
        Layout(target, BLOCKS).write([1, 5], rows)()
        assert not rows.any()
        assert [block(target, index, split) for index in range(BLOCKS)] == expected


def test_a_row_keeps_its_format():
    tensors = torch.arange(16, dtype=torch.uint8).view(2, 2, 1, 2, 2)
    pool = Layout(tensors, blocks=2)
    assert pool.read([1])().tolist() == [[4, 5, 6, 7, 12, 13, 14, 15]]
    assert pool.shape == "[(torch.uint8, 1, 2, 2, 3, 2, 1), (torch.uint8, 1, 2, 2, 3, 2, 1)]"


def test_layouts_that_order_a_block_differently_do_not_share_entries():
    assert Layout(layers("LBHNC"), BLOCKS).shape != Layout(layers("LBNHC"), BLOCKS).shape


@pytest.mark.parametrize("shape", [(2, BLOCKS, SIZE, 3, 16), (BLOCKS + 1, 3, SIZE, 16), (BLOCKS,)])
def test_a_layout_that_is_not_known_is_refused(shape):
    with pytest.raises(ConfigError, match="does not know the KV layout"):
        Layout([torch.zeros(shape)], BLOCKS)


class OutOfMemoryAtTheSecondLayer(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.made, self._layers = [], 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation in (torch.ops.aten.index.Tensor, torch.ops.aten.index_put_.default):
            self._layers += 1
            if self._layers == 2:
                raise torch.OutOfMemoryError
        result = operation(*args, **kwargs or {})
        if operation in (torch.ops.aten.empty.memory_format, torch.ops.aten.index.Tensor):
            self.made.append(result)
        return result


@pytest.fixture
def pool():
    return Layout([torch.ones(4, 1, 2, 8) for _ in range(2)], blocks=4)


def test_a_save_that_fails_half_way_leaves_no_copy(pool):
    with OutOfMemoryAtTheSecondLayer() as device, pytest.raises(torch.OutOfMemoryError):
        pool.read([1, 2])
    assert [bool(copy.any()) for copy in device.made] == [False, False]


def test_a_load_that_fails_half_way_leaves_no_copy(pool):
    rows = pool.read([1, 2])()
    assert rows.any()
    with OutOfMemoryAtTheSecondLayer(), pytest.raises(torch.OutOfMemoryError):
        pool.write([1, 2], rows)
    assert not rows.any()
