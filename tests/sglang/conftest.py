import pytest

from tests.conformance.fixtures import *  # noqa: F403
from tests.sglang.pod import SGLANG

# test_inside.py runs those, in the engine's Python.
collect_ignore = ["inside"]


@pytest.fixture(scope="package")
def flavour():
    return SGLANG
