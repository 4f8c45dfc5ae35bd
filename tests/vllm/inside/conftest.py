import pytest

from kvseal import Keyring
from tests.conformance import kinds
from tests.vllm import mounts
from tests.vllm.inside import core
from tests.vllm.inside.architectures import KINDS
from tests.vllm.inside.rig import Kind

# Between them they have each kind of state. The others are wide.
USUAL = {"window", "recurrent with a draft", "indexer with a draft", "scales"}


def pytest_configure(config):
    kinds.add_markers(config)


def pytest_generate_tests(metafunc):
    kinds.parametrize(metafunc, KINDS, USUAL)


@pytest.fixture
def kind(architecture):
    return Kind(architecture)


@pytest.fixture
def stored_kind(architecture):
    return Kind(architecture, store=True)


@pytest.fixture
def stock_kind(architecture):
    return Kind(architecture, sealed=False)


@pytest.fixture(autouse=True)
def fresh_pod():
    """A new keyring, the usual policy, and no store."""
    Keyring.generate().save(core.ENV["KVSEAL_KEYRING"])
    mounts.set_policy(core.ENV)
    core.use_store(False)


@pytest.fixture(params=[False, True], ids=["synchronous", "asynchronous"])
def asynchronous(request):
    return request.param
