"""HiCache's write-back as on a GPU: its real pools and transfer engine, on CPU tensors.

Only the compiled kernel is ours. As SGLang's does, it gathers pages into the staging buffers and
copies them on from there.
"""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.kernels.ops.kvcache import hicache
from sglang.srt.mem_cache import l2_transfer
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.pool_host import base, mha, mla
from torch.utils._python_dispatch import TorchDispatchMode

from kvseal.core.errors import ConfigError
from kvseal.engines.sglang.offload.host_pool import HostPool

PAGE, SLOTS, LAYERS, SECRET = 4, 32, 2, 7.0
ON_CPU = {"layer_num": LAYERS, "device": "cpu", "enable_memory_saver": False}
AS_ON_A_GPU = {
    "_is_cuda": True,
    "current_platform": SimpleNamespace(capabilities=SimpleNamespace(hicache_device_kernels=True)),
    "can_use_write_back_jit_kernel": lambda **_: True,
    "can_use_hicache_jit_kernel": lambda **_: False,
}


class Pools:
    def __init__(self, kind):
        shape = (SLOTS, PAGE, torch.float16)
        usual = {"device_capacity_tokens": SLOTS, "start_layer": 0, "end_layer": LAYERS}
        if kind == "MHA":
            self.device = MHATokenToKVPool(*shape, 1, 8, enable_alt_stream=False, **ON_CPU)
            self.layers, make = (
                self.device.k_buffer + self.device.v_buffer,
                mha.MHATokenToKVPoolHost,
            )
        else:
            self.device = MLATokenToKVPool(*shape, 8, 4, **ON_CPU)
            self.layers, make = self.device.kv_buffer, mla.MLATokenToKVPoolHost
            usual["target_layer_num"] = LAYERS
        info = self.device.get_device_pool_infos()[0].buffer_info
        self.host = make(info, 2, 0, PAGE, "page_first", pin_memory=False, **usual)
        self.engine = l2_transfer.L2TransferEngine("kernel")
        self.buffers = [
            value
            for name, value in vars(self.host).items()
            if name.startswith("staging") and isinstance(value, torch.Tensor)
        ]
        assert len(self.buffers) == {"MHA": 2, "MLA": 1}[kind]

    def write_back(self):
        """Two pages of a tenant's KV go to host memory. Returns their slots there."""
        slots, places = torch.arange(PAGE, 3 * PAGE), self.host.alloc(2 * PAGE)
        for layer in self.layers:
            layer[slots] = SECRET
        transfer = l2_transfer.L2Transfer(self.host, self.device, places, slots)
        self.engine.submit_device_to_host([transfer])
        return places

    def is_staged(self):
        return any(bool((buffer == SECRET).any()) for buffer in self.buffers)

    def copy(self, host, places, staging, pages, pointers):
        by_pointer = {layer.data_ptr(): layer for layer in self.layers}
        slots = (pages[:, None] + torch.arange(PAGE)).flatten()
        for number, pointer in enumerate(pointers.tolist()):
            staging[:, number] = by_pointer[pointer][slots].flatten(1)
        host[places] = staging

    def launch_all_lf_pf_staged(self, k, v, places, k_staging, v_staging, pages, k_at, v_at, _):
        self.copy(k, places, k_staging, pages, k_at)
        self.copy(v, places, v_staging, pages, v_at)

    def launch_all_mla_lf_pf_staged(self, host, places, staging, pages, pointers, _):
        self.copy(host, places, staging, pages, pointers)


@pytest.fixture(params=["MHA", "MLA"])
def pools(request):
    with contextlib.ExitStack() as stack:
        for module in (mha, mla):
            stack.enter_context(mock.patch.multiple(module, **AS_ON_A_GPU))
        stack.enter_context(mock.patch.object(base, "host_memory_preflight", return_value=(0, 1)))
        made = Pools(request.param)
        stack.enter_context(
            mock.patch.object(hicache, "_jit_hicache_staged_module", return_value=made)
        )
        yield made


def test_stock_hicache_leaves_a_transfers_kv_in_its_device_staging_buffers(pools):
    pools.host.free(pools.write_back())
    assert pools.is_staged()


def test_device_staging_buffers_are_zeroed_after_each_transfer(pools):
    host = HostPool(pools.host)
    for _ in range(2):
        arrived = host.stagings[0].by_page[host.pages(pools.write_back())].view(torch.float16)
        assert (arrived == SECRET).all()
        assert not any(buffer.any() for buffer in pools.buffers)


def test_they_are_zeroed_on_the_transfers_stream_before_its_end_is_recorded(pools):
    events = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if operation is torch.ops.aten.zero_.default:
                events.append(("zeroed", torch.cpu.current_stream()))
            return operation(*args, **kwargs or {})

    end = SimpleNamespace(record=lambda: events.append(("ended", torch.cpu.current_stream())))
    timing = mock.patch.object(
        l2_transfer, "make_timing_event_pair", return_value=(torch.cpu.Event(), end, False)
    )
    HostPool(pools.host)
    with timing, Watching():
        pools.write_back()
    stream = pools.engine.device_to_host_stream
    assert events == [("zeroed", stream)] * len(pools.buffers) + [("ended", stream)]


def test_a_transfer_that_fails_half_way_leaves_nothing_staged(pools):
    def copy_and_fail(*args):
        Pools.copy(pools, *args)
        raise MemoryError

    HostPool(pools.host)
    pools.copy = copy_and_fail
    # A CPU's streams cannot be waited for.
    waiting = mock.patch.object(torch.cpu.Stream, "synchronize", create=True)
    with waiting, pytest.raises(MemoryError):
        pools.write_back()
    assert not pools.is_staged()


def test_device_staging_buffers_are_zeroed_at_shutdown(pools):
    host = HostPool(pools.host)
    for buffer in pools.buffers:
        buffer.fill_(SECRET)
    host.zero_all()
    assert not pools.is_staged()


@pytest.mark.parametrize(
    "holding",
    [lambda one: one, lambda one: [(one,)], lambda one: SimpleNamespace(buffers=[one])],
    ids=["bare", "nested", "in an object"],
)
def test_a_device_buffer_that_kvseal_does_not_know_stops_the_start_by_name(pools, holding):
    pools.host.a_new_view = holding(pools.layers[0][1:])
    HostPool(pools.host)
    pools.host.a_new_buffer = holding(torch.zeros(4))
    with pytest.raises(ConfigError, match=r"holds host\.a_new_buffer"):
        HostPool(pools.host)
