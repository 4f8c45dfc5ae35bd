"""When a block is zeroed, and under what cause it is counted."""

import pytest

from kvseal import Keyring
from kvseal.core.policy import TenantPolicy
from kvseal.core.salt import Salt
from kvseal.state.salts import RESERVED_LABEL
from kvseal.state.snapshot import NOTHING_ALLOWED, Cause
from tests.state.rig import RING, Books, salt, snapshot


@pytest.fixture
def books():
    books = Books()
    books.cache(salt("acme"), 1)
    assert books.scrubbed() == ([], {})
    return books


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        (snapshot(generation=1), Cause.PURGED),
        (snapshot(tenants={"acme": TenantPolicy(generation=1)}), Cause.PURGED),
        (snapshot(enabled=False), Cause.DISABLED),
        (snapshot(tenants={"acme": TenantPolicy(cache=False)}), Cause.DISABLED),
        (snapshot(tenants={"acme": TenantPolicy(blocked=True)}), Cause.DISABLED),
        (snapshot(scrub="Immediate"), Cause.RELEASED),
        (snapshot(epoch_number=1), Cause.EPOCH),
        (snapshot(epoch_number=-2), Cause.EPOCH),
        (snapshot(ring=Keyring.generate()), Cause.REVOKED),
        (NOTHING_ALLOWED, Cause.REVOKED),
    ],
)
def test_a_new_policy_takes_a_block_out_of_the_index_and_then_zeroes_it(books, changed, cause):
    books.ledger.follow(changed)
    assert books.unindexed == [1]
    assert books.scrubbed() == ([1], {cause: 1})


@pytest.mark.parametrize(
    "changed",
    [
        snapshot(tenants={"zephyr": TenantPolicy(generation=1)}),
        snapshot(ring=RING.rotated()),
        snapshot(epoch_number=-1),
    ],
)
def test_a_policy_that_does_not_concern_a_block_leaves_it_cached(books, changed):
    books.ledger.follow(changed)
    assert books.scrubbed() == ([], {})


def test_a_block_expires_a_ttl_after_its_last_use(books):
    books.clock.now = 599
    books.blocks.share([1])
    books.blocks.release({1: True})
    for books.clock.now, scrubbed in {1198: ([], {}), 1199: ([1], {Cause.EXPIRED: 1})}.items():
        books.ledger.expire()
        assert books.scrubbed() == scrubbed


def test_a_block_is_dirty_until_every_rank_has_confirmed_its_step(books):
    ledger = books.ledger
    ledger.follow(snapshot(generation=1))
    ledger.close_step()
    assert (ledger.stale(), ledger.states()["dirty"], ledger.blocks_purged) == ((1, 0), 1, 0)
    books.clock.now += 3
    ledger.confirm_step()
    assert (ledger.stale(), ledger.states()["clean"], ledger.blocks_purged) == ((0, 0), 4, 1)
    assert ledger.take_tally().lags == [3]


def test_an_evicted_block_is_zeroed_in_the_step_that_grants_it(books):
    ticket = books.start(salt("zephyr"), 1)
    plan = books.ledger.close_step().changes["kv"]
    assert (plan.scrub, plan.grants) == ([1], {1: ticket.owner.number})
    assert books.ledger.take_tally().recycled == 1


def test_a_claim_on_anothers_block_or_on_one_that_was_not_allocated_is_refused(books):
    for other in (salt("zephyr"), salt("acme", bucket=1), salt("acme", generation=1)):
        assert books.claim(books.start(other, 2), [1, 2, 3]) == [1, 3]


def test_an_abort_spares_a_block_that_another_request_has_shared(books):
    ticket = books.start(salt("acme"), 2)
    books.blocks.allocate([3])
    books.claim(ticket, [3])
    books.blocks.share([2])
    for block in (2, 3):
        books.blocks.release({block: True})
    books.ledger.abandon(ticket, Cause.ABORTED)
    assert books.scrubbed() == ([3], {Cause.ABORTED: 1})


def test_no_policy_touches_the_self_tests_blocks_and_its_purge_touches_no_others(books):
    books.cache(Salt(RESERVED_LABEL, 0, 0, "self-test"), 2)
    books.ledger.purge_reserved()
    assert books.scrubbed() == ([2], {Cause.SELF_TEST: 1})
    books.cache(Salt(RESERVED_LABEL, 0, 0, "self-test"), 2)
    books.ledger.follow(snapshot(enabled=False, generation=9, scrub="Immediate", epoch_number=9))
    assert books.scrubbed()[0] == [1]


@pytest.mark.parametrize("end", [("release", {1: False}), ("allocate", [1])])
def test_a_block_that_was_loaded_and_never_claimed_is_zeroed_once_when_it_goes(end):
    books = Books()
    books.blocks.load_into([1])
    scrubbed = [books.scrubbed()[0]]
    for _ in range(2):
        getattr(books.blocks, end[0])(end[1])
        scrubbed.append(books.scrubbed()[0])
    assert scrubbed == [[], [1], []]
