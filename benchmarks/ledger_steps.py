"""The part of `ledger` that runs in the engine's Python. It prints the time that each step took."""

import contextlib
import gc
import itertools
import json
import operator
import sys
import time
from unittest import mock

import numpy as np
import torch
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import RequestStatus

from benchmarks import instant_gpu
from benchmarks.accounts import SPENT, charged
from kvseal.engines.contract import Pool, Table, TableGuard
from kvseal.engines.vllm.tracker import PoolTracker
from tests.vllm.inside import core

PROMPT, BLOCK, TENANTS = 8192, 16, 16
GPU_BLOCK = 64  # vLLM's default there
LONGEST = PROMPT + 1024
STEPS, TURNOVERS = 64, 9


class Engine:
    """A scheduler, and a block table that is kept from its outputs as a worker's is."""

    def __init__(self, sequences, device, block=BLOCK):
        # One more row is for the requests that fill the pool.
        rows, blocks = sequences + 1, (sequences + 1) * (PROMPT + 4 * STEPS) // block
        self.block = block
        settings = core.config(
            model_config__max_model_len=LONGEST,
            cache_config__block_size=block,
            scheduler_config__max_num_seqs=rows,
            scheduler_config__async_scheduling=False,
            scheduler_config__max_num_batched_tokens=sequences * PROMPT // 4,
        )
        self.scheduler = core.scheduler_for(settings, [core.group(block=block)], blocks, block)
        self.table = torch.zeros(rows, LONGEST // block, dtype=torch.int32, device=device)
        self.lengths = np.zeros(rows, dtype=np.int32)
        self.tables = [Table(self.table, self.lengths)]
        # The least that an exact check of the whole table must do: compare it with a copy.
        self.twins = [bytearray(b"\1") * (4 * sequences * PROMPT // BLOCK) for _ in range(2)]
        self.rows, self.free_rows = {}, list(reversed(range(rows)))
        self.names = itertools.count()
        (supervisor := self.scheduler.supervisor).acks.joined()
        # Blocks of a few bytes: what it takes to zero real ones has a benchmark of its own.
        pool = Pool(supervisor.pools[0], [torch.zeros(blocks, 2, device=device)])
        self.guard = TableGuard(supervisor.acks.sender(0), [pool], self.tables)
        for _ in range(sequences):
            self.add()
        while self.scheduler.waiting:
            self.step()

    def add(self, tokens=None, answer=LONGEST, tenant=None):
        number = next(self.names)
        # Their lengths differ, so that some take a new block in every step.
        prompt = [number + 10] * (tokens or PROMPT + number % self.block)
        tenant = str(number // BLOCK % TENANTS if tenant is None else tenant)
        request = core.request(str(number), prompt, tenant, answer, block=self.block)
        self.scheduler.add_request(request)

    def fill_pool(self):
        """As after a while in service: each block that is free is cached for somebody."""
        while (clean := self.scheduler.supervisor.ledger.states()["clean"]) > len(
            self.rows
        ) // self.block + 1:
            self.add(min(clean * self.block // 2, LONGEST - self.block), answer=1)
            self.step()

    @contextlib.contextmanager
    def queued_up(self):
        """As under load: every seat is taken, and each tenant has a request that waits."""
        scheduler = self.scheduler
        with mock.patch.object(scheduler, "max_num_active_reqs", len(scheduler.running)):
            for tenant in range(TENANTS):
                self.add(BLOCK, tenant=tenant)
            yield
        waiting = [one.request_id for one in scheduler.waiting]
        scheduler.finish_requests(waiting, RequestStatus.FINISHED_ABORTED)

    def step(self, turnover=False):
        """Returns the seconds that it took in vLLM's own code, and in each of our two parts."""
        SPENT.clear()
        if turnover:
            self.add()
            charged("engine", self.scheduler._free_request)(self._stop_oldest())
        output = charged("scheduler", self.scheduler.schedule)()
        self._follow(output)
        # On a GPU the step wakes a thread, which a machine with few cores would run in its place.
        clock = time.thread_time if self.guard.device.queues else time.perf_counter
        charged("worker", self._check, clock)(output)
        charged("table", operator.eq)(*self.twins)
        # On a GPU the answer comes from another thread, while the model would be computing.
        self.scheduler.supervisor.acks.collect(output.kvseal_plan.step)
        requests = self.scheduler.requests
        sampled = {
            name: [7] * (requests[name].num_computed_tokens >= requests[name].num_tokens)
            for name in output.num_scheduled_tokens
        }
        charged("scheduler", self.scheduler.update_from_output)(output, core.model_output(sampled))
        return SPENT | {"scheduler": SPENT["scheduler"] - SPENT["timer"]}

    def _stop_oldest(self):
        request = self.scheduler.running.pop(0)
        request.status = RequestStatus.FINISHED_STOPPED
        return request

    def _check(self, output):
        self.guard.begin(output.kvseal_plan)
        self.guard.check(self.rows, self.tables)

    def _follow(self, output):
        for name in output.finished_req_ids & self.rows.keys():
            self.free_rows.append(row := self.rows.pop(name))
            self.lengths[row] = 0
        cached = output.scheduled_cached_reqs
        grown = [(new.req_id, new.block_ids) for new in output.scheduled_new_reqs]
        for name, groups in [*grown, *zip(cached.req_ids, cached.new_block_ids, strict=True)]:
            if groups:
                row = self.rows[name] if name in self.rows else self.free_rows.pop()
                self.rows[name], start = row, self.lengths[row]
                self.lengths[row] += len(groups[0])
                self.table[row, start : self.lengths[row]] = torch.tensor(groups[0])


def instrument():
    for owner, names in {
        Scheduler: "schedule update_from_output",
        BlockPool: "get_new_blocks free_blocks",
    }.items():
        for name in names.split():
            # Part of a timer's own cost falls on its caller. A second one shows how much.
            setattr(owner, name, charged("timer", charged("engine", getattr(owner, name))))
    for name in ("_taken", "_freed"):
        setattr(PoolTracker, name, charged("scheduler", getattr(PoolTracker, name)))


def measure(engine):
    times = {"decode": [engine.step() for _ in range(STEPS)]}
    sequences = len(engine.scheduler.running)
    with engine.queued_up():
        times["contended"] = [engine.step() for _ in range(STEPS // 4)]
    engine.fill_pool()
    times["evicting"] = [engine.step() for _ in range(STEPS)]
    times["turnover"] = [engine.step(turnover=True) for _ in range(TURNOVERS)]
    assert len(engine.scheduler.running) == sequences
    assert engine.scheduler.answer("tick")["fault"] is None
    return times


def as_on_a_gpu(sequences, block):
    with instant_gpu.installed():
        return Engine(sequences, "cpu", block)


if __name__ == "__main__":
    instrument()
    gc.disable()  # vLLM freezes its heap, and a pass over this one would land in any account
    device, *sizes = sys.argv[1:]
    times = [measure(Engine(int(sequences), device)) for sequences in sizes]
    if device == "cpu":
        engines = {size: as_on_a_gpu(int(sizes[0]), size) for size in (GPU_BLOCK, BLOCK)}
        times[0]["queued"] = {size: measure(engine) for size, engine in engines.items()}
    print(json.dumps(times))
