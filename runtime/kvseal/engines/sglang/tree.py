"""Tells the ledger which pages the radix tree holds, and takes from it those that must go.

SGLang drops a lock and takes the next one in a single call, so a count of zero is believed only
between calls, when `settle` looks at the nodes that were touched.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from sglang.srt.mem_cache.unified_cache.component_type import BASE_COMPONENT_TYPE, ComponentType

from kvseal.engines.contract import BlockLedger
from kvseal.engines.patches import nothing
from kvseal.engines.sglang import mirrors
from kvseal.engines.sglang.host_pages import HostPages
from kvseal.engines.sglang.patches import HYBRID, SCHEDULER, WINDOWED
from kvseal.engines.sglang.pool import SPACE, STATES, WINDOWS

Node = Any
# A model has one of these id spaces at most, beside that of its pages.
COMPONENTS = {STATES: ComponentType.MAMBA, WINDOWS: ComponentType.SWA}


@dataclass(slots=True)
class _Span:
    """A node, as the ledger knows it."""

    pages: list[int]
    idle: bool = False
    withdrawn: bool = False
    others: list[int] = field(default_factory=list)
    """The recurrent state at its end, or its window's pages. They are in use whenever it is."""


def shortest_hit(cache: Any) -> int:
    """In tokens. A draft's KV for a token depends on the next one, so that must match too."""
    if recurrent := cache.components.get(ComponentType.MAMBA):
        return int(recurrent.mamba_checkpoint_grid)
    return int(cache.page_size + cache.tree_core.is_eagle)


class Tree:
    def __init__(
        self,
        cache: Any,
        ledgers: Mapping[str, BlockLedger],
        requests: Callable[[], Iterable[Any]],
        pages: HostPages,
    ) -> None:
        self._cache, self._core, self._pages = cache, cache.tree_core, pages
        self._page_size: int = cache.page_size
        self._ledgers, self._requests = ledgers, requests
        self._spans: dict[Node, _Span] = {}
        self.nodes: dict[str, dict[int, Node]] = {space: {} for space in ledgers}
        # Dicts, because every rank must go through them in the same order.
        self.touched: dict[Node, None] = {}
        self._going: dict[Node, None] = {}
        SCHEDULER.wrap(self._core, "_update_evictable_leaf_sets", self._note)
        SCHEDULER.wrap(self._core, "_split_node", self._split_span)
        SCHEDULER.replace(cache, "pretty_print", nothing)
        self._other = next((space for space in ledgers if space != SPACE), "")
        if self._other == STATES:
            recurrent = cache.components[ComponentType.MAMBA]
            HYBRID.wrap(recurrent, "commit_insert_component_data", self._note)
        elif self._other == WINDOWS:
            WINDOWED.wrap(self._core, "set_component_device_value", self._note_window)

    def unindex(self, space: str, blocks: Collection[int]) -> None:
        """Mark their nodes to go. `sweep` must follow before SGLang next looks a prefix up."""
        self._going |= dict.fromkeys(filter(None, map(self.nodes[space].get, blocks)))

    def forget(self, space: str, blocks: list[int]) -> list[int]:
        """Forget what was freed. Returns those that the tree had. A node may outlive its others."""
        had = list(filter(self.nodes[space].__contains__, blocks))
        for node in set(map(self.nodes[space].pop, had)):
            if space == SPACE:
                self._spans.pop(node, None)
            elif span := self._spans.get(node):
                span.others = []
        return had

    def settle(self) -> None:
        touched, self.touched = self.touched, {}
        # A lock on a node is a lock on all above it.
        for node in dict.fromkeys(above for one in touched for above in self._path(one)):
            if node.id in self._core._node_arena:
                self._follow(node)

    def sweep(self) -> bool:
        """Take the marked nodes away. Returns whether there were any."""
        if not self._going:
            return False
        going = [(node, self._spans[node]) for node in self._going if node in self._spans]
        self._going = {}
        for node, span in going:
            if span.idle:
                self._evict(node)
            elif not span.withdrawn:
                self._withdraw(node, span)
        if not all(span.idle for _, span in going):
            # Or an insert would find its own prefix gone, and give the tree those pages again.
            for request in filter(self.holds_withdrawn, self._requests()):
                request.skip_radix_cache_insert = True
        return True

    def blocks(self, space: str) -> list[int]:
        """Those that its nodes have."""
        return [block for block, node in self.nodes[space].items() if node in self._spans]

    def holds_withdrawn(self, request: Any) -> bool:
        path = self._path(self._core.node_by_id(request.lock.node)) if request.lock else ()
        return any(span.withdrawn for span in filter(None, map(self._spans.get, path)))

    def _follow(self, node: Node) -> None:
        data = node.component_data[BASE_COMPONENT_TYPE]
        if is_new := node not in self._spans:
            self._spans[node] = _Span(self._pages.of_node(node))
            self.nodes[SPACE] |= dict.fromkeys(self._spans[node].pages, node)
        span, idle, changed = self._spans[node], not data.lock_ref, {}
        if self._gains_others(node, span) and not is_new:
            changed[self._other] = span.others
        if span.idle != idle:
            span.idle, changed = idle, {SPACE: span.pages, self._other: span.others}
        for space, blocks in changed.items():
            if blocks and not idle:
                self._ledgers[space].share(blocks)
            elif blocks and (
                self._ledgers[space].release(dict.fromkeys(blocks, True)) or span.withdrawn
            ):
                self._going[node] = None

    def _gains_others(self, node: Node, span: _Span) -> bool:
        if span.others or not self._other:
            return False
        if (slots := node.component_data[COMPONENTS[self._other]].value) is not None:
            span.others = (self._pages.of if self._other == WINDOWS else mirrors.pages_of)(slots)
            self.nodes[self._other] |= dict.fromkeys(span.others, node)
        return slots is not None

    def _evict(self, top: Node) -> None:
        """Evict an idle node and all below it, which cannot be in use or be found without it."""
        nodes = [top]
        for node in nodes:
            nodes += node.children.values()
        for node in reversed(nodes):
            if node.id in self._core._node_arena:
                self._cache._evict_device_leaf(node.id, Counter())

    def _withdraw(self, node: Node, span: _Span) -> None:
        """Move a node that is in use to a key that no request has."""
        span.withdrawn, siblings = True, node.parent.children
        del siblings[node.key.child_key(self._page_size)]
        node.key = node.key[:]
        node.key.cache_salt = f"withdrawn-{node.id}"
        siblings[node.key.child_key(self._page_size)] = node

    def _path(self, node: Node) -> Iterator[Node]:
        while node.parent is not None:
            yield node
            node = node.parent

    def _note(self, update: Callable[..., None], node: Node, **more: Any) -> None:
        self.touched[node] = None
        update(node, **more)

    def _note_window(self, give: Callable[..., None], node_id: int, *args: Any) -> None:
        self.touched[self._core.node_by_id(node_id)] = None
        give(node_id, *args)

    def _split_span(self, split: Any, key: Any, lower: Node, tokens: int) -> Any:
        result = upper, _ = split(key, lower, tokens)
        if span := self._spans.get(lower):
            count = tokens // self._page_size
            self._spans[upper] = _Span(span.pages[:count], span.idle)
            self.nodes[SPACE] |= dict.fromkeys(span.pages[:count], upper)
            del span.pages[:count]
            if self._other == WINDOWS:
                self._spans[upper].others = span.others[:count]
                self.nodes[WINDOWS] |= dict.fromkeys(span.others[:count], upper)
                del span.others[:count]
        return result
