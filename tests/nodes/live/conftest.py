import os

import pytest
from pyroute2 import IPRoute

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
    store,
    tenant,
)
from tests.nodes.replicas import RANKS, SHAPES

HAS_STORE = os.environ["SHAPE"] != "sglang-pipeline"
collect_ignore = ["test_without_a_store.py" if HAS_STORE else "test_conformance.py"]


@pytest.fixture(scope="package")
def flavour(store):  # noqa: F811
    with IPRoute() as ip:
        assert not ip.get_default_routes(), "these engines are open to all; run test_live.py"
    store.ranks = len(RANKS)
    return SHAPES[os.environ["SHAPE"]]
