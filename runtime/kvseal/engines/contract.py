"""All that an engine's integration must do, and all that it is given to do it with.

An integration translates. It holds a `settings` table of refused flags, its rows of `patches`, a
launcher that calls `launch.launcher.main`, and the parts below. Who owns a block, when it is zeroed
and whose request goes next are decided here, and the integration carries that out.

**In each scheduler** it describes the cache as a list of `PoolSpec`, and makes a `Supervisor` with
its `SchedulerHooks` and the ranks' `RankAcks`: `FileAcks` in one pod, `TcpAcks` in several. Then:

    When                                     It calls
    before a request, and before a tick      follow(PolicySnapshot.read(pod, now))
    a request arrives                        verify(salt), and refuses the request on None
    before that request gets a block         admit(id, holder, request), for its Ticket
    it looks for a cached prefix             nothing, but it finds none if ticket.owner.bar is set
    its allocator hands blocks out           ledger.spaces[name].allocate(blocks)
    its prefix index gives a hit             ledger.spaces[name].share(blocks)
    a block's last reference goes            ledger.spaces[name].release({block: is_indexed})
    it picks a batch                         its FairShare's begin, and if that is contended,
                                             make_room, order and charge
    it picks a batch, if per_boundary        turns.begin(…), turns.may_start(…), turns.end(…)
    a step adds blocks to requests           claim(name, [(ticket, blocks)]), and for a TableGuard
                                             ledger.plan.spans[id] = each pool's span(columns)
    a step copies one block to another       may_copy(name, source, target)
    a prompt is first scheduled              count_prompt(ticket, tokens, in_engine, in_store)
    the batch is settled                     plan_step(tickets), for the StepPlan of every rank
    before it takes a step's output          confirm_step()
    a request is pre-empted, or ends         preempt(ticket); finish(ticket, aborted=…)
    it is idle, and ledger.has_work          an empty step, or scrub(carry_out)
    the API process asks                     answer(call)

A cache of its own joins `followers`, to hear of each policy. `staged` counts the blocks that it
holds outside the pools for a transfer. Once `violated` is set, the engine is out of service.

**On each rank** it gives each `Pool` its tensors, and makes a guard with `acks.sender(rank)`: a
`TableGuard` if its kernels follow block ids, or a `SlotGuard` if they follow a slot for each token.
At the start it calls `account_for` on all that holds tensors. It calls `zero_all` after the warm-up
and when it stops. For each step it calls `begin(plan)`, and then `check` before any kernel, or
`skip`, all on the model's thread and stream.

**In the API process** it puts `api.admission.Admission` round every route, and starts an
`api.watch.Watch` with its `EngineControl`. That runs the heartbeat and the self-test.

**On several nodes** each launcher calls `launch.replica.meet` first. The leader gives the result to
its `Watch`, and a worker runs its ranks inside `running`.

**With a store** the scheduler makes a `Planner` with a `Budget`, and calls its `begin`, `loadable`,
`load`, `save` and `end`. Each rank gives the resulting `Transfer`s to a `Mover`, which has a
`Layout` and a `BlockStore` for each pool. An engine that moves blocks to the host by itself uses a
`BlockStore` and a `Budget` on a `PagedStaging`.

Any other cache that requests fill must be turned off, or kept in a `grammars.cache.BoundaryCache`.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from typing import Any, Protocol

from kvseal.core.errors import KvsealError
from kvseal.state.accounting import account_for
from kvseal.state.acks import RankAcks
from kvseal.state.blocks import BlockLedger
from kvseal.state.device import at as device_at
from kvseal.state.fair_share import FairShare
from kvseal.state.file_acks import FileAcks
from kvseal.state.guard import RankGuard
from kvseal.state.owners import Numbers
from kvseal.state.plan import StepPlan
from kvseal.state.pools import NULL_BLOCK, IdSpace, Pool, PoolKind, PoolSpec
from kvseal.state.salts import RESERVED_LABEL, Holder
from kvseal.state.slot_guard import SlotGuard, Slots, Window
from kvseal.state.snapshot import PolicySnapshot
from kvseal.state.supervisor import Call, Supervisor
from kvseal.state.table_guard import TableGuard
from kvseal.state.tables import Table
from kvseal.state.tcp_acks import TcpAcks
from kvseal.state.tickets import Ticket
from kvseal.transfer.budget import Budget
from kvseal.transfer.layout import Layout, unknown_layout
from kvseal.transfer.mover import Mover
from kvseal.transfer.plan import Transfer
from kvseal.transfer.planner import Planner
from kvseal.transfer.staging import PagedStaging
from kvseal.transfer.store import BlockFormat, BlockStore, connect, count_dropped

# fmt: off
__all__ = [  # noqa: RUF022 - by part
    # The scheduler
    "BlockLedger", "Call", "FairShare", "FileAcks", "Holder", "IdSpace", "NULL_BLOCK",
    "PolicySnapshot", "PoolKind", "PoolSpec", "RESERVED_LABEL", "RankAcks", "SchedulerHooks",
    "StepPlan", "Supervisor", "TcpAcks", "Ticket",
    # A rank
    "Numbers", "Pool", "RankGuard", "SlotGuard", "Slots", "Table", "TableGuard", "Window",
    "account_for", "device_at",
    # The API process
    "EngineControl", "Failed",
    # The store
    "BlockFormat", "BlockStore", "Budget", "Layout", "Mover", "PagedStaging", "Planner", "Transfer",
    "connect", "count_dropped", "unknown_layout",
]
# fmt: on


class SchedulerHooks(Protocol):
    """What a supervisor asks of an engine's scheduler. The last three are only for violations."""

    def unindex(self, space: str, blocks: Collection[int]) -> None:
        """Take blocks out of the prefix index, before the engine next looks a prefix up."""

    def spoiled_by(self, ticket: Ticket) -> Mapping[str, Iterable[int]]:
        """The blocks, by id space, that the request may have written in the steps in flight."""

    def holds(self, ticket: Ticket, spoiled: Mapping[str, Set[int]]) -> bool:
        """Whether the request uses any of these."""

    def stop(self, tickets: Sequence[Ticket]) -> None:
        """End these requests with an error, and throw away what steps in flight make for them."""


class Failed(KvsealError):
    """The engine does not keep a promise."""


class EngineControl(Protocol):
    """How the API process reaches the schedulers: one for each data-parallel rank."""

    @property
    def longest_prompt(self) -> int:
        """In tokens, with room for an answer."""

    async def ask(self, call: Call) -> list[Any]:
        """Each supervisor's `answer`. Before it answers `attach`, every rank has its guard."""

    async def send(self, scheduler: int, tokens: list[int], salt: str) -> int | None:
        """Run a prompt of the self-test's. Raises Failed if that ends in an error.

        Returns how many tokens were cached, or None for a kind of request that never looks.
        """

    def is_stopping(self, error: Exception) -> bool:
        """Whether a call failed because the engine is on its way out."""
