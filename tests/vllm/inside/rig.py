"""vLLM's `Rig` for tests/conformance/kinds.py."""

import contextlib
import functools
import itertools
from collections import defaultdict
from unittest import mock

from kvseal.engines.vllm.control import Control
from tests.conformance.kinds import Misled
from tests.vllm.inside.core import BLOCK, ENV, WRONG
from tests.vllm.inside.isolation import plant_once
from tests.vllm.inside.planned import Core
from tests.vllm.inside.watch import Engine
from tests.vllm.mounts import set_policy


class Kind:
    writes_where_misled, saves_answers = True, False

    def __init__(self, model, *, sealed=True, **more):
        self._make = functools.partial(Core, model, sealed=sealed, **more)
        self._salt = {} if sealed else {"salt": None}
        self._firsts, self._found = itertools.count(1000, 100), defaultdict(set)
        self._earlier_answers, self._prompts = {}, {}
        self.grain = model.block
        # A draft head may make vLLM give up the last block.
        self.hits = range(3 * self.grain, 4 * self.grain + 1, self.grain)
        self.buffers = {f"layers.{at}" for at in range(len(model.layers))}

    @functools.cached_property
    def core(self):
        return self._make()

    @property
    def answers(self):
        return self._earlier_answers | self.core.tokens

    @property
    def control(self):
        return Control(Engine(self.core))

    @property
    def pools(self):
        return list(range(len(self._groups)))

    @property
    def places(self):
        self._set_two_tenants_up()
        return self.pools

    def prompt(self, more=5):
        return list(range(first := next(self._firsts), first + 4 * self.grain + more))

    def run(self, name, prompt, tenant="acme", max_tokens=1):
        self.core.add(name, prompt, tenant, max_tokens, **self._salt)
        self.core.drain()
        assert (self.core.read(name), self.core.endings[name]) == ({prompt[0]}, "length")
        return self.core.hit(name)

    def steps_of(self, name):
        return sum(name in step.num_scheduled_tokens for step in self.core.steps)

    def fill(self, tenant):
        self.core = self._make(room=2 if self.grain == BLOCK else 1)
        for number in range(4):
            self.run(f"{tenant} {number}", self.prompt(), tenant)
        for worker in self.core.workers:
            worker.meddle = functools.partial(self._note_residue, defaultdict(set))

    def found_by(self, name):
        return self._found[name]

    def holding(self, prompt):
        layers = (layer for one in self.core.workers for layer in one.model_runner.layers)
        return {name for _, name, *_, pages in layers if pages.any()}

    def is_zero(self):
        return not self.core.holds_data()

    def expire(self):
        ledger = self.core.scheduler.supervisor.ledger
        with mock.patch.object(ledger, "_clock", return_value=float("inf")):
            self.core.settle()

    def purge(self):
        set_policy(ENV, generation=1)
        self.core.settle()

    def flush(self):
        assert self.core.scheduler.reset_prefix_cache()

    def keep_only_the_store(self):
        """Another core takes its place."""
        self._earlier_answers = self.answers
        del self.core

    def mislead(self, place):
        """Both are decoding, and the reader's last block becomes the victim's."""
        core, group = self.core, self._groups[place]
        victim, reader = names = [f"{tenant} {place}" for tenant in self._prompts]
        for name, (tenant, prompt), most in zip(names, self._prompts.items(), (8, 3), strict=True):
            core.add(name, prompt, tenant, most, **self._salt)
            while not core.tokens[name]:
                core.step()
        last = (len(prompt) - 1) // group.block_size
        theirs = next(one for one in group.req_to_blocks[victim][last:] if not one.is_null)
        for worker in core.workers:
            plant_once(worker, reader, theirs.block_id, column=last, table=place)
        core.drain()
        secret, own = (prompt[0] for prompt in self._prompts.values())
        return Misled(
            is_stopped={"error": True, "length": False}[core.endings[reader]],
            has_crossed=secret in core.read(reader) or own in core.read(victim),
            has_sent_wrong_tokens=WRONG in core.read(reader) and len(core.tokens[reader]) > 1,
            victim_is_sound=(core.read(victim), core.endings[victim]) == ({secret}, "length"),
        )

    @contextlib.contextmanager
    def guessing(self):
        """The stand-in rejects every guess. One that was stored makes a later read wrong."""
        yield
        assert any(step.scheduled_spec_decode_tokens for step in self.core.steps)

    @contextlib.contextmanager
    def blind_to(self, pool):
        """On one rank that has its layers."""
        *_, worker = (
            w for w in self.core.workers for at, *_ in w.model_runner.layers if at == pool
        )
        runner = worker.model_runner
        moved = [(*one[:-1], one[-1].copy()) if one[0] == pool else one for one in runner.layers]
        worker._kvseal.guard._witnessed.clear()
        with mock.patch.object(runner, "layers", moved):
            yield

    def fault(self):
        return self.core.settle()["fault"]

    @property
    def _groups(self):
        return self.core.scheduler.kv_cache_manager.coordinator.single_type_managers

    def _set_two_tenants_up(self):
        if not self._prompts:
            self.core = self._make(asynchronous=False)
            self._prompts = {"victim": self.prompt(), "reader": self.prompt()}
            for tenant, prompt in self._prompts.items():
                self.run(tenant, prompt, tenant)

    def _note_residue(self, seen, runner):
        """Look at each block as it first turns up in a request's tables."""
        for name, row in runner.rows.items():
            tables = zip(runner.tables[:, row], runner.lengths[:, row], strict=True)
            new = [sorted({*table[:count].tolist()} - seen[name] - {0}) for table, count in tables]
            seen[name].update(*new)
            # Layers overlay each other, so a block's bytes count wherever in it they are.
            dirty = [any(map(runner.holds_data, blocks)) for blocks in new]
            self._found[name] |= {layer for pool, layer, *_ in runner.layers if dirty[pool]}
