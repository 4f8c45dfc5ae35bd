import gc

import pytest

pytest_plugins = [
    "tests.support.cluster",
    "tests.support.redis",
    "tests.support.tiers",
    "tests.support.schedule",
]


def pytest_addoption(parser):
    group = parser.getgroup("soak", "tests/soak")
    group.addoption("--soak-on", choices=("vllm", "sglang", "hybrid"), default="vllm")
    group.addoption("--soak-minutes", type=int, default=0, help="at least so long; 0 is one round")
    group.addoption("--soak-seed", type=int, default=1, help="it fixes the faults and the traffic")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the tests import lives to the end, and walking it for garbage took a tenth of a tier."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()
