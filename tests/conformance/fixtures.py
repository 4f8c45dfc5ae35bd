"""The fixtures and hooks that the conftest.py of each engine imports."""

import contextlib
import tempfile
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pytest

from devcluster.setup.models import tiny_model
from kvseal.cli import main
from kvseal.provenance.fingerprint import fingerprint
from tests.conformance.flavour import FORKING, PATIENT
from tests.conformance.steps import apply
from tests.vllm.pod import BLOCK, mount, set_policy, signed, tokens
from tests.vllm.store import Store

# In the order in which they run. Each ends the one before it.
ENGINES = ("stock", "first", "second")


def pytest_configure(config):
    config.addinivalue_line("markers", "ends_engine: its engine serves no test after it")


def pytest_itemcollected(item):
    if _engines_of(item) or "store" in item.fixturenames:
        item.add_marker(pytest.mark.engine)
    if _engines_of(item) and not item.get_closest_marker("xdist_group"):
        item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}-engine"))


def pytest_collection_modifyitems(items):
    """Put the live tests of each package together, in the order of their engines."""

    def turn(item):
        used = _engines_of(item)
        return item.path.parent, used[-1], used[0], bool(item.get_closest_marker("ends_engine"))

    live = sorted(filter(_engines_of, items), key=turn)
    items[:] = live + [item for item in items if not _engines_of(item)]


def _engines_of(item):
    names = getattr(item, "fixturenames", ())
    return [at for at, name in enumerate(ENGINES) if name in names and "one_at_a_time" in names]


@pytest.fixture(scope="package")
def runtime(tmp_path_factory):
    """What the init container leaves for the engine."""
    folder = tmp_path_factory.mktemp("runtime")
    assert main(["inject", str(folder)]) == 0
    return str(folder)


@pytest.fixture(scope="package")
def sockets():
    """pytest's own folders can be too deep for a socket's name."""
    with tempfile.TemporaryDirectory(prefix="kvseal-") as folder:
        yield Path(folder)


@pytest.fixture(scope="package")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="package")
def store(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("redis"))
    store.start()
    yield store
    store.stop()


@pytest.fixture(scope="package")
def env(flavour, runtime, store, home, sockets, tmp_path_factory):
    """That of a pod with a store."""
    folder = tmp_path_factory.mktemp("pod")
    stamps = mount(folder, **asdict(fingerprint(tiny_model()))) | PATIENT
    # An engine that is killed leaves its temporary files behind.
    stamps |= {"TMPDIR": str(sockets), **flavour.inspectable(folder, sockets / "pod.sock", runtime)}
    url = f"{store.url}?timeout={PATIENT['STORE_PATIENCE']}"
    return flavour.env(home, KVSEAL_STORE_URL=url, **stamps)


@pytest.fixture(scope="package")
def one_at_a_time():
    """Gives a function that kills the last engine, and enters the next."""
    with contextlib.ExitStack() as running:

        def start(serving):
            running.close()
            return running.enter_context(serving)

        yield start


@pytest.fixture(scope="package")
def stock(one_at_a_time, flavour, sockets, home, tmp_path_factory):
    path = sockets / "stock.sock"
    env = flavour.env(home) | flavour.inspectable(tmp_path_factory.mktemp("stock"), path)
    env |= FORKING | {"TMPDIR": str(sockets)}
    return one_at_a_time(flavour.stock(path, home / "stock.log", env))


@pytest.fixture(scope="package")
def first(one_at_a_time, flavour, env, store, sockets, home):
    """The pod's first engine, and a hit that it gave."""
    engine = one_at_a_time(flavour.first(sockets / "pod.sock", home / "first.log", env | FORKING))
    prompt = tokens(5 * BLOCK + 9)
    engine.complete(prompt, signed(env, "early"))
    hit = engine.complete(prompt, signed(env, "early"), max_tokens=16)
    store.wait_for(5, env, "early")
    return SimpleNamespace(engine=engine, prompt=prompt, hit=hit)


@pytest.fixture(scope="package")
def second(one_at_a_time, flavour, env, sockets, home):
    """It takes the socket that the first left behind."""
    set_policy(env)
    return one_at_a_time(flavour.second(sockets / "pod.sock", home / "second.log", env))


@pytest.fixture
def engine(second, env):
    """A sealed engine with a store, under the usual policy."""
    apply(second, env)
    return second


@pytest.fixture
def tenant(request):
    return request.node.name


@pytest.fixture
def salt(env, tenant):
    return signed(env, tenant)
