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
from kvseal.engines.sglang import mirrors
from kvseal.engines.sglang.patches import SCHEDULER


class HostPages:
    def __init__(self, cache: Any, supervisor: Supervisor) -> None:
        self._core, self._table = cache.tree_core, cache.req_to_token_pool.req_to_token
        self._supervisor = supervisor
        self._size: int = cache.page_size
        self.by_row: dict[int, list[int]] = {}
        """The pages that have been claimed, for each row whose request has a ticket."""
        self._following = mirrors.Following(self._mirror_of)
        SCHEDULER.wrap(cache, "checkpoint_into_tree", self._follow_checkpoint)
        SCHEDULER.wrap(self._core, "_split_node", self._following.call)

    def known(self, slots: Tensor) -> list[int] | None:
        """The pages of a node's slots or of a part of a row, if that takes no read."""
        if self._supervisor.violated:  # the check has since put the null page in rows
            return None
        return self._in_row(slots) or mirrors.known(slots, self._size)

    def of(self, slots: Tensor) -> list[int]:
        """The pages of one of a node's tensors, which are read once at most."""
        return (mirrors.read if self._supervisor.violated else mirrors.pages_of)(slots, self._size)

    def of_node(self, node: Any) -> list[int]:
        return self.of(node.component_data[BASE_COMPONENT_TYPE].value)

    def of_prefix(self, request: Any) -> list[int]:
        """The pages that the tree has found for a request."""
        pages = self._above(request)
        if len(pages) * self._size == request.prefix_len:
            return pages
        return mirrors.read(self._table[request.kv.req_pool_idx, : request.prefix_len], self._size)

    def _above(self, request: Any) -> list[int]:
        """The pages from the root down to the node that a request has locked."""
        path, node = [], request.lock and self._core.node_by_id(request.lock.node)
        while node and node.parent is not None:
            path.append(self.of_node(node))
            node = node.parent
        return [page for pages in reversed(path) for page in pages]

    def _in_row(self, slots: Tensor) -> list[int] | None:
        """The pages of a view of the table that begins where a page does."""
        table, size = self._table, self._size
        at = (slots.data_ptr() - table.data_ptr()) // table.itemsize
        if not (0 <= at < table.numel() and slots.stride() == (1,)):
            return None
        row, column = divmod(at, table.stride(0))
        pages = self.by_row.get(row, [])[column // size : -(-(column + len(slots)) // size)]
        return pages if column % size == 0 and len(pages) * size >= len(slots) else None

    def _mirror_of(self, slots: Tensor) -> mirrors.Mirror | None:
        pages = self._in_row(slots)
        return mirrors.slots_in(pages, self._size, len(slots)) if pages else mirrors.get(slots)

    def _follow_checkpoint(self, checkpoint: Callable[..., None], req: Any, **more: Any) -> None:
        """Where the tree had those tokens already, the row is given the tree's pages."""
        start = req.kv.cache_protected_len // self._size
        pages = self.by_row.get(req.kv.req_pool_idx, [])
        self._following.call(checkpoint, req, **more)
        if start < (stop := min(req.kv.cache_protected_len // self._size, len(pages))):
            pages[start:stop] = self._above(req)[start:stop]
