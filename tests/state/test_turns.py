from kvseal.core.salt import Salt
from kvseal.state.turns import BoundaryRoundRobin


def salt(tenant, session=""):
    return Salt(tenant, 0, 0, tenant + session)


def test_a_stream_of_newcomers_does_not_keep_a_boundary_from_its_turn():
    turns = BoundaryRoundRobin()
    taken = [turns.begin([salt("old")], [(n, salt(f"new {n}"))]) for n in range(6)]
    assert taken.count("old") >= 3


def test_a_tenant_gets_no_more_turns_for_having_more_boundaries():
    turns, active = BoundaryRoundRobin(), [salt("a", "1"), salt("a", "2"), salt("b")]
    assert [turns.begin(active, []) for _ in range(6)] == ["a1", "b", "a2", "b", "a1", "b"]


def test_a_request_that_found_no_room_bars_those_after_it_until_it_has_started():
    turns, large, small = BoundaryRoundRobin(), ("large", salt("a")), ("small", salt("b"))
    assert turns.begin([], [large, small]) == "a"
    turns.end(["large", "small"])
    assert [turns.begin([], [large, small]) for _ in range(2)] == ["a", "a"]
    assert {turns.begin([], [small, large]) for _ in range(2)} == {"a", "b"}
    assert {turns.begin([salt("a")], [small]) for _ in range(2)} == {"a", "b"}
