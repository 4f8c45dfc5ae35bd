"""All that the suite needs to be told of an engine."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

# Envs that the plugin `tuning` reads. With the first, an engine forks its processes, and so is
# imported once and not three times. They inherit what a pod's would not, so `second` goes without.
FORKING = {"FORK_CHILDREN": "1"}
# A busy machine can outlast the second that a store is given, and a hit would become a miss.
PATIENT = {"STORE_PATIENCE": "10"}
# The tiny model has no use for a second thread, and no self-test should fall amid a test.
QUIET = {"OMP_NUM_THREADS": "1", "KVSEAL_SELF_TEST_SECONDS": "86400"}
# An engine's import makes millions of objects and frees few, so collecting them is wasted.
SITECUSTOMIZE = "import gc; gc.set_threshold(200_000)"


@dataclass(frozen=True, kw_only=True)
class Flavour:
    blocks: int
    env: Callable
    inspectable: Callable
    # Each takes a socket's path, a log and an env, and gives a running engine.
    first: Callable
    second: Callable
    stock: Callable
    flush: str
    """The stock engine's route that empties its prefix cache."""
    stop_field: str
    """Where a choice names the stop string that ended it."""
    trusts_past_saves: bool = False
    """Whether it takes a block to be in the store until a look-up says otherwise."""


def declare_plugin(folder, group, module):
    """An engine with `folder` on its path then calls the module's `register`."""
    (about := folder / f"{module}-1.dist-info").mkdir(parents=True, exist_ok=True)
    (about / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1\n")
    (about / "entry_points.txt").write_text(f"[{group}]\n{module} = {module}:register\n")


def install_plugins(package, group, folder, socket_path, runtime):
    """The env that adds the plugins `inspector` and `tuning` of a test package to an engine."""
    for name in ("inspector", "tuning"):
        declare_plugin(folder, group, name)
        shutil.copy(package / f"{name}.py", folder)
    shutil.copy(Path(__file__).with_name("inspecting.py"), folder)
    (folder / "sitecustomize.py").write_text(SITECUSTOMIZE)
    path = os.pathsep.join(filter(None, [runtime, str(folder)]))
    return {"PYTHONPATH": path, "INSPECTOR": str(socket_path)} | QUIET
