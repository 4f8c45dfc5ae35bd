"""Recurrent states that a kernel writes from amid a step, to blocks that are in no table.

vLLM does so from 0.36 on. Before that, such a block is in its request's table like any other.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import vllm
from vllm.v1.core.sched.output import SchedulerOutput

from kvseal.engines.vllm.patches import CHECKPOINTS

# By pool and then by request: how many of the step's tokens the state covers, and its block.
Exports = dict[int, dict[str, tuple[int, int]]]


class DetachedCheckpoints:
    """`claim` gives a block to a request, and says whether it could. `depth` is in steps."""

    def __init__(self, manager: Any, claim: Callable[[str, int], bool], depth: int) -> None:
        self._pool, self._claim = manager.block_pool, claim
        self._held: list[Any] = []
        self._recent: deque[Exports] = deque(maxlen=depth)
        has_them = hasattr(SchedulerOutput, "mamba_prefill_checkpoints")
        if has_them or vllm.__version_tuple__ >= (0, 36):
            CHECKPOINTS.wrap(manager, "take_mamba_prefill_checkpoints", self._claim_and_hold)

    def release(self) -> None:
        """Let the step's blocks go, now that its plan is closed."""
        if held := self._held:
            self._held = []
            self._pool.free_blocks(held)

    def written_by(self, request_id: str) -> set[int]:
        """The blocks that the request may have written in the steps in flight."""
        return {block for step in self._recent for _, _, block in _of(step, request_id)}

    def _claim_and_hold(self, take: Callable[[], tuple[Exports, list[Any]]]) -> Any:
        """vLLM would free them at once. One might then be zeroed before this step writes it."""
        exports, self._held = take()
        for by_request in exports.values():
            for request_id, (_, block) in list(by_request.items()):
                if not self._claim(request_id, block):
                    del by_request[request_id]
        self._recent.append(exports)
        return exports, []


def exported(output: Any, request_id: str) -> Iterator[tuple[int, int, int]]:
    """Each of a request's in one step: its pool, the step's tokens that it covers, its block."""
    return _of(getattr(output, "mamba_prefill_checkpoints", None) or {}, request_id)


def _of(exports: Exports, request_id: str) -> Iterator[tuple[int, int, int]]:
    return ((pool, *its[request_id]) for pool, its in exports.items() if request_id in its)
