from kvseal.state.turns import BoundaryRoundRobin, Waiting


def test_a_stream_of_newcomers_does_not_keep_a_boundary_from_its_turn():
    turns = BoundaryRoundRobin()
    taken = [turns.begin(["old"], [Waiting(n, str(n), f"new {n}")]) for n in range(6)]
    assert taken.count("old") >= 3


def test_a_request_that_found_no_room_bars_later_ones_until_it_has_started():
    turns, large, small = BoundaryRoundRobin(), Waiting(1, "large", "a"), Waiting(2, "small", "b")
    assert turns.begin([], [large, small]) == "a"
    turns.end([large])
    assert [turns.begin([], [large, small]) for _ in range(2)] == ["a", "a"]
    assert {turns.begin(["a"], [small]) for _ in range(2)} == {"a", "b"}
