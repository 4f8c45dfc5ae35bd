"""`maxWriteRate`: who gets it, and what a tenant can tell from it."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from kvseal import Keyring
from kvseal.core.policy import TenantPolicy
from kvseal.state.salts import Holder
from kvseal.transfer import conversations
from kvseal.transfer.budget import BURST_SECONDS, Budget
from tests.state import rig

RATE, OFTEN, FLOOD = 100, 3, 10**9


class Pod:
    def __init__(self, shares=1, **policy):
        self.clock = rig.Clock()
        self.ledger = SimpleNamespace(snapshot=rig.snapshot(max_write_rate=RATE, **policy))
        self.budget = Budget(self.ledger, shares, self.clock)

    def follow(self, **policy):
        self.ledger.snapshot = rig.snapshot(**{"max_write_rate": RATE, **policy})
        self.budget.conversations.follow(self.ledger.snapshot)

    def take(self, tenant="acme", returns=OFTEN, blocks=FLOOD, size=1):
        return self.budget.take(rig.salt(tenant).tenant_label, returns, blocks, size)

    def run(self, seconds, **asks):
        """The blocks that each tenant gets, if it asks every second."""
        granted = Counter()
        for _ in range(seconds):
            self.clock.now += 1
            granted.update({name: self.take(name, **ask) for name, ask in asks.items()})
        return granted

    def note(self, prompt, salt=None):
        """Each letter of the prompt is a block."""
        holder = Holder(salt or rig.salt("acme"), rig.RING.identity)
        blocks = [prompt[: at + 1].encode() for at in range(len(prompt))]
        return self.budget.conversations.note(holder, blocks)


@pytest.mark.parametrize(("size", "shares"), [(1, 1), (1, 4), (400 * RATE, 1)])
def test_it_keeps_to_its_rate_and_lets_a_block_larger_than_a_burst_through_in_time(size, shares):
    pod, asks = Pod(shares), {name: {"size": size} for name in ("acme", "zephyr")}
    pod.run(1, **asks)
    granted = pod.run(1200, **asks).total()
    assert granted == pytest.approx(1200 * RATE / shares / size, abs=2)


def test_what_goes_unused_is_kept_for_a_burst_up_to_a_limit():
    pod = Pod()
    assert (pod.take(), pod.take()) == (BURST_SECONDS * RATE, 0)
    pod.clock.now += 10
    assert pod.take() == 10 * RATE
    pod.clock.now += 500
    assert pod.take() == 2 * BURST_SECONDS * RATE


def test_the_more_often_a_conversation_has_come_back_the_more_of_a_burst_is_left_for_it():
    pod = Pod()
    assert [pod.take(returns=n) for n in (0, 0, 1, 2, 3, 9)] == [1200, 0, 3600, 3600, 3600, 0]


def test_new_conversations_get_the_whole_rate_if_none_comes_back():
    pod = Pod()
    pod.run(200, acme={"returns": 0})
    assert pod.run(100, acme={"returns": 0})["acme"] == 100 * RATE


@pytest.mark.parametrize(("weight", "share"), [(1, 1 / 2), (3, 3 / 4)])
def test_a_flood_of_returning_conversations_takes_nothing_of_another_tenants_share(weight, share):
    pod = Pod(tenants={"zephyr": TenantPolicy(weight=weight)})
    pod.run(200, acme={}, zephyr={"returns": 0})
    assert pod.run(100, acme={}, zephyr={"returns": 0})["zephyr"] == 100 * RATE * share


def test_a_quiet_tenant_keeps_its_burst_and_the_rest_of_its_share_goes_to_others():
    pod = Pod()
    pod.take("zephyr", blocks=0)
    pod.run(200, acme={})
    assert pod.run(100, acme={})["acme"] == 100 * RATE
    assert pod.take("zephyr") == BURST_SECONDS * RATE / 2


def test_a_tenant_that_has_gone_is_forgotten_but_not_its_debt():
    pod = Pod(ttl=10)
    assert pod.take("zephyr", blocks=1, size=400 * RATE) == 1
    pod.take("globex", blocks=0)
    pod.run(20, acme={})
    assert (len(pod.budget._tenants), pod.take("zephyr")) == (2, 0)


def test_a_lower_rate_holds_at_once():
    pod = Pod()
    pod.take(blocks=0)
    pod.follow(max_write_rate=1)
    assert pod.take() == BURST_SECONDS


def test_each_turn_of_a_conversation_is_a_return_even_if_its_last_block_has_changed():
    assert list(map(Pod().note, ["abc", "abcde", "abcdXYZ", "abcdXYZ"])) == [0, 1, 2, 2]


def test_prompts_that_only_share_a_preamble_have_not_come_back():
    assert list(map(Pod().note, ["preamble12", "preamble345", "preamble6789"])) == [0, 0, 0]


def test_a_conversation_is_known_in_the_next_epoch():
    pod = Pod()
    assert [pod.note("abc"), pod.note("abcde", rig.salt("acme", bucket=1))] == [0, 1]


@pytest.mark.parametrize(
    ("bucket", "first_at", "returns"),
    [(1, 150, 0), (2, 150, 1), (2, 0, 0)],
    ids=["it ends with this epoch", "it may have just begun", "it was seen long ago"],
)
def test_a_conversation_that_must_soon_turn_over_counts_as_new(bucket, first_at, returns):
    pod, salt = Pod(), rig.salt("acme", bucket=bucket)
    pod.clock.now = 5000
    pod.follow(epoch_number=1)
    pod.clock.now = 5000 + first_at
    pod.note("a", salt)
    pod.clock.now = 5200
    assert pod.note("abc", salt) == 1
    pod.clock.now = 5400
    assert pod.note("abcde", salt) == 2 * returns


@pytest.mark.parametrize(
    "other", [rig.salt("zephyr"), replace(rig.salt("acme"), boundary_digest="another user's")]
)
def test_a_guess_at_another_boundarys_prompt_is_no_return_and_takes_none_away(other):
    pod = Pod()
    assert [pod.note("abc"), pod.note("abcde", other), pod.note("abcde")] == [0, 0, 1]


def test_a_tenant_with_too_many_conversations_crowds_out_none_of_anothers(monkeypatch):
    monkeypatch.setattr(conversations, "MAX_MARKS", 2)
    pod = Pod()
    pod.note("abc")
    for prompt in "uvwxyz":
        pod.note(prompt, rig.salt("zephyr"))
    assert (len(pod.budget.conversations), pod.note("abcde")) == (3, 1)


@pytest.mark.parametrize(
    "change",
    [{"generation": 1}, {"enabled": False}, {"ring": Keyring.generate()}, {"ttl": 5}, {"epoch": 5}],
    ids=lambda change: next(iter(change)),
)
def test_a_mark_goes_when_cached_state_would(change):
    pod = Pod()
    pod.note("abc")
    pod.clock.now += 5
    pod.follow()
    assert len(pod.budget.conversations) == 1
    pod.follow(**change)
    assert len(pod.budget.conversations) == 0


@pytest.mark.parametrize("policy", [{"max_write_rate": None}, {"enabled": False}])
def test_no_mark_is_left_with_no_budget_or_with_caching_off(policy):
    pod = Pod()
    pod.follow(**policy)
    pod.note("abc")
    assert len(pod.budget.conversations) == 0
