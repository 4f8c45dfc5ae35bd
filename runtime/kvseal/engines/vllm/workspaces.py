"""Zeroes the scratch memory into which attention kernels gather KV from the pools.

A kernel reads only what it has just written there, so no request sees another's. But the copy would
stay until something overwrote it, past its blocks' expiry or purge.
"""

import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm.v1.worker import workspace

# They can be a gigabyte, which is too much to zero in every step.
BUSY_SECONDS = 1.0


class Workspaces:
    def __init__(self, runner: Any, clock: Callable[[], float] = time.monotonic) -> None:
        self._own = list(_of_builders(runner))
        self._clock = clock
        self._used_since: float | None = clock()  # by the warm-up

    def before_step(self, *, is_empty: bool) -> None:
        """Zero them if that is due. vLLM takes an empty step when its last request has ended."""
        now = self._clock()
        if self._used_since is not None and (is_empty or now >= self._used_since + BUSY_SECONDS):
            self.zero()
        if self._used_since is None and not is_empty:
            self._used_since = now

    @torch.inference_mode()
    def zero(self) -> None:
        self._used_since, shared = None, []
        if workspace.is_workspace_manager_initialized():
            manager = workspace.current_workspace_manager()
            shared = [one for one in manager._current_workspaces if one is not None]
            # It would go on telling a kernel that what it left there is intact.
            manager._retained = [None] * len(manager._current_workspaces)
        for tensor in (*self._own, *shared):
            tensor.zero_()


def _of_builders(runner: Any) -> Iterator[torch.Tensor]:
    """The workspaces of the model's kernels and of its draft's, such as MLA's for long prompts."""
    groups = [group for groups in runner.attn_groups for group in groups]
    for same in getattr(getattr(runner, "speculator", None), "attn_groups", ()):
        groups += same
    groups += getattr(getattr(runner, "drafter", None), "draft_attn_groups", ())
    for builder in (builder for group in groups for builder in group.metadata_builders):
        for name, value in vars(builder).items():
            is_floats = isinstance(value, torch.Tensor) and value.is_floating_point()
            if is_floats and name.endswith("workspace"):
                yield value
