import pytest

from tests.conformance.fixtures import (  # noqa: F401
    engine,
    env,
    first,
    home,
    one_at_a_time,
    pytest_collection_modifyitems,
    pytest_configure,
    pytest_itemcollected,
    runtime,
    salt,
    second,
    sockets,
    stock,
    store,
    tenant,
)
from tests.vllm.pod import VLLM

# test_inside.py runs those, in the engine's Python.
collect_ignore = ["inside"]


@pytest.fixture(scope="package")
def flavour():
    return VLLM
