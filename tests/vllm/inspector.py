"""A vLLM plugin, for the tests alone: reads a live worker's KV tensors, and plants faults.

It knows nothing of kvseal, so it sees a stock engine and a sealed one alike.
"""

import os
from pathlib import Path

from inspecting import Inspection


def register():
    from vllm.v1.worker.gpu_worker import Worker

    initialize = Worker.initialize_from_config

    def initialize_and_listen(worker, *args):
        initialize(worker, *args)
        Inspector(worker.model_runner, Path(f"{os.environ['INSPECTOR']}.{worker.rank}"))

    Worker.initialize_from_config = initialize_and_listen


class Inspector(Inspection):
    def __init__(self, runner, path):
        self.runner, self.planted, self.firsts = runner, None, {}
        count = runner.kv_cache_config.num_blocks
        super().__init__([layer.unflatten(0, (count, -1)) for layer in runner.kv_caches], path)
        # The first is the older model runner's, and the second the newer one's.
        name = "_update_states" if hasattr(runner, "_update_states") else "gather_batch_req_state"
        update, shut_down = getattr(runner, name), runner.shutdown

        def update_and_meddle(output, *args):
            result = update(output, *args)
            self.meddle(output)
            return result

        def note_and_shut_down():
            self.note_at_stop()
            shut_down()

        setattr(runner, name, update_and_meddle)
        runner.shutdown = note_and_shut_down

    def plant(self, name, block, column=0):
        """Put `block` in the first table of the next request with `name` in its id."""
        self.planted = name, block, column

    def groups(self):
        """The kind and the block size of each group of layers."""
        specs = [group.kv_cache_spec for group in self.runner.kv_cache_config.kv_cache_groups]
        return [(type(spec).__name__, spec.block_size) for spec in specs]

    def first_blocks(self, name):
        """The block that each group gave a request for its first tokens."""
        return next(firsts for request_id, firsts in self.firsts.items() if name in request_id)

    def move_pool(self):
        """Give the model's layers other memory, as an engine that resized its pool would."""
        for layer in self.runner.compilation_config.static_forward_context.values():
            layer.kv_cache = layer.kv_cache.clone()

    def meddle(self, output):
        if output.num_scheduled_tokens:
            self.note_step(list(output.num_scheduled_tokens))
        for new in output.scheduled_new_reqs:
            self.note_residue(new.req_id, [block for ids in new.block_ids for block in ids])
            self.firsts[new.req_id] = [ids[0] for ids in new.block_ids]
        if hasattr(self.runner, "req_states"):
            rows = self.runner.req_states.req_id_to_index
            table = self.runner.block_tables.block_tables[0].gpu
        else:
            rows = self.runner.input_batch.req_id_to_index
            table = self.runner.input_batch.block_table[0].block_table.cpu
        for request_id, row in rows.items():
            if self.planted and self.planted[0] in request_id:
                (_, block, column), self.planted = self.planted, None
                table[row, column] = block
                # The older runner has the ids a second time, and copies recurrent states by those.
                if request := getattr(self.runner, "requests", {}).get(request_id):
                    request.block_ids[0][column] = block
