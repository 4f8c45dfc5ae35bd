from collections import Counter

from kvseal import Keyring
from kvseal.gate.routing.placement import choose, conversation_key, ranking
from tests.gate.rig import FIRST_RING

EIGHT = [f"10.0.0.{number}:8002" for number in range(8)]
KEYS = [conversation_key(FIRST_RING, "boundary", str(number)) for number in range(2000)]


def homes(replicas, keys=KEYS):
    return [ranking(key, replicas)[0] for key in keys]


def test_every_gate_ranks_alike_in_whatever_order_it_found_the_replicas():
    assert homes(EIGHT) == homes(EIGHT[::-1])


def test_conversations_are_spread_evenly():
    counts = Counter(homes(EIGHT))
    assert len(counts) == 8
    assert max(counts.values()) < 1.15 * len(KEYS) / 8


def test_one_more_replica_takes_one_share_and_nothing_else_moves():
    new = "10.0.0.99:8002"
    pairs = zip(homes(EIGHT), homes([*EIGHT, new]), strict=True)
    moved = [after for before, after in pairs if before != after]
    assert set(moved) == {new}
    assert 0.85 < len(moved) / (len(KEYS) / 9) < 1.15


def test_the_same_opening_meets_another_boundarys_or_keyrings_only_by_chance():
    other_ring = Keyring(identity=bytes(32), current=FIRST_RING.current)
    for ring, boundary in (FIRST_RING, "another"), (other_ring, "boundary"):
        others = [conversation_key(ring, boundary, str(number)) for number in range(len(KEYS))]
        met = sum(a == b for a, b in zip(homes(EIGHT), homes(EIGHT, others), strict=True))
        assert 0.8 < met / (len(KEYS) / 8) < 1.2


def flooded(requests):
    loads = Counter(dict.fromkeys(EIGHT, 0))
    for _ in range(requests):
        loads[choose(KEYS[0], loads, running=+loads)] += 1
    return loads


def test_a_hot_conversation_spills_over_to_no_more_replicas_than_it_needs():
    assert list(+flooded(3)) == homes(EIGHT, KEYS[:1])
    assert set(+flooded(5)) == set(ranking(KEYS[0], EIGHT)[:2])
    assert max(flooded(800).values()) <= 1.25 * 100 + 2


def test_a_hot_conversation_drives_no_other_from_its_home():
    loads = flooded(800)
    assert [choose(key, loads) for key in KEYS] == homes(EIGHT)


def test_a_replica_far_over_the_mean_is_passed_over():
    home, second, *_ = ranking(KEYS[0], EIGHT)
    assert choose(KEYS[0], dict.fromkeys(EIGHT, 10) | {home: 30}) == second
