"""A page that was loaded stays in host memory for as long as its request waits for its turn."""

from tests.sglang.inside.core import tokens
from tests.sglang.inside.offload import stalled
from tests.sglang.inside.tree import purge


def test_a_purge_waits_for_its_own_tenants_staged_loads_and_not_for_anothers(stored):
    stored.follow(scrub="Immediate")
    stored.run("first", prompt := tokens(9))
    with stalled(stored, "get_run") as called:
        stored.add("waiting", prompt)
        stored.step_until(called.is_set)
        purge(stored, "zephyr")
        assert stored.tick()["staleHeld"] == 0
        purge(stored, "acme")
        stored.step(4)
        assert stored.tick()["staleHeld"] == 2
    stored.step_until(lambda: stored.tick()["staleHeld"] == 0)
