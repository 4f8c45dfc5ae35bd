import contextlib
import functools

import pytest

from kvseal import Keyring, SealedCache
from kvseal.core.keyring import Key
from kvseal.store.connect import connect
from kvseal.store.memory import MemoryBackend
from tests.store.rig import LONG_EPOCH, Clock, Raw
from tests.store.servers import FLAVOURS, Server


@pytest.hookimpl(tryfirst=True)
def pytest_itemcollected(item):
    if {"server", "own_server"} & set(item.fixturenames):
        item.add_marker(pytest.mark.engine)


@pytest.fixture
def ring():
    """Always the same, so that every epoch's phase and every key's shard is too."""
    return Keyring(identity=b"i" * 32, current=Key("0123456789abcdef", b"k" * 32))


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def memory(clock):
    return MemoryBackend(clock=clock)


@pytest.fixture(params=FLAVOURS)
def flavour(request):
    return request.param


@pytest.fixture(scope="session")
def _emptied(tmp_path_factory):
    """Gives the one server of a flavour that the tests share, with no key and no statistics."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def started(flavour):
            return stack.enter_context(Server(flavour, tmp_path_factory.mktemp(flavour)))

        def emptied(flavour):
            server = started(flavour)
            # What an earlier test sent and did not wait for must not arrive later.
            server("CLIENT", "KILL", "TYPE", "NORMAL")
            server("FLUSHALL")
            server("CONFIG", "RESETSTAT")
            return server

        yield emptied


@pytest.fixture
def server(_emptied):
    """Shared, so change only its keys."""
    return _emptied("redis")


@pytest.fixture
def own_server(tmp_path):
    """For a test that stops it, or changes its users, role or settings."""
    with Server("redis", tmp_path) as started:
        yield started


@pytest.fixture(params=["memory", *FLAVOURS])
def backend(request, _emptied):
    if request.param == "memory":
        return MemoryBackend()
    return connect(f"{_emptied(request.param).url}?timeout=30")


@pytest.fixture
def cache(backend, ring):
    with SealedCache(backend, ring, prefix="glm", epoch=LONG_EPOCH) as sealed:
        yield sealed


@pytest.fixture
def raw(backend):
    return Raw(backend)


@pytest.fixture
def open_cache(ring):
    """Connects to a URL. The timeout is generous unless the URL has its own."""
    caches = []

    def opened(url, **settings):
        if "timeout=" not in url:
            url += "&timeout=30" if "?" in url else "?timeout=30"
        settings = {"prefix": "glm", "epoch": LONG_EPOCH, **settings}
        caches.append(SealedCache.connect(url, ring, **settings))
        return caches[-1]

    yield opened
    for each in caches:
        each.close()
