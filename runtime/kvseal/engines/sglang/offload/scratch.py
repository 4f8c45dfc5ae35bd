"""The device buffers through which HiCache passes KV on its way to host memory."""

import gc
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from kvseal.engines.settings import unsupported_by_store

SCRATCH = ("staging_k_buffer", "staging_v_buffer", "staging_buffer")
# The rest of a host pool's tensors.
ACCOUNTED_FOR = {
    # Its own pages, which `staging` zeroes, and the engine's pool, which the ledger keeps.
    *("kv_buffer", "device_k_buffers", "device_v_buffers", "device_kv_buffers", "_buffer_infos"),
    # Addresses and slot numbers.
    *("k_data_ptrs", "v_data_ptrs", "device_k_data_ptrs", "device_v_data_ptrs"),
    *("data_ptrs", "device_data_ptrs", "free_slots", "release_slots", "slot_used"),
}
# Enough to find a tensor in a list in an object's dictionary.
SEARCH_DEPTH = 3


class Scratch:
    """Zeroes them after each transfer. SGLang leaves the last one's KV there for ever."""

    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._device = torch.device(pool._transfer_device)
        _refuse_unknown_buffers(pool, self._device)
        self._back_up = pool.backup_from_device_all_layer
        pool.backup_from_device_all_layer = self._back_up_and_zero

    def zero_when_idle(self) -> None:
        """Wait for the transfers on every stream, zero the buffers, and wait for that too."""
        self._synchronize()
        self._zero()
        self._synchronize()

    def _back_up_and_zero(self, *args: Any, **kwargs: Any) -> Any:
        """HiCache calls this on the transfer's stream, and then records the transfer's end there.

        So the zeroing follows the copy, and a transfer that has ended has left nothing behind.
        """
        try:
            return self._back_up(*args, **kwargs)
        finally:
            self._zero()

    @torch.inference_mode()
    def _zero(self) -> None:
        for name in SCRATCH:
            if (buffer := getattr(self._pool, name, None)) is not None:
                buffer.zero_()

    def _synchronize(self) -> None:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)


def _refuse_unknown_buffers(pool: Any, device: torch.device) -> None:
    """A buffer that a later SGLang adds could hold KV that nothing zeroes. A view adds none."""
    held = {name: list(_tensors_in(value)) for name, value in vars(pool).items()}
    known = {_memory(one) for name in (*SCRATCH, *ACCOUNTED_FOR) for one in held.get(name, ())}
    for name, tensors in held.items():
        on_device = (one for one in tensors if one.numel() and one.device.type == device.type)
        if any(_memory(one) not in known for one in on_device):
            raise unsupported_by_store(
                f"{type(pool).__name__}.{name}, a device buffer that kvseal does not know to zero"
            )


def _tensors_in(value: object, depth: int = SEARCH_DEPTH) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and not (callable(value) or isinstance(value, ModuleType)):
        for inner in gc.get_referents(value):
            yield from _tensors_in(inner, depth - 1)


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
