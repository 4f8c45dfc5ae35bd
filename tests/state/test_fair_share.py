"""The policy by itself. `tests/conformance/fairness.py` runs it in each engine's scheduler."""

import operator
from dataclasses import dataclass

import pytest

from kvseal.state.fair_share import HORIZON, FairShare


@dataclass(eq=False)
class Request:
    tenant: str
    tokens: int = 10


def fair_share(**weights):
    fields = map(operator.attrgetter, ("tenant", "tokens"))
    return FairShare(lambda tenant: weights.get(tenant, 1), *fields)


def requests(tenants, tokens=10):
    return [Request(tenant, tokens) for tenant in tenants]


def order(fair, waiting, running=()):
    fair.begin(requests(waiting), requests(running), busy=True)
    return "".join(request.tenant for request in fair.order())


def test_one_tenant_alone_or_an_engine_with_room_is_left_as_it_is():
    fair = fair_share()
    for waiting, running in (("aaa", "aa"), ("", "ab")):
        fair.begin(requests(waiting), requests(running), busy=bool(waiting))
        assert not fair.contended


def test_tenants_start_in_turn_by_their_weights():
    assert order(fair_share(), "aaaabb") == "ababaa"
    assert order(fair_share(a=3), "aaaaaaaabbbb")[:8].count("a") == 6


def test_who_has_been_served_more_or_has_more_running_waits():
    fair = fair_share()
    assert order(fair, "aabb") == "abab"
    fair.charge([(Request("a"), 2 * HORIZON)])
    assert order(fair, "aabb") == "bbaa"
    assert order(fair_share(), "aabb", running="aa") == "bbaa"


def test_a_tenant_saves_nothing_up_while_it_is_away_and_loses_no_debt_by_leaving():
    order(fair := fair_share(), "ab")
    fair.charge([(Request("a"), 10_000), (Request("b"), 20_000)])
    assert order(fair, "aacc") == "acac"
    assert order(fair, "aabbcc") == "acacbb"


@pytest.mark.parametrize(
    ("running", "weights", "victims"),
    [("aaab", {}, "a"), ("aabb", {}, ""), ("aab", {}, ""), ("aaab", {"a": 3}, ""), ("a", {}, "")],
)
def test_a_seat_is_taken_only_from_a_tenant_that_would_still_have_more(running, weights, victims):
    (fair := fair_share(**weights)).begin(requests("b"), running := requests(running), busy=True)
    taken = fair.make_room(running, seats_full=True, lacks_memory=bool)
    assert "".join(one.tenant for one in taken) == victims


def test_memory_is_taken_from_the_shortest_requests_and_no_more_than_is_needed_or_fair():
    running = [Request("a", tokens) for tokens in (400, 30, 300, 20, 100)]
    for wanted, victims in {40: [20, 30], 500: [20, 30, 100], 900: []}.items():
        (fair := fair_share()).begin([Request("b", wanted)], running, busy=True)
        assert fair.make_room(running, seats_full=False, lacks_memory=lambda _: False) == []
        taken = fair.make_room(running, seats_full=False, lacks_memory=bool)
        assert [one.tokens for one in taken] == victims


def test_a_request_that_never_starts_takes_room_ever_more_seldom_and_holds_no_other_up():
    fair, stuck, running = fair_share(), requests("b"), requests("a" * 8)

    def takes_room(waiting):
        fair.begin(waiting, running, busy=True)
        return bool(fair.make_room(running, seats_full=True, lacks_memory=bool))

    assert [step for step in range(40) if takes_room(stuck)] == [0, 1, 3, 7, 15, 31]
    assert takes_room(stuck + requests("c"))
