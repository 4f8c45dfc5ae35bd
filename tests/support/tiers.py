"""The four tiers of tests. A marker names a test's tier, and one with none is a unit test.

A unit test that starts a process fails, so that the tier stays quick.
"""

import sys

import pytest

# In the order of their cost.
TIERS = {
    "unit": "starts no process",
    "engine": "starts an engine, another server or a command, and no cluster",
    "cluster": "needs the dev cluster",
    "soak": "runs traffic and faults on the dev cluster",
}
STARTS_A_PROCESS = {"subprocess.Popen", "os.fork", "os.posix_spawn", "os.system"}

_in_unit_test = False


def tier_of(item):
    marked = {mark.name for mark in item.iter_markers()}
    return next((tier for tier in reversed(TIERS) if tier in marked), "unit")


def pytest_configure(config):
    for tier, meaning in TIERS.items():
        config.addinivalue_line("markers", f"{tier}: {meaning}")
    config.addinivalue_line("markers", "wide: a wide matrix or a long run; `make test` omits it")
    sys.addaudithook(_refuse_processes)


def pytest_itemcollected(item):
    if tier_of(item) == "unit":
        item.add_marker(pytest.mark.unit)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    global _in_unit_test
    _in_unit_test = tier_of(item) == "unit"
    try:
        return (yield)
    finally:
        _in_unit_test = False


def _refuse_processes(event, _):
    if _in_unit_test and event in STARTS_A_PROCESS:
        pytest.fail("a unit test starts no process; mark it `engine` or `cluster`")
