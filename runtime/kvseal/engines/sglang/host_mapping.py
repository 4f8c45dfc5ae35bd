"""The host's copy of which page of the window pool is beside each of the main pool's.

SGLang takes the two together, frees the window's first, and may move it to another main page. The
copy is never trusted: the device's check fails a request whose mapping leads to another's page.
"""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from kvseal.engines.contract import NULL_BLOCK, Supervisor
from kvseal.engines.sglang import mirrors
from kvseal.engines.sglang.free_list import FreeList
from kvseal.engines.sglang.host_pages import HostPages
from kvseal.engines.sglang.patches import WINDOWED


class HostMapping:
    def __init__(
        self, allocator: Any, supervisor: Supervisor, rows: HostPages, main: FreeList, own: FreeList
    ) -> None:
        self._supervisor, self._rows, self._main, self._own = supervisor, rows, main, own
        self._mapping, self._size = allocator.full_to_swa_index_mapping, allocator.page_size
        self._beside: dict[int, int] = {}
        self._main_of: dict[int, int] = {}
        self._is_taking = False
        for take in ("alloc", "alloc_extend", "alloc_decode"):
            WINDOWED.wrap(allocator, take, self._take_together)
        WINDOWED.wrap(allocator, "set_full_to_swa_mapping", self._map)
        WINDOWED.wrap(allocator, "translate_swa_indices_for_transfer", self._translate)
        own.name_frees(WINDOWED, allocator, "free_swa_segment", self._known_beside)
        own.listeners.append(self._unpair)

    def beside(self, main: list[int]) -> list[int]:
        """The window's page for each of these, or the null page."""
        if not self._supervisor.violated:  # or else the check may have changed the mapping
            self._own.follow()
            return [self._beside.get(page, NULL_BLOCK) for page in main]
        found = (self._mapping[:: self._size][main] // self._size).tolist()
        # One that is outside the pool is left for the check on the device.
        return [page if 0 <= page < self._supervisor.pools[1].space.size else 0 for page in found]

    def _known_beside(self, slots: Tensor) -> list[int] | None:
        pages = self.beside(self._rows.known(slots) or [])
        return None if NULL_BLOCK in pages else pages

    def _take_together(self, take: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._is_taking = True
        try:
            slots = take(*args, **kwargs)
        finally:
            self._is_taking = False
        if slots is not None:
            self._pair(self._main.last_take, self._own.last_take)
        return slots

    def _map(self, assign: Callable[..., None], full_indices: Tensor, swa_indices: Tensor) -> None:
        assign(full_indices, swa_indices)
        if not self._is_taking:
            self._own.follow()
            both = full_indices, swa_indices
            self._pair(*(self._rows.known(one) or mirrors.read(one, self._size) for one in both))

    def _translate(self, translate: Callable[[Tensor], Tensor], kv_indices: Tensor) -> Tensor:
        mapped = translate(kv_indices)
        if pages := self._known_beside(kv_indices):
            mirrors.put(mapped, mirrors.slots_in(pages, self._size, len(mapped)))
        return mapped

    def _pair(self, main: list[int], own: list[int]) -> None:
        self._unpair([*own, *(self._beside.get(page, NULL_BLOCK) for page in main)])
        self._beside.update(zip(main, own, strict=False))
        self._main_of.update(zip(own, main, strict=False))

    def _unpair(self, own: Iterable[int]) -> None:
        for page in own:
            self._beside.pop(self._main_of.pop(page, NULL_BLOCK), None)
