import pytest

from kvseal import Keyring
from tests.vllm import mounts
from tests.vllm.inside import core


@pytest.fixture(autouse=True)
def fresh_pod():
    """A new keyring, the usual policy, and no store."""
    Keyring.generate().save(core.ENV["KVSEAL_KEYRING"])
    mounts.set_policy(core.ENV)
    core.use_store(False)


@pytest.fixture(params=[False, True], ids=["synchronous", "asynchronous"])
def asynchronous(request):
    return request.param
