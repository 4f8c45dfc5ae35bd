"""SGLang's `Rig` for tests/conformance/kinds.py."""

import contextlib
import itertools
import os
import re
import struct
import traceback
from unittest import mock

from sglang.srt.mem_cache.kv.alloc.demand import KVDemand

from kvseal.engines.sglang.control import ANSWER_TOKENS
from kvseal.engines.sglang.tracker import STOPPED
from tests.conformance.kinds import Misled
from tests.sglang.inside.checks import after
from tests.sglang.inside.core import Core, tokens
from tests.sglang.inside.offload import on_host
from tests.sglang.inside.stand_in import REJECTED, WRONG, values_in
from tests.sglang.inside.tree import purge

POOLS = ("keys|latents", "index", "draft", "recurrent|convolution", "window")
EXTEND, DECODE = "prepare_for_extend", "prepare_for_decode"


def in_row(column):
    return lambda batch, at, row, slot: row[column(batch.reqs[at])].fill_(slot)


def in_mapping(column):
    def plant(batch, at, row, slot):
        mapping = batch.token_to_kv_pool_allocator.full_to_swa_index_mapping
        mapping[row[column(batch.reqs[at])]] = mapping[slot].item()

    return plant


def in_table(name):
    def plant(batch, at, row, slot):
        getattr(batch.req_to_token_pool, name)[batch.reqs[at].kv.req_pool_idx] = slot

    return plant


def in_batch(name):
    return lambda batch, at, row, slot: getattr(batch, name).fill_(slot)


def after_prompt(offset):
    return lambda request: len(request.origin_input_ids) + offset


# Each with what an architecture must have for it, and with when and how an id is planted there.
PLACES = {
    "the state that it starts from": ("recurs", EXTEND, in_batch("mamba_cow_src_indices")),
    "where that state is copied to": ("recurs", EXTEND, in_batch("mamba_cow_dst_indices")),
    "the slot that is cleared": ("recurs", EXTEND, in_batch("mamba_clear_indices")),
    "its working slot": ("recurs", EXTEND, in_table("req_index_to_mamba_index_mapping")),
    "its checkpoints' slots": (
        "recurs",
        EXTEND,
        in_table("req_index_to_mamba_ping_pong_track_buffer_mapping"),
    ),
    "where its checkpoint goes": ("recurs", EXTEND, in_batch("mamba_track_indices")),
    "its window": ("has_window_pool", DECODE, in_mapping(after_prompt(-1))),
    "the window of its hit": ("has_window_pool", EXTEND, in_mapping(lambda _: 0)),
    "the far edge of a hit's window": ("has_window_pool", EXTEND, in_mapping(after_prompt(-23))),
    "the far edge of its window": ("has_window_pool", DECODE, in_mapping(after_prompt(-23))),
    "where its window is written": ("has_window_pool", DECODE, in_mapping(after_prompt(0))),
    "its prefix": ("config", EXTEND, in_row(lambda _: 0)),
    "where it drafts": ("drafts", DECODE, in_row(after_prompt(2))),
    "its own part": ("config", DECODE, in_row(after_prompt(-1))),
}
# A stock core never recovers from a foreign slot in a row, so it gets one, and that one last.
STOCK_PLACES = ("the state that it starts from", "its window", "its own part")


