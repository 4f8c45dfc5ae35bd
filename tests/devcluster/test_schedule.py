"""The plugins that order and guard the tests, each on a small suite of its own."""

import os
import subprocess
import sys

import pytest

from devcluster.setup.cache import CHECKOUT
from tests.support.schedule import MOST_ENGINES

pytestmark = pytest.mark.engine

SLOW_THEN_UNIT = """
import subprocess, pytest

@pytest.mark.engine
def test_slow():
    subprocess.run(["touch", "slow"])

def test_quick():
    subprocess.run(["touch", "quick"])

def test_also_quick():
    open("also", "w").close()
"""
# Each notes how many are alive, and stays long enough to meet any other that is let in.
CROWD = """
import pathlib, time, pytest

ENGINES = {"e2e": 2, "one": 1, "another": 1}
GROUPS = [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ENGINES]

@pytest.mark.engine
@pytest.mark.parametrize("name", GROUPS)
def test_group(name):
    (own := pathlib.Path(f"{name}.alive")).touch()
    time.sleep(1)
    alive = sum(ENGINES[file.stem] for file in pathlib.Path().glob("*.alive"))
    pathlib.Path(f"{name}.saw").write_text(str(alive))
    own.unlink()
"""
LINGERING = """
import pytest

alive = []

@pytest.fixture(scope="session")
def engine():
    alive.append(1)
    yield
    alive.pop()

@pytest.mark.engine
@pytest.mark.xdist_group("one")
def test_group(engine):
    assert alive

@pytest.mark.engine
def test_after():
    assert not alive
"""


def run(folder, source, *args):
    (folder / "test_some.py").write_text(source)
    plugins = ["xdist.plugin", "tests.support.tiers", "tests.support.schedule"]
    env = {"PYTHONPATH": str(CHECKOUT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", *(f"-p{name}" for name in plugins), *args]
    command += ["--dist=loadgroup", "--no-loadscope-reorder", f"--basetemp={folder / 'run'}"]
    return subprocess.run(command, cwd=folder, env=os.environ | env, capture_output=True, text=True)


def test_a_unit_test_that_starts_a_process_fails_and_the_slower_tiers_do_not_run(tmp_path):
    done = run(tmp_path, SLOW_THEN_UNIT, "--numprocesses=1")
    assert done.returncode != 0
    assert "a unit test starts no process" in done.stdout
    assert [name for name in ("slow", "quick", "also") if (tmp_path / name).exists()] == ["also"]


def test_groups_wait_until_there_is_room_for_their_engines(tmp_path):
    done = run(tmp_path, CROWD, "--numprocesses=3")
    assert "3 passed" in done.stdout
    assert max(int(file.read_text()) for file in tmp_path.glob("*.saw")) <= MOST_ENGINES


def test_a_groups_engine_ends_with_the_group(tmp_path):
    assert "2 passed" in run(tmp_path, LINGERING, "--numprocesses=1").stdout
