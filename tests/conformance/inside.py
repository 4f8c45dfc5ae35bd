"""Runs pytest in an engine's own Python, on a folder of tests that need the engine's classes.

Every `.py` file in the folder is collected. `INSIDE="-k purge -x"` in the env goes to that pytest.
"""

import json
import os
import shlex

import pytest

from devcluster.setup.cache import CHECKOUT
from devcluster.setup.runner import pytest_package
from tests.support.processes import running
from tests.vllm.mounts import mount

OPTIONS = [
    *("--quiet", "--tb=short", "-ra", "--strict-markers", "--disable-warnings"),
    *("-o", "markers=wide", "-o", "faulthandler_timeout=300", "-p", "no:cacheprovider"),
    # With a bare *.py, pytest would rewrite the asserts of the whole engine.
    *("-o", "python_files=*/inside/*.py"),
    # It ends by collecting garbage, and an engine's sockets then wait for peers that never were.
    *("-p", "no:unraisableexception"),
]


def run(python, folder, env, path, scratch, *args):
    """Fail, with that pytest's output, unless it collects tests and reports each as passed."""
    (temporary := scratch / "tmp").mkdir()
    report, log = scratch / "report.jsonl", scratch / "pytest.log"
    env = env | mount(scratch) | {"TMPDIR": str(temporary), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    env["OMP_NUM_THREADS"] = "1"
    env["PYTHONPATH"] = os.pathsep.join(map(str, [*path, pytest_package(), CHECKOUT]))
    command = [python, "-m", "tests.conformance.inside_main", report, folder, *OPTIONS]
    # Neither the checkout's settings nor the conftest files above the folder are for this Python.
    command += ["-c", os.devnull, f"--rootdir={folder}", f"--confcutdir={folder}", *args]
    report.touch()
    with running([*command, *shlex.split(os.environ.get("INSIDE", ""))], log, env) as process:
        status = process.wait()
    if faults := _faults([json.loads(line) for line in report.read_text().splitlines()], status):
        pytest.fail("\n".join([*faults, "", log.read_text()]), pytrace=False)
    print(log.read_text())


def _faults(events, status):
    collected = [name for name, event in events if event == "collected"]
    faults = [] if collected else ["no test was collected"]
    for test in collected:
        phases = [event for name, event in events if name == test][1:]
        if phases != ["setup passed", "call passed", "teardown passed"]:
            faults.append(f"{test}: {', '.join(phases) or 'never run'}")
    return [*faults, f"pytest ended with status {status}"] if status else faults
