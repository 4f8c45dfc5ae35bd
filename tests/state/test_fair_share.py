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
    fair.charge({"a": 2 * HORIZON})
    assert order(fair, "aabb") == "bbaa"
    assert order(fair_share(), "aabb", running="aa") == "bbaa"


def test_a_steps_tokens_are_added_up_by_tenant():
    assert fair_share().tokens_by_tenant(requests("abaa"), [1, 1, 1, 90]) == {"a": 92, "b": 1}


def test_seats_are_counted_as_requests_come_and_go_and_only_those_are_looked_at():
    looked_at = []
    fair = FairShare(lambda _: 1, lambda one: looked_at.append(one) or one.tenant, bool)
    fair.begin([], running := requests("aabc"), busy=True)
    looked_at.clear()
    fair.begin([], running, busy=True)
    gone, running = running[-1], [*running[:-1], came := Request("b")]
    fair.begin([], running, busy=True)
    assert (looked_at, fair._seats) == ([came, gone], {"a": 2, "b": 2})


def test_a_tie_between_tenants_does_not_depend_on_where_their_requests_are_in_memory():
    running = requests(sorted("abcdefgh" * 2))
    for _ in range(8):
        running = [*running[2:], *running[:2]]
        (fair := fair_share()).begin(requests("z"), running, busy=True)
        assert fair.make_room(running, seats_full=True, tokens_short=bool) == [running[1]]


def test_a_tenant_saves_nothing_up_while_it_is_away_and_loses_no_debt_by_leaving():
    order(fair := fair_share(), "ab")
    fair.charge({"a": 10_000, "b": 20_000})
    assert order(fair, "aacc") == "acac"
    assert order(fair, "aabbcc") == "acacbb"


@pytest.mark.parametrize(
    ("running", "weights", "victims"),
    [("aaab", {}, "a"), ("aabb", {}, ""), ("aab", {}, ""), ("aaab", {"a": 3}, ""), ("a", {}, "")],
)
def test_a_seat_is_taken_only_from_a_tenant_that_would_still_have_more(running, weights, victims):
    (fair := fair_share(**weights)).begin(requests("b"), running := requests(running), busy=True)
    taken = fair.make_room(running, seats_full=True, tokens_short=bool)
    assert "".join(one.tenant for one in taken) == victims


@pytest.mark.parametrize(
    ("wanted", "short", "victims"),
    [(40, 0, []), (40, 40, [20, 30]), (500, 10, [20]), (500, 150, [20, 30, 100]), (500, 151, [])],
)
def test_memory_is_taken_from_the_shortest_requests_and_only_if_that_is_fair_and_enough(
    wanted, short, victims
):
    running = [Request("a", tokens) for tokens in (400, 30, 300, 20, 100)]
    (fair := fair_share()).begin([Request("b", wanted)], running, busy=True)
    taken = fair.make_room(running, seats_full=False, tokens_short=lambda _: short)
    assert [one.tokens for one in taken] == victims


def test_no_room_is_taken_for_a_request_that_could_not_start_in_it():
    (fair := fair_share()).begin(requests("b"), running := requests("aaaa"), busy=True)
    assert not fair.make_room(
        running, seats_full=True, tokens_short=bool, could_start=operator.not_
    )


def test_others_pass_a_request_that_is_too_big_until_they_have_had_as_much():
    fair, waiting = fair_share(), [Request("b", 1000), Request("a")]
    fair.begin(waiting, [], busy=True)
    assert list(fair.order()) == waiting
    fair.make_room([], seats_full=False, tokens_short=lambda one: one.tokens - 10)
    for served, first in ((999, "a"), (2, "b")):
        fair.charge({"a": served})
        fair.begin(waiting, [], busy=True)
        assert next(fair.order()).tenant == first


def test_a_request_that_never_starts_takes_room_ever_more_seldom_and_holds_no_other_up():
    fair, stuck, running = fair_share(), requests("b"), requests("a" * 8)

    def takes_room(waiting):
        fair.begin(waiting, running, busy=True)
        return bool(fair.make_room(running, seats_full=True, tokens_short=bool))

    assert [step for step in range(40) if takes_room(stuck)] == [0, 1, 3, 7, 15, 31]
    assert takes_room(stuck + requests("c"))
