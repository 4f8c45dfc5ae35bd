"""The launcher as a container's first process, which the kernel gives no default for SIGTERM."""

import contextlib
import os
import signal
from dataclasses import asdict
from pathlib import Path

import pytest

from devcluster.setup.models import tiny_model
from devcluster.setup.programs import program
from kvseal.provenance.fingerprint import fingerprint
from tests.conformance.flavour import FORKING, declare_plugin
from tests.support.processes import eventually, running
from tests.vllm.pod import engine_env, inspectable, launcher, mount

pytestmark = pytest.mark.engine

DEAF_IMPORT = """
import time
from kvseal.engines.launch import fatal
fatal.PATIENCE_SECONDS = 1
print("importing", flush=True)
while True:
    try:
        time.sleep(1)
    except BaseException:
        pass
"""
ENDLESS_LOAD = """
import time
def register():
    from vllm.v1.worker.gpu_worker import Worker
    Worker.__init__ = lambda *_, **__: (print("the core is loading", flush=True), time.sleep(900))
"""


@pytest.fixture
def start(runtime, home, sockets, tmp_path):
    """Yields a function that sends one SIGTERM, and returns the exit status."""

    @contextlib.contextmanager
    def start():
        stamps = mount(tmp_path, **asdict(fingerprint(tiny_model())))
        stamps |= inspectable(tmp_path, sockets / "engine.sock", runtime) | FORKING
        env = engine_env(home, TMPDIR=str(sockets), **stamps)
        alone = [program("bwrap"), "--unshare-user", "--unshare-pid", "--as-pid-1"]
        alone += ["--dev-bind", "/", "/", "--proc", "/proc", "--"]
        with running([*alone, *launcher(sockets / "engine.sock")], tmp_path / "log", env) as bwrap:

            def terminate():
                first = Path(f"/proc/{bwrap.pid}/task/{bwrap.pid}/children").read_text()
                os.kill(int(first), signal.SIGTERM)
                return bwrap.wait(60)

            yield terminate

    return start


def test_it_ends_before_it_has_even_imported_its_dependencies(start, tmp_path):
    (about := tmp_path / "cryptography-99.dist-info").mkdir()
    os.mkfifo(about / "METADATA")
    with start() as terminate, (about / "METADATA").open("w"):
        assert terminate() == 0


def test_it_ends_in_an_import_that_swallows_the_interruption(start, tmp_path):
    (tmp_path / "vllm.py").write_text(DEAF_IMPORT)
    with start() as terminate:
        eventually(lambda: "importing" in (tmp_path / "log").read_text())
        assert terminate() == 0


@pytest.mark.wide
def test_it_ends_while_vllm_starts_its_core(start, tmp_path):
    declare_plugin(tmp_path, "vllm.general_plugins", "endless_load")
    (tmp_path / "endless_load.py").write_text(ENDLESS_LOAD)
    with start() as terminate:
        eventually(lambda: "the core is loading" in (tmp_path / "log").read_text(), timeout=300)
        assert terminate() == 0