class Kind(Core):
    writes_where_misled, saves_answers = False, True

    def __init__(self, architecture, *args, sealed):
        super().__init__(*args, sealed=sealed, model=architecture.config)
        self.grain, self.buffers = architecture.grain, set(self.tensors)
        self.hits = range(2 * self.grain, 2 * self.grain + 1)
        self.pools = [one for one in POOLS if self._tensors_of(one)]
        self.places = [
            place
            for place, (needs, *_) in PLACES.items()
            if getattr(architecture, needs) and (sealed or place in STOCK_PLACES)
        ]
        self.control = Control(self)
        if not self.is_first:
            self._keep_busy()

    @property
    def answers(self):
        return self.sent

    def add(self, *args, **kwargs):
        super().add(*args, **kwargs | ({} if self.sealed else {"salt": None}))

    def run(self, name, *args, **kwargs):
        self.sent.pop(name, None)
        return super().run(name, *args, **kwargs)

    def prompt(self, more=3):
        return tokens(2 * self.grain + more)

    def steps_of(self, name):
        return sum(name in step for step in self.steps)

    def fill(self, tenant):
        self._theirs = set()
        for number in range(14 if "recurrent" in self.buffers else 4):
            self.run(f"{tenant} {number}", prompt := tokens(200), tenant, max_tokens=4)
            self._theirs.update(prompt)

    def found_by(self, name):
        return {part for part, values in self.found[name].items() if values & self._theirs}

    def holding(self, prompt):
        return {name for name, layers in self.tensors.items() if values_in(layers) & set(prompt)}

    def is_zero(self):
        return not self.held()

    def expire(self):
        self.tick(3601)
        self.step(2)

    def purge(self):
        purge(self, "acme")
        self.step(2)

    def flush(self):
        self.step_until(self.scheduler.flush_cache)

    def evict_windows(self, count):
        """As when the window pool is short of room."""
        allocator = self.scheduler.token_to_kv_pool_allocator
        wanted = dict.fromkeys(
            allocator.window_pool_names(), allocator.swa_available_size() + count
        )
        self.scheduler.tree_cache.evict_for_alloc(KVDemand(window_tokens=wanted))

    def keep_only_the_store(self):
        self.step_until(lambda: not on_host(self))
        self.expire()
        assert self.is_zero()

    def mislead(self, place):
        """The reader has a hit of its own. The victim's state is in the tree."""
        needs, when, plant = PLACES[place]
        self.forget()
        self.run("victim", theirs := tokens(self.grain + 3), "victim")
        self.run("earlier", own := tokens(70 if "far edge" in place else self.grain + 3))
        slot = self.slot_of(theirs[0])
        if "cleared" in place:  # as it is for a request with no hit
            own = tokens(3)
        if needs == "recurs":
            states = self.tensors["recurrent"][0].flatten(1)[:, 0]
            slot, own = (
                int((states == theirs[self.grain - 1]).nonzero()[0]),
                own + tokens(self.grain),
            )
        with self._books_unchecked(), after(when, lambda *where: plant(*where, slot)):
            self.add("reader", own, max_tokens=20)
            self.drain()
            self.add("victim again", theirs, "victim")
            self.drain()
        return Misled(
            is_stopped={STOPPED: True, "length": False}[self.endings["reader"]],
            has_crossed=bool(self.read["reader"] & set(theirs)),
            has_sent_wrong_tokens=WRONG in self.sent["reader"],
            victim_is_sound=self.is_sound("victim again"),
        )

    @contextlib.contextmanager
    def guessing(self):
        entries, stored = self.scheduler._storage._entries, []

        def put_many(items, put=entries.put_many):
            stored.extend(bytes(payload) for _, payload in items)
            return put(items)

        with mock.patch.object(entries, "put_many", put_many):
            yield
        assert any(REJECTED in values for values in self.read.values())
        assert stored
        assert not any(struct.pack("f", REJECTED) * 2 in one for one in stored)

    @contextlib.contextmanager
    def blind_to(self, pool):
        guard = self.scheduler._steps.guard

        def begin(plan, begin=guard.begin):
            if any(changes.witness for changes in plan.changes.values()):
                for layer in self._tensors_of(pool):
                    layer.zero_()
            begin(plan)

        guard._witnessed.clear()
        with mock.patch.object(guard, "begin", begin):
            yield

    def fault(self):
        return self.tick()["fault"]

    def _tensors_of(self, pool):
        return [one for name, its in self.tensors.items() if re.match(pool, name) for one in its]

    def _books_unchecked(self):
        """A stock core would go on to find that its own books are wrong."""
        if self.sealed:
            return contextlib.nullcontext()
        return mock.patch.object(type(self.scheduler.invariant_checker), "run")

    def _keep_busy(self):
        """As the second data-parallel group: it works and rests in turn, until the first ends."""
        try:
            self._step_by_the_policy()
            for number in itertools.count():
                self.forget()
                self.add("beside", tokens(5 + number % 4 * 30), "neighbour", max_tokens=6)
                while "beside" not in self.endings:
                    self._step_by_the_policy()
                assert self.is_sound("beside")
                for _ in range(9 + number % 5):
                    self._step_by_the_policy()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)  # which fails the first group's next step

    def _step_by_the_policy(self):
        if self.sealed:
            self.read_policy()
        self.step()


class Control:
    longest_prompt = 500

    def __init__(self, core):
        self._core = core

    async def ask(self, call):
        return [self._core.ask(call)]

    async def send(self, _, prompt, salt):
        name = str(len(self._core.prompts))
        self._core.add(name, prompt, salt=salt, max_tokens=ANSWER_TOKENS)
        self._core.drain()
        return self._core.requests[name].cached_tokens
