import pytest

pytest_plugins = ["tests.support.cluster", "tests.support.redis", "tests.support.tiers"]

# The groups that take longest. One that began late would keep the other workers waiting.
LONGEST = ("operator", "e2e")


def pytest_addoption(parser):
    group = parser.getgroup("soak", "tests/soak")
    group.addoption("--soak-minutes", type=int, default=0, help="at least so long; 0 is one round")
    group.addoption("--soak-seed", type=int, default=1, help="it fixes the faults and the traffic")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    def turn(item):
        """Other groups come next. Single tests come last, and fill the gaps."""
        group = item.get_closest_marker("xdist_group")
        return [not group or group.args != (name,) for name in LONGEST], not group

    items.sort(key=turn)
