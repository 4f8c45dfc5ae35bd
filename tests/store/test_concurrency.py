import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from kvseal.store.forking import LOCK
from tests.store.rig import ACME, counting

FORK = multiprocessing.get_context("fork")

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def exercise(cache, name, rounds=40):
    """It fails if any reply goes to the wrong caller, or any buffer is shared."""
    boundary = replace(ACME, user=name)
    for number in range(rounds):
        payload = f"{name} {number};".encode() * (60_000 if number % 8 == 0 else 10)
        assert cache.put(boundary, [number], payload)
        assert bytes(cache.get(boundary, [number])) == payload


def exit_code(child):
    child.join(60)
    child.kill()
    child.join()
    return child.exitcode


def test_threads_share_a_cache(cache):
    with counting() as counts, ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: exercise(cache, name), "abcdefgh"))
    assert counts == {"kv_write": 320, "kv_hit": 320}
    assert cache.top_tenants() == [(cache.tenant_label(ACME.tenant), 320)]


@pytest.mark.engine
def test_children_forked_from_a_busy_parent_share_a_cache(cache):
    exercise(cache, "opens a connection", rounds=1)
    children = [FORK.Process(target=exercise, args=(cache, name)) for name in "abc"]
    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(exercise, cache, "parent", 100)
        for child in children:
            child.start()
        exercise(cache, "forker")
        busy.result()
    assert list(map(exit_code, children)) == [0, 0, 0]


def test_a_child_opens_a_connection_of_its_own_and_leaves_its_parents(server, open_cache):
    def connections():
        return server.admin.info()["total_connections_received"]

    cache = open_cache(server.url)
    exercise(cache, "parent", rounds=1)
    before = connections()
    (child := FORK.Process(target=exercise, args=(cache, "child", 1))).start()
    assert exit_code(child) == 0
    assert cache.get(replace(ACME, user="child"), [0])
    assert connections() == before + 1


def test_a_fork_while_another_thread_holds_the_lock_does_not_hang_the_child(server, open_cache):
    held = threading.Event()

    def hold():
        with LOCK:
            held.set()
            threading.Event().wait(0.5)

    child = FORK.Process(target=exercise, args=(open_cache(server.url), "child", 1))
    threading.Thread(target=hold).start()
    held.wait()
    child.start()
    assert exit_code(child) == 0
