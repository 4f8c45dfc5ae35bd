"""Tells HiCache's saves, which name pages and no request, whose conversation has come back."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from kvseal.engines.contract import Budget, Supervisor
from kvseal.engines.sglang.offload import keys


class ReturningPages:
    """`note` is for the scheduler's thread, and `returns` for HiCache's."""

    def __init__(self, supervisor: Supervisor, budget: Budget, cache: Any) -> None:
        self._ledger, self._page_size = supervisor.ledger, cache.page_size
        self._ahead = cache.tree_core.is_eagle
        self._conversations = budget.conversations
        supervisor.followers.append(self._conversations.follow)
        self._returns: OrderedDict[str, int] = OrderedDict()
        # Enough for the prompts that run, and for several times as many that wait.
        self._most = 8 * supervisor.pools[0].space.size

    def note(self, request: Any) -> None:
        if self._ledger.snapshot.policy.max_write_rate is None:
            return
        names = keys.of_prompt(request, self._page_size, self._ahead)
        if returns := self._conversations.note(request.kvseal.holder, keys.parse(names)[1]):
            for name in names:
                self._returns[name] = returns
                self._returns.move_to_end(name)
            while len(self._returns) > self._most:
                self._returns.popitem(last=False)

    def returns(self, names: Sequence[str]) -> int:
        return self._returns.get(names[0], 0)
