"""An SGLang plugin, for the tests alone: reads a live scheduler's tensors, and plants faults.

It knows nothing of kvseal, so it sees a stock engine and a sealed one alike.
"""

import os
from pathlib import Path

from inspecting import Inspection


def register():
    from sglang.srt.managers.scheduler import Scheduler

    initialize = Scheduler.init_startup_timing_summary

    def initialize_and_listen(scheduler):
        initialize(scheduler)
        rank = scheduler.world_group.rank_in_group
        Inspector(scheduler, Path(f"{os.environ['INSPECTOR']}.{rank}"))

    Scheduler.init_startup_timing_summary = initialize_and_listen


def after(owner, name, then):
    call = getattr(owner, name)

    def call_and_then(*args, **kwargs):
        result = call(*args, **kwargs)
        then(*args)
        return result

    setattr(owner, name, call_and_then)


def layers_of(pool):
    pool = getattr(pool, "full_kv_pool", pool)
    return pool.k_buffer + pool.v_buffer if hasattr(pool, "k_buffer") else pool.kv_buffer


class Inspector(Inspection):
    def __init__(self, scheduler, path):
        from sglang.srt.managers.schedule_batch import ScheduleBatch

        self.scheduler, self.size, self.plants = scheduler, scheduler.page_size, {}
        runners, self.decoded = [scheduler.tp_worker.model_runner], set()
        if scheduler.draft_worker:
            runners.append(scheduler.draft_worker.draft_worker.draft_runner)
        layers = [layer for one in runners for layer in layers_of(one.token_to_kv_pool)]
        super().__init__([layer.unflatten(0, (-1, self.size)) for layer in layers], path)
        after(scheduler, "release_host_resources", self.note_at_stop)
        after(ScheduleBatch, "prepare_for_decode", self.meddle)
        worker = scheduler.model_worker
        self.forward, worker.forward_batch_generation = worker.forward_batch_generation, self.step

    def plant(self, name, block):
        """Put `block` in the row of the next request with `name` in its id."""
        self.plants[name] = block

    def has_decoded(self, name):
        return any(name in one for one in self.decoded)

    def window_has_data(self):
        pool = getattr(self.scheduler.tp_worker.model_runner.token_to_kv_pool, "swa_kv_pool", None)
        return bool(pool) and any(bool(layer.any()) for layer in layers_of(pool))

    def count_steps(self):
        return len(self.steps)

    def address(self):
        return self.scheduler.ipc_channels.recv_from_tokenizer.last_endpoint.decode()

    def overlaps(self):
        return self.scheduler.enable_skip_finishing_decode

    def host_pages_with_data(self):
        pool = self.scheduler.tree_cache.cache_controller.storage_host_pool
        slots = range(0, pool.size, self.size)
        return sum(bool(pool.get_data_page(slot).any()) for slot in slots)

    def step(self, batch, *args, **kwargs):
        self.note_step([request.rid for request in batch.reqs])
        if batch.forward_mode.is_extend():
            for request, slots in zip(
                batch.reqs, batch.out_cache_loc.split(batch.extend_lens), strict=True
            ):
                self.note_residue(request.rid, set((slots // self.size).tolist()))
        else:
            self.decoded.update(request.rid for request in batch.reqs)
        return self.forward(batch, *args, **kwargs)

    def meddle(self, batch):
        for request in batch.reqs:
            if name := next((name for name in self.plants if name in request.rid), None):
                row = batch.req_to_token_pool.req_to_token[request.kv.req_pool_idx]
                row[0] = self.plants.pop(name) * self.size
