"""HiCache's pool in host memory as kvseal's staging, and the device buffers that feed it."""

from collections.abc import Callable
from typing import Any

import torch

from kvseal.engines.contract import PagedStaging, account_for, device_at
from kvseal.engines.settings import unsupported_by_store
from kvseal.engines.sglang.patches import STORE

# On the device. SGLang leaves the last transfer's KV in them for ever.
BUFFERS = ("staging_k_buffer", "staging_v_buffer", "staging_buffer")
REVIEWED = dict.fromkeys(
    ("host.device_*_buffers", "host._buffer_infos"), "the engine's pool, which the guard zeroes"
)


class HostPool:
    def __init__(self, pool: Any) -> None:
        self._pool, self._device = pool, device_at(torch.device(pool._transfer_device))
        self.staging = PagedStaging(_by_page(pool))
        account_for({"host": pool}, [pool.kv_buffer, *self._buffers()], REVIEWED)
        STORE.wrap(pool, "alloc", self._take)
        STORE.wrap(pool, "free", self._give_back)
        STORE.wrap(pool, "backup_from_device_all_layer", self._back_up_and_zero)
        self.zero_all()

    def pages(self, slots: torch.Tensor) -> list[int]:
        size: int = self._pool.page_size
        return [slot // size for slot in slots[::size].tolist()]

    def zero_all(self) -> None:
        try:
            # First, or a transfer in flight would land in a page that was already zeroed.
            self._device.synchronize()
            self._zero_buffers()
            self._device.synchronize()
        finally:
            self.staging.zero_all()

    def _take(self, alloc: Callable[[int], Any], need_size: int) -> Any:
        with self._pool.lock:
            if (slots := alloc(need_size)) is not None:
                self.staging.take(self.pages(slots))
            return slots

    def _give_back(self, free: Callable[[Any], Any], indices: torch.Tensor) -> Any:
        with self._pool.lock:
            freed = free(indices)
            self.staging.give_back(self.pages(indices))
            return freed

    def _back_up_and_zero(self, back_up: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Zero the buffers on the transfer's stream, before HiCache records the transfer's end."""
        try:
            return back_up(*args, **kwargs)
        finally:
            self._zero_buffers()

    @torch.inference_mode()
    def _zero_buffers(self) -> None:
        for buffer in self._buffers():
            buffer.zero_()

    def _buffers(self) -> list[torch.Tensor]:
        return [one for name in BUFFERS if (one := getattr(self._pool, name, None)) is not None]


def _by_page(pool: Any) -> torch.Tensor:
    """The pool's bytes as one view, with pages first, whatever its layout."""
    whole = pool.kv_buffer
    if isinstance(whole, torch.Tensor):
        first, second = (pool.get_data_page(at * pool.page_size, flat=False) for at in (0, 1))
        stride = second.storage_offset() - first.storage_offset()
        if pool.page_num * first.numel() == whole.numel() and stride > 0:
            pages = whole.as_strided((pool.page_num, *first.shape), (stride, *first.stride()))
            return pages.view(torch.uint8)
    raise unsupported_by_store(f"a model whose host memory needs {type(pool).__name__}")
