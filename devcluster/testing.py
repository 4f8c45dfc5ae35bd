"""`make test` and its kin: install what the chosen tests need, and hand over to pytest."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from devcluster.images import MODEL_INFOS
from devcluster.needs import needed_for
from devcluster.setup.engine import ENGINE, install_torch_here


class Selection(NamedTuple):
    markers: str
    takes: str = ""
    """On 2 cores, with warm caches."""
    # Tests of engines and clusters often wait, so a third worker pays on two cores.
    workers: int = 3


USUAL = Selection("not wide and not soak", "about 11 minutes")
SELECTIONS = {
    "unit": Selection("unit and not wide", "about a minute", workers=2),
    "engine": Selection("engine and not cluster and not wide"),
    "cluster": Selection("cluster and not soak and not wide"),
    "soak": Selection("soak"),
    "wide": Selection("wide"),
}
# When a PID namespace's first process ends, the kernel ends every other in it.
OWN_PIDS = ("--user", "--map-current-user", "--pid", "--fork", "--kill-child", "--mount-proc")
# The shell stays, as that first process, to reap the orphans of servers that tests kill.
REAPER = ("sh", "-c", '"$@"; exit $?', "sh")


def run(only: str | None, pytest_args: list[str]) -> None:
    chosen = SELECTIONS[only] if only else USUAL
    if chosen.takes and not pytest_args:
        print(f"==> With warm caches, these tests take {chosen.takes} on 2 cores", flush=True)
    # tests/support/schedule.py orders the groups.
    sharing = [f"--numprocesses={chosen.workers}", "--dist=loadgroup", "--no-loadscope-reorder"]
    command = [sys.executable, "-m", "pytest", *sharing, "-m", chosen.markers, *pytest_args]
    if only != "unit":
        _install_parts()
        command = ["unshare", *OWN_PIDS, *REAPER, *command]
    install_torch_here()
    # Or each of the hundreds of commands that the tests run compiles its imports afresh.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.execvp(command[0], command)  # noqa: S606


def _install_parts() -> None:
    with ThreadPoolExecutor(1) as beside:
        # This builds the engine first, which takes the cores while the rest wait for the network.
        engine = beside.submit(MODEL_INFOS.ensure)
        for part in needed_for("test"):
            if part is not ENGINE:
                part.ensure()
        engine.result()
