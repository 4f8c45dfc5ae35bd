"""The ranks that serve the same requests. Each has a scheduler, and all must decide alike."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sglang.srt.runtime_context import get_parallel

from kvseal.engines.contract import RankAcks
from kvseal.engines.launch import nodes, replica
from kvseal.engines.sglang.environment import RENDEZVOUS

# Two batches in flight, a scrub before each one's load, and as many again on a rank that is ahead.
MOST_STEPS = 16


class Ranks:
    """One data-parallel group's tensor-parallel ranks, in every stage of the pipeline."""

    def __init__(self, scheduler: Any) -> None:
        self._stage, self._pipeline = scheduler.dp_tp_group, scheduler.pp_group
        self.group: int = get_parallel().dp_rank or 0
        self.number: int = (
            self._pipeline.rank_in_group * self._stage.world_size + self._stage.rank_in_group
        )
        self._lockstep: int = get_parallel().attn_dp_size
        several = nodes.from_env()
        self._note = replica.Note(several) if several else _FileNote()

    @property
    def shares_steps(self) -> bool:
        """Whether other groups' tokens pass through the same layers in the same step."""
        return self._lockstep > 1

    def has_turn(self, iteration: int) -> bool:
        """For groups that share steps. Their loops meet in each iteration, and so count alike."""
        return iteration % self._lockstep == self.group % self._lockstep

    def acks(self, findings: int) -> RankAcks:
        stages, made = self._pipeline.world_size, None
        if self.number == 0:
            depth = MOST_STEPS * stages + 2 * get_parallel().pp_async_batch_depth
            made = replica.acks(self._stage.world_size * stages, depth, findings)
        acks: RankAcks = self._pipeline.broadcast_object(self._stage.broadcast_object(made))
        self._pipeline.barrier()
        self._stage.barrier()
        if made:
            made.joined()
        return acks

    def total(self, own: int) -> int:
        """The sum over this stage's ranks, which all call it at the same point of their work."""
        return sum(self._stage.all_gather_object(own)) if self._stage.world_size > 1 else own

    def agree(self, find: Callable[[], list[str]], carried: list[str]) -> list[str]:
        """What one rank finds, for all of them at the same point of their work.

        In a pipeline that rank is of the last stage, which samples. It is behind the others, so it
        leaves a note for the first, which passes it on as `carried` by a later message.
        """
        is_leader, pipeline = not self._stage.rank_in_group, self._pipeline
        if pipeline.world_size == 1:
            return list(self._stage.broadcast_object(find() if is_leader else None))
        if pipeline.is_last_rank and is_leader and (found := find()):
            self._note.leave(found)
        if pipeline.is_first_rank:
            carried += self._stage.broadcast_object(self._note.take() if is_leader else None)
        return carried


class _FileNote:
    def leave(self, found: list[str]) -> None:
        self._path.with_suffix(".draft").write_text(json.dumps(found))
        self._path.with_suffix(".draft").replace(self._path)

    def take(self) -> list[str]:
        if not self._path.exists():
            return []
        found: list[str] = json.loads(self._path.read_text())
        self._path.unlink()
        return found

    @property
    def _path(self) -> Path:
        return Path(f"{os.environ[RENDEZVOUS].removeprefix('file://')}.note")
