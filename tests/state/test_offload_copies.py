"""The copies that vLLM's offload makes on the way, when the device runs out of memory."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kvseal.engines.vllm.offload.pool import Pool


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
    return Pool([torch.ones(4, 1, 2, 8) for _ in range(2)], blocks=4, block_size=2)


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
