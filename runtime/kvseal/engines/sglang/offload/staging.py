"""HiCache's pool in host memory. Each page is zeroed between one transfer and the next."""

from collections import Counter, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from kvseal.core.salt import Salt
from kvseal.engines.settings import unsupported_by_store
from kvseal.engines.sglang.offload.scratch import Scratch
from kvseal.state.scrubber import Scrubber


class Staging:
    """A long prompt takes many milliseconds to zero, so another thread does it."""

    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self.by_page = _by_page(pool)
        self._scratch = Scratch(pool)
        self._scrubber = Scrubber([self.by_page], len(self.by_page))
        self._zeroer = ThreadPoolExecutor(1, "kvseal-staging")
        self._zeroing: deque[tuple[set[int], Future[None]]] = deque()
        self._in_use: set[int] = set()
        self._stale: set[int] = set()
        self._loaded_for: dict[int, tuple[Salt, bytes]] = {}
        self._is_ordered_to_go: Callable[[Salt, bytes], bool] = lambda *_: True
        self._alloc, pool.alloc = pool.alloc, self._alloc_zeroed
        self._free, pool.free = pool.free, self._zero_and_free
        self.zero_all()

    def pages(self, slots: torch.Tensor) -> list[int]:
        size: int = self._pool.page_size
        return [slot // size for slot in slots[::size].tolist()]

    def note_load(self, pages: Iterable[int], salt: Salt, identity: bytes) -> None:
        """Say whose these are. They stay for as long as their request waits, which may be long."""
        with self._pool.lock:
            self._loaded_for.update(dict.fromkeys(pages, (salt, identity)))

    def mark_stale(self, is_ordered_to_go: Callable[[Salt, bytes], bool]) -> None:
        """What is here now may be what a purge has just ordered to go."""
        with self._pool.lock:
            self._stale, self._is_ordered_to_go = set(self._in_use), is_ordered_to_go

    @property
    def stale(self) -> int:
        """How many of those pages are left, less those known to be of no concern to a purge."""
        with self._pool.lock:
            self._retire(set())
            owners = Counter(map(self._loaded_for.get, self._stale))
            return sum(
                count
                for owner, count in owners.items()
                if owner is None or self._is_ordered_to_go(*owner)
            )

    def zero_all(self) -> None:
        try:
            # First, or a transfer in flight would land in a page that was already zeroed.
            self._scratch.zero_when_idle()
        finally:
            self._scrubber.zero_all()

    def _alloc_zeroed(self, *args: Any, **kwargs: Any) -> Any:
        with self._pool.lock:
            if (slots := self._alloc(*args, **kwargs)) is not None:
                self._retire(pages := set(self.pages(slots)))
                self._in_use |= pages
                for page in pages:
                    self._loaded_for.pop(page, None)
            return slots

    def _zero_and_free(self, slots: torch.Tensor) -> Any:
        with self._pool.lock:
            freed, pages = self._free(slots), self.pages(slots)
            self._zeroing.append((set(pages), self._zeroer.submit(self._scrubber.zero, pages)))
            return freed

    def _retire(self, needed: set[int]) -> None:
        """Take note of the pages that have been zeroed, and wait for those that are needed."""
        while self._zeroing and (self._zeroing[0][1].done() or needed & self._in_use):
            pages, zeroed = self._zeroing.popleft()
            zeroed.result()
            self._in_use -= pages
            self._stale -= pages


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
