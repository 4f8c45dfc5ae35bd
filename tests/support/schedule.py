"""When each test runs: unit tests first, then the longest groups, with three engines at most.

The tests that share an engine or a cluster are an `xdist_group`, which one worker runs.
"""

import contextlib
import fcntl
import itertools
import time
from pathlib import Path

import pytest

from devcluster.preflight import MEMORY_GB, memory_gb
from tests.support.tiers import tier_of

MOST_ENGINES = 3 if memory_gb() >= MEMORY_GB + 4 else 2
# How many engines each group has alive at once, longest group first: one that began late would
# keep the other workers waiting. A group that is not named has one engine, and comes after these.
GROUPS = {
    "demo": 2,
    "e2e": 2,
    "upgrade": 2,
    "nodes": 1,
    "operator": 0,
    "sglang-engine": 1,
    "vllm-engine": 1,
    "sglang-gate": 1,
    "gate-engines": 1,
    "vllm-pooling": 1,
    "routing": 0,
    "litellm": 0,
    "transformers": 0,
    "fetch": 0,
}
# A test in one of these folders counts as one engine, even if it is in no group.
ENGINE_FOLDERS = ("tests/vllm/", "tests/sglang/")


def group_of(item):
    mark = item and item.get_closest_marker("xdist_group")
    return mark.args[0] if mark else None


def turn_of(item):
    """What needs neither an engine nor a cluster comes last, and fills the gaps."""
    group, tier = group_of(item), tier_of(item)
    is_light = tier == "engine" and not engines_of(item)
    return tier != "unit", is_light, [group != name for name in GROUPS], not group


def engines_of(item):
    if tier_of(item) == "unit":
        return 0
    if group := group_of(item):
        return GROUPS.get(group, 1)
    return int(item.nodeid.startswith(ENGINE_FOLDERS))


def is_last_of_its_group(item, nextitem):
    return not group_of(item) or group_of(nextitem) != group_of(item)


@contextlib.contextmanager
def places(folder, wanted, total=MOST_ENGINES):
    """Hold some of the `total` places that the processes which name this folder share."""
    with contextlib.ExitStack() as held:
        # One gathers at a time, or two could each hold half of what both need.
        with (folder / "queue.lock").open("w") as queue:
            fcntl.flock(queue, fcntl.LOCK_EX)
            files = [held.enter_context((folder / f"{n}.lock").open("w")) for n in range(total)]
            taken = set()
            for file in itertools.cycle(files):
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    taken.add(file)
                if len(taken) >= min(wanted, total):
                    break
                time.sleep(0.05)
        yield


class Worker:
    """A process that runs tests. It tells the others what they must know through `folder`."""

    def __init__(self, folder):
        self._folder, self._unit_failed = folder, folder / "unit-failed"
        self._places = None

    # Outermost, so that a wait for places does not count towards the test's time limit.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item, nextitem):
        if not self._places and (wanted := engines_of(item)):
            self._places = contextlib.ExitStack()
            self._places.enter_context(places(self._folder, wanted))
        try:
            return (yield)
        finally:
            if self._places and is_last_of_its_group(item, nextitem):
                self._places.close()
                self._places = None
            if nextitem and tier_of(nextitem) != "unit" and self._unit_failed.exists():
                item.session.shouldfail = "a unit test failed, so the slower tiers do not run"

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_teardown(self, item, nextitem):
        """End a group's fixtures with it. pytest would keep its engine for the package's sake."""
        if self._places and group_of(item) and is_last_of_its_group(item, nextitem):
            item.session._setupstate.teardown_exact(None)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item):
        report = yield
        if report.failed and tier_of(item) == "unit":
            self._unit_failed.touch()
        return report


def pytest_sessionstart(session):
    config = session.config
    if hasattr(config, "workerinput"):
        # xdist gives each worker a folder inside the run's own.
        config.pluginmanager.register(Worker(Path(config.option.basetemp).parent))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=turn_of)
