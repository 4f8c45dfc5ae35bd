"""Says whether this machine can run the dev cluster, and what a first run will download.

It runs before anything is installed, so it keeps to the standard library, and to syntax that a
Python which it must refuse can still read.
"""

from __future__ import annotations

import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

PYTHONS = ((3, 11), (3, 13))
MEMORY_GB = 12
DISK_GB = 10
ENVIRONMENT_MB = 150
NO_NAMESPACES = (
    "user namespaces are not allowed here, and each pod needs one. In a container, run it "
    "privileged. On Ubuntu 24.04 or later, AppArmor forbids them: see docs/development.md"
)


def obstacles(purpose: str) -> Iterator[str]:
    if platform.system() != "Linux":
        yield f"it needs Linux, and this is {platform.system()}; use a Linux VM"
        return
    if not PYTHONS[0] <= sys.version_info[:2] <= PYTHONS[1]:
        found = platform.python_version()
        yield f"it needs Python 3.11 to 3.13, and this is {found}; try `make PYTHON=python3.11`"
    if not importlib.util.find_spec("ensurepip"):
        yield "Python's venv module is incomplete; on Debian or Ubuntu, install python3-venv"
    if purpose != "unit":
        yield from _cluster_obstacles()
    if purpose == "test" and not shutil.which("git"):
        yield "the tests need git"


def _cluster_obstacles() -> Iterator[str]:
    if platform.machine() not in ("x86_64", "aarch64"):
        yield f"the engine has no build for {platform.machine()}, only for x86_64 and aarch64"
    elif platform.machine() == "x86_64" and " avx2" not in Path("/proc/cpuinfo").read_text():
        yield "the engine needs a CPU with AVX2"
    if platform.libc_ver()[0] != "glibc":
        yield "the engine needs glibc"
    if not shutil.which("unshare"):
        yield "the program `unshare` is missing; install util-linux"
    elif not _can_unshare():
        yield NO_NAMESPACES
    if memory_gb() < MEMORY_GB:
        yield f"it needs {MEMORY_GB} GB of memory, and this machine has {memory_gb():.0f}"


def memory_gb() -> float:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9


def _can_unshare() -> bool:
    namespaces = ["--user", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc"]
    return subprocess.run(["unshare", *namespaces, "true"], capture_output=True).returncode == 0


def announce_downloads(purpose: str) -> Iterator[str]:
    """Print what is not cached yet, and yield an obstacle if there is no room for it."""
    from devcluster.needs import needed_for
    from devcluster.setup.cache import CHECKOUT, cache_root

    wanted = [(part.download_mb, part.summary) for part in needed_for(purpose) if not part.cached]
    if not (CHECKOUT / ".venv" / ".synced").exists():
        wanted.insert(0, (ENVIRONMENT_MB, "Python packages from PyPI, into .venv"))
    if not wanted:
        return
    total = sum(size for size, _ in wanted)
    print(f"This run downloads about {total} MB, and keeps it in {cache_root()}:")
    for size, summary in wanted:
        print(f"  {size:>4} MB  {summary}", flush=True)
    nearest = next(folder for folder in (cache_root(), *cache_root().parents) if folder.exists())
    # Unpacked, and with the copies that pods make, a download takes about five times its size.
    if (free := shutil.disk_usage(nearest).free / 1e9) < (needed := min(DISK_GB, total / 200)):
        yield f"{nearest} has {free:.1f} GB free, of {needed:.1f} needed; set KVSEAL_DEV_CACHE"


def main(purpose: str) -> int:
    found = list(obstacles(purpose))
    for obstacle in found or (found := list(announce_downloads(purpose))):
        print(f"Cannot run here: {obstacle}.", file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
