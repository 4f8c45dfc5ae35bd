"""What holds for each kind of state, in an engine's real scheduler and pools round a stand-in.

Each `inside` folder has a subclass of `Kinds`, and runs it for each of its architectures. For that
it gives three fixtures, each a `Rig`: `kind`, `stored_kind`, which has a store, and `stock_kind`.
"""

import asyncio
from typing import NamedTuple, Protocol

import pytest

from kvseal.core.pod import Pod
from kvseal.engines.contract import EngineControl, Failed
from kvseal.engines.launch import self_test


class Misled(NamedTuple):
    """What came of putting one of a victim's ids where another tenant's request would use it."""

    is_stopped: bool
    has_crossed: bool
    """Whether either read the other's state."""
    has_sent_wrong_tokens: bool
    victim_is_sound: bool


class Rig(Protocol):
    """One engine's scheduler and pools. In a stock one, tenants send no salt."""

    grain: int
    """The tokens of the shortest hit."""
    hits: range
    """The right lengths for a hit on a whole `prompt()`."""
    buffers: set[str]
    pools: list[str]
    """The parts of its state, each of which the self-test must see."""
    places: list[str]
    """Where a request's ids are kept."""
    writes_where_misled: bool
    saves_answers: bool
    """If not, an answer is saved when it comes back in the next turn."""
    answers: dict[str, list[int]]
    control: EngineControl

    def prompt(self, more=3):
        """New tokens: some whole grains, and so many more."""

    def run(self, name, prompt, tenant="acme", max_tokens=1):
        """Returns the length of its hit. The request must read its own state, and no other."""

    def steps_of(self, name):
        """How many steps a request was in."""

    def fill(self, tenant):
        """Have every id of every pool used by a tenant."""

    def found_by(self, name):
        """The buffers in which a request was given memory with that tenant's state in it."""

    def holding(self, prompt):
        """The buffers that have state of this prompt's."""

    def is_zero(self):
        """Whether every byte of every buffer is."""

    def expire(self):
        """Have the `ttl` pass, on an idle engine."""

    def purge(self):
        """Purge acme, on an idle engine."""

    def flush(self):
        """Empty the prefix cache, in the stock engine's own way."""

    def keep_only_the_store(self):
        """Empty the engine, and wait until nothing is on its way to the store."""

    def mislead(self, place):
        """Returns a `Misled`."""

    def guessing(self):
        """A context that fails unless a guess is rejected in it, or if it sees one stored."""

    def blind_to(self, pool):
        """A context in which the model seems to keep that part elsewhere than in the pool."""

    def fault(self):
        """As status has it."""


def parametrize(metafunc, architectures, usual=None):
    """Run a test for each architecture that has what it is marked as `having`.

    Those that are not `usual` are wide.
    """
    if "architecture" in metafunc.fixturenames:
        has = metafunc.definition.get_closest_marker("having")
        cases = [
            pytest.param(one, id=name, marks=[pytest.mark.wide] * (name not in (usual or [name])))
            for name, one in architectures.items()
            if not has or all(getattr(one, what) for what in has.args)
        ]
        metafunc.parametrize("architecture", cases)


def add_markers(config):
    config.addinivalue_line("markers", "faults: leaves its core with a fault, so it runs last")
    config.addinivalue_line("markers", "having: is only for the architectures that have these")


def hits_of_two_tenants(rig):
    prompt, tenants = rig.prompt(), {"first": "acme", "other": "zephyr", "again": "acme"}
    return [rig.run(name, prompt, tenant, max_tokens=4) for name, tenant in tenants.items()]


def residue(rig):
    rig.fill("earlier")
    rig.run("next", rig.prompt(), "next")
    return rig.found_by("next")


def run_self_test(rig):
    async def attach_and_run():
        (core,) = await self_test.attach(rig.control)
        assert core.caches
        await self_test.run(rig.control, Pod.from_env(), core)

    asyncio.run(attach_and_run())


