"""One of HiCache's pools in host memory as kvseal's staging, and its device buffers."""

from collections.abc import Callable
from typing import Any

import torch

from kvseal.engines.contract import PagedStaging, account_for, device_at
from kvseal.engines.settings import unsupported_by_store
from kvseal.engines.sglang.patches import STORE

# On the device. SGLang leaves the last transfer's KV in them for ever.
BUFFERS = ("staging_k_buffer", "staging_v_buffer", "staging_buffer")
REVIEWED = dict.fromkeys(
    ("host.*device_*buffers", "host.*buffer_info*", "host.*_device_layers"),
    "the engine's pool, which the guard zeroes",
)


class HostPool:
    """An indexer's or a draft's pool has no slots of its own: it goes by those of its `source`."""

    def __init__(self, pool: Any, source: Any = None) -> None:
        self._pool, self._source = pool, source or pool
        place = getattr(pool, "_buffer_device", None) or pool._transfer_device
        self._device, buffers = device_at(torch.device(place)), _by_page(pool)
        self.stagings = list(map(PagedStaging, buffers))
        account_for({"host": pool}, [*buffers, *self._buffers()], REVIEWED)
        STORE.wrap(self._source, "alloc", self._take)
        STORE.wrap(self._source, "free", self._give_back)
        STORE.wrap(pool, "backup_from_device_all_layer", self._back_up_and_zero)
        self.zero_all()

    def pages(self, slots: torch.Tensor) -> list[int]:
        size: int = self._source.page_size
        return [slot // size for slot in slots[::size].tolist()]

    def zero_all(self) -> None:
        try:
            # First, or a transfer in flight would land in a page that was already zeroed.
            self._device.synchronize()
            self._zero_buffers()
            self._device.synchronize()
        finally:
            for staging in self.stagings:
                staging.zero_all()

    def _take(self, alloc: Callable[[int], Any], need_size: int) -> Any:
        with self._source.lock:
            if (slots := alloc(need_size)) is not None:
                for staging in self.stagings:
                    staging.take(self.pages(slots))
            return slots

    def _give_back(self, free: Callable[[Any], Any], indices: torch.Tensor) -> Any:
        with self._source.lock:
            freed = free(indices)
            for staging in self.stagings:
                staging.give_back(self.pages(indices))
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


def _by_page(pool: Any) -> list[torch.Tensor]:
    """The bytes of each of the pool's buffers, with pages first, whatever its layout."""
    kind = type(pool).__name__
    if kind == "MambaPoolHost":  # a page is one state, and comes first in each buffer
        return [buffer.flatten(1).view(torch.uint8) for buffer in pool.kv_buffer]
    whole = pool.index_k_with_scale_buffer if kind == "DSAIndexerPoolHost" else pool.kv_buffer
    if isinstance(whole, torch.Tensor):
        first, second = (pool.get_data_page(at * pool.page_size, flat=False) for at in (0, 1))
        stride = second.storage_offset() - first.storage_offset()
        count, rest = divmod(whole.numel(), first.numel())  # an indexer's has a page to spare
        if count - pool.page_num in (0, 1) and not rest and stride > 0:
            pages = whole.as_strided((count, *first.shape), (stride, *first.stride()))
            return [pages.view(torch.uint8)]
    raise unsupported_by_store(f"a model whose host memory needs {kind}")
