"""Salts, and the owner checks."""

import contextlib
from unittest import mock

import pytest
from sglang.srt.managers.schedule_batch import ScheduleBatch

from kvseal.engines.api.admission import BAD_SALT
from kvseal.engines.sglang.batching import Batching
from kvseal.engines.sglang.scheduler import BEAMS
from kvseal.engines.sglang.tracker import STOPPED
from tests.sglang.inside.core import ENV, tokens
from tests.sglang.inside.stand_in import RIGHT, WRONG
from tests.vllm.mounts import signed


def test_the_scheduler_refuses_a_bad_salt_by_itself(core):
    salts = {"none": None, "plain": "acme", "other revision": signed(ENV, "acme", "f" * 16)}
    for name, salt in salts.items():
        core.add(name, tokens(9), salt=salt)
    core.drain()
    assert core.endings == dict.fromkeys(salts, BAD_SALT)
    assert core.steps == []


def test_beam_search_is_refused(core):
    core.add("beams", tokens(9), beam_width=1)
    core.drain()
    assert (core.endings, core.steps) == ({"beams": BEAMS}, [])


def test_per_boundary_retracts_nobody_for_a_request_that_may_not_start(core):
    core.follow(batching="PerBoundary")
    for number in range(8):
        core.add(str(number), tokens(3), str(number), max_tokens=8)
    core.step(8)
    core.add("earlier", tokens(3), "orbit")
    core.step(5)
    core.add("urgent", tokens(3), "zephyr", priority=100)
    core.drain()
    assert not any(request.retraction_count for request in core.requests.values())


def steps_of_many(core):
    """The tenants in each step. Their prompts take two chunks."""
    for name in ("a1", "z1", "a2", "o1", "z2"):
        core.add(name, tokens(40), name[0], max_tokens=16)
    core.drain()
    assert all(map(core.is_sound, core.prompts))
    return [{name[0] for name in step} for step in core.steps]


def test_per_boundary_never_has_two_boundaries_in_a_step(core):
    assert max(map(len, steps_of_many(core))) == 3
    core.forget()
    core.follow(batching="PerBoundary")
    assert max(map(len, steps_of_many(core))) == 1
    assert max(map(len, core.steps)) == 2


@contextlib.contextmanager
def after(name, meddle):
    """Once, when SGLang has prepared a batch that has the reader in it."""
    prepare = getattr(ScheduleBatch, name)

    def prepare_and_meddle(batch):
        prepare(batch)
        for at, request in enumerate(batch.reqs):
            if request.rid == "reader" and meddle:
                meddle.pop()(
                    batch, at, batch.req_to_token_pool.req_to_token[request.kv.req_pool_idx]
                )

    meddle = [meddle]
    with mock.patch.object(ScheduleBatch, name, prepare_and_meddle):
        yield


def in_row(column):
    return lambda slot: lambda batch, at, row: row[column].fill_(slot)


def as_destination(slot):
    return lambda batch, at, row: batch.out_cache_loc[at].fill_(slot)


PLANTS = {
    "the prefix that it starts on": ("prepare_for_extend", in_row(0)),
    "its own part of a new prompt": ("prepare_for_extend", in_row(9)),
    "a shared column, later": ("prepare_for_decode", in_row(0)),
    "the middle of a shared page": ("prepare_for_decode", in_row(2)),
    "a column of its own": ("prepare_for_decode", in_row(12)),
    "where its prompt is written": ("prepare_for_extend", as_destination),
    "where its next token is written": ("prepare_for_decode", as_destination),
}


def misled(core, when, plant, slot=None):
    """The reader is given a slot of the victim's. Returns the victim's prompt and the reader's."""
    core.forget()
    core.run("victim", theirs := tokens(9), "victim")
    core.run("earlier", own := tokens(9))
    core.add("bystander", tokens(5), "bystander", max_tokens=12)
    core.step(2)
    with after(when, plant(core.slot_of(theirs[0]) if slot is None else slot)):
        core.add("reader", own[:8] + tokens(5), max_tokens=6)
        core.drain()
    return theirs, core.prompts["reader"]


@pytest.mark.faults
def test_anothers_slot_stops_that_request_alone_wherever_it_turns_up(core):
    for where, (when, plant) in PLANTS.items():
        theirs, own = misled(core, when, plant)
        assert core.endings["reader"] == STOPPED, where
        assert not core.read["reader"] & set(theirs), where
        assert WRONG not in core.sent["reader"], where
        assert not core.held() & set(own[8:]), where
        assert core.is_sound("bystander"), where
        core.run("victim again", theirs, "victim")
        core.run("reader again", own)
    assert core.tick()["fault"].startswith("violation")


@pytest.mark.faults
def test_a_slot_that_is_free_or_outside_the_pool_stops_the_request_too(core):
    for slot in (0, -1, len(core.kv[0]) - 1, 1 << 30):
        misled(core, "prepare_for_decode", in_row(12), slot)
        assert core.endings["reader"] == STOPPED, slot


@pytest.mark.faults
def test_a_chunk_that_reached_the_tree_before_its_check_was_read_is_taken_out(core):
    core.run("victim", theirs := tokens(9), "victim")
    for column in (0, 4, 5):
        with after("prepare_for_extend", in_row(column)(core.slot_of(theirs[0]))):
            core.add("reader", own := tokens(80))
            core.drain()
        assert core.endings.pop("reader") == STOPPED
        assert not core.held() & set(own)
        assert core.run(f"again {column}", own) == 0


@pytest.mark.faults
def test_a_stock_core_reads_anothers_slot_and_writes_to_it(stock):
    # It would go on to find that its own books are wrong.
    with mock.patch.object(type(stock.scheduler.invariant_checker), "run"):
        theirs, _ = misled(stock, *PLANTS["a shared column, later"])
        assert theirs[0] in stock.read["reader"]
        theirs, _ = misled(stock, *PLANTS["where its next token is written"])
        stock.add("victim again", theirs, "victim")
        stock.drain()
    assert RIGHT in stock.read["victim again"]


@pytest.mark.faults
def test_a_step_that_goes_round_per_boundary_fails_its_strays(core):
    core.follow(batching="PerBoundary")
    with mock.patch.object(Batching, "decode", lambda _, running, update: update(running)):
        for name in ("acme", "zephyr"):
            core.add(name, tokens(5), name, max_tokens=8)
        core.drain()
    assert STOPPED in core.endings.values()