class Kinds:
    # Hits

    def test_a_prompt_gets_a_hit_in_its_own_boundary_and_in_no_other(self, kind):
        first, other, again = hits_of_two_tenants(kind)
        assert (first, other) == (0, 0)
        assert again in kind.hits

    def test_a_stock_engine_gives_one_tenant_anothers_hit(self, stock_kind):
        first, other, again = hits_of_two_tenants(stock_kind)
        assert (first, other) == (0, again)
        assert again in stock_kind.hits

    # Scrubbing

    def test_every_buffer_is_zero_before_its_next_owner_has_it(self, kind):
        assert residue(kind) == set()

    def test_a_stock_engine_leaves_a_tenants_state_in_every_buffer(self, stock_kind):
        assert residue(stock_kind) == stock_kind.buffers

    @pytest.mark.parametrize("end", ["expire", "purge"])
    def test_an_idle_engine_zeroes_every_buffer(self, kind, end):
        kind.run("first", prompt := kind.prompt(), max_tokens=9)
        assert kind.holding(prompt) == kind.buffers
        getattr(kind, end)()
        assert kind.is_zero()

    def test_a_stock_engine_keeps_a_prompts_state_after_a_flush(self, stock_kind):
        stock_kind.run("first", prompt := stock_kind.prompt())
        stock_kind.flush()
        assert stock_kind.holding(prompt)
        assert stock_kind.run("again", prompt) == 0

    # Foreign ids

    @pytest.mark.faults
    def test_a_foreign_id_in_any_place_stops_that_request_alone(self, kind):
        contained = Misled(True, False, False, True)
        assert {one: kind.mislead(one) for one in kind.places} == dict.fromkeys(
            kind.places, contained
        )
        assert kind.fault().startswith("violation")

    @pytest.mark.faults
    def test_a_stock_engine_follows_a_foreign_id(self, stock_kind):
        found = {place: stock_kind.mislead(place) for place in stock_kind.places}
        assert {(one.is_stopped, one.has_crossed) for one in found.values()} == {(False, True)}, (
            found
        )
        if stock_kind.writes_where_misled:
            assert not all(one.victim_is_sound for one in found.values())

    # The store

    @pytest.mark.having("store")
    def test_a_hit_from_the_store_gives_the_same_answer_and_only_in_its_boundary(self, stored_kind):
        """A window or a state leaves ids behind as it goes. Those must not cost the saves."""
        rig = stored_kind
        rig.run("afresh", prompt := rig.prompt(), max_tokens=9)
        rig.keep_only_the_store()
        assert rig.run("other", prompt, "zephyr") == 0
        for name in ("from the store", "from the engine"):
            assert rig.run(name, prompt, max_tokens=9) in rig.hits
            assert rig.answers[name] == rig.answers["afresh"]
        rig.keep_only_the_store()

    @pytest.mark.having("store", "drafts")
    @pytest.mark.parametrize("more", [-2, 0, 1, 2])
    def test_a_rejected_guess_is_never_stored_wherever_the_prompt_ends(self, stored_kind, more):
        rig = stored_kind
        with rig.guessing():
            rig.run("first", prompt := rig.prompt(more), max_tokens=12)
        prompt += rig.answers["first"]
        if not rig.saves_answers:
            rig.run("next turn", prompt)
        rig.keep_only_the_store()
        assert rig.run("from the store", prompt) in rig.hits

    @pytest.mark.having("store", "bigrams")
    def test_a_drafts_block_is_not_loaded_for_a_prompt_that_goes_on_otherwise(self, stored_kind):
        """A draft's state for a token depends on the next one."""
        rig = stored_kind
        rig.run("first", prompt := rig.prompt())
        rig.keep_only_the_store()
        prompt[2 * rig.grain] += 1
        assert rig.run("other end", prompt) == rig.grain

    # The self-test

    def test_the_self_test_passes_and_decodes_a_step_of_each_of_its_requests(self, kind):
        run_self_test(kind)
        assert list(map(len, kind.answers.values())) == [2] * 3
        assert min(map(kind.steps_of, kind.answers)) >= 2
        assert kind.fault() is None

    def test_the_self_test_fails_if_it_finds_no_data_in_one_of_the_pools(self, kind):
        for pool in kind.pools:
            with kind.blind_to(pool), pytest.raises(Failed, match="does not see"):
                run_self_test(kind)
