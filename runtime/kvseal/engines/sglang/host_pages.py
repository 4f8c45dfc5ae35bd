"""The host's copy of which pages each of SGLang's rows and tree nodes has.

SGLang keeps them on the device, where each read is a wait. But it only moves them from its free
list to a row, from a row to the tree, and back, so the host can follow. What it cannot follow is
read. The copy is never trusted: the device's check fails a request on a page that is not its own.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.mem_cache.unified_cache.component_type import BASE_COMPONENT_TYPE
from torch import Tensor

from kvseal.engines.contract import Supervisor
from kvseal.engines.sglang.patches import SCHEDULER

LABEL = "kvseal_pages"


class HostPages:
    def __init__(self, cache: Any, supervisor: Supervisor) -> None:
        self._core, self._rows = cache.tree_core, cache.req_to_token_pool
        self._supervisor = supervisor
        self._size: int = cache.page_size
        self.by_row: dict[int, list[int]] = {}
        """The pages that have been claimed, for each row whose request has a ticket."""
        # While a row goes into the tree: its pages, and SGLang's copy of its slots.
        self._going_in: list[int] = []
        self._copy: Tensor | None = None
        SCHEDULER.wrap(cache, "checkpoint_into_tree", self._follow_checkpoint)
        SCHEDULER.wrap(cache, "insert", self._note_copy)
        SCHEDULER.wrap(self._core, "_add_new_node", self._label_new)
        SCHEDULER.wrap(self._core, "_split_node", self._label_halves)

    def known(self, slots: Tensor) -> list[int] | None:
        """The pages of a node's slots or of a part of a row, if that takes no read."""
        if self._supervisor.violated:  # the check has since put the null page in rows
            return None
        if (label := vars(slots).get(LABEL)) is not None:
            return list(label)
        table = self._rows.req_to_token
        if (at := _place_in(table, slots)) is not None:
            row, at = divmod(at, table.stride(0))
            pages = self.by_row.get(row, [])
        elif self._copy is not None and (at := _place_in(self._copy, slots)) is not None:
            pages = self._going_in
        else:
            return None
        start, count = at // self._size, -(-len(slots) // self._size)
        return pages[start : start + count] if start + count <= len(pages) else None

    def of_node(self, node: Any) -> list[int]:
        if (pages := self.known(slots := _slots_of(node))) is None:
            pages = self._read(slots)
            _label(slots, pages)
        return pages

    def of_prefix(self, request: Any) -> list[int]:
        """The pages that the tree has found for a request."""
        pages = self._above(request)
        if len(pages) * self._size == request.prefix_len:
            return pages
        return self._read(self._rows.req_to_token[request.kv.req_pool_idx, : request.prefix_len])

    def _above(self, request: Any) -> list[int]:
        """The pages from the root down to the node that a request has locked."""
        path, node = [], request.lock and self._core.node_by_id(request.lock.node)
        while node and node.parent is not None:
            path.append(self.of_node(node))
            node = node.parent
        return [page for pages in reversed(path) for page in pages]

    def _read(self, slots: Tensor) -> list[int]:
        return [slot // self._size for slot in slots[:: self._size].tolist()]

    def _follow_checkpoint(self, checkpoint: Callable[..., None], req: Any, **more: Any) -> None:
        """Where the tree had those tokens already, the row is given the tree's pages."""
        outer, start = self._going_in, req.kv.cache_protected_len // self._size
        self._going_in = pages = self.by_row.get(req.kv.req_pool_idx, [])
        try:
            checkpoint(req, **more)
        finally:
            self._going_in = outer
        if start < (stop := min(req.kv.cache_protected_len // self._size, len(pages))):
            pages[start:stop] = self._above(req)[start:stop]

    def _note_copy(self, insert: Callable[[Any], Any], params: Any) -> Any:
        self._copy = params.value
        try:
            return insert(params)
        finally:
            self._copy = None

    def _label_new(self, add: Any, parent: Any, key: Any, value: Tensor, **more: Any) -> Any:
        node = add(parent, key, value, **more)
        if pages := self.known(value):
            _label(_slots_of(node), pages)
        return node

    def _label_halves(self, split: Any, key: Any, lower: Any, tokens: int) -> Any:
        pages = getattr(_slots_of(lower), LABEL, None)
        result = upper, _ = split(key, lower, tokens)
        if pages:
            _label(_slots_of(upper), pages[: tokens // self._size])
            _label(_slots_of(lower), pages[tokens // self._size :])
        return result


def _slots_of(node: Any) -> Any:
    return node.component_data[BASE_COMPONENT_TYPE].value


def _label(slots: Tensor, pages: list[int]) -> None:
    vars(slots)[LABEL] = tuple(pages)


def _place_in(whole: Tensor, part: Tensor) -> int | None:
    """Where a run of slots begins in the tensor that it is a view of."""
    at = (part.data_ptr() - whole.data_ptr()) // whole.element_size()
    return at if 0 <= at < whole.numel() and part.stride() == (1,) else None
