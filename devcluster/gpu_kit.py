"""`make gpu-kit`: the doctor and the GPU tests in one archive, which runs with no network.

The machine must have Python, torch, Triton and NumPy. All else is in the archive.
"""

import platform
import shutil
import sys
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

from devcluster.setup.cache import CHECKOUT, Part, uv
from devcluster.setup.runner import pytest_package
from kvseal.engines.launch.inject import inject

NAME = "kvseal-gpu-kit"
PYTHONS = ("3.11", "3.12", "3.13", "3.14")
SUPPORT = ("state/rig.py", "gpu/conftest.py", "gpu/simulated.py")
TESTS = (
    *(f"state/test_{name}.py" for name in ("guard", "slot_guard", "scrubber", "layout")),
    *("gpu/test_streams.py", "gpu/inside/kernels.py"),
)
RUN = f"""#!/bin/sh
# Runs the doctor, which gets the arguments, and then the tests. PYTHON names the Python with torch.
cd "$(dirname "$0")" || exit
export PYTHONPATH="$PWD" PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
"${{PYTHON:-python3}}" -m kvseal.cli doctor "$@"
doctor=$?
"${{PYTHON:-python3}}" -m pytest -q --tb=short -p no:cacheprovider \\
  {" ".join(f"tests/{name}" for name in TESTS)} || exit
exit $doctor
"""


def pack(archive: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        inject(kit := Path(name))
        for source in _for_other_pythons().glob("*/_cffi_backend.*"):
            shutil.copy(source, kit / "kvseal.d" / "dependencies")
        shutil.copytree(pytest_package(), kit, dirs_exist_ok=True)
        for test in (*SUPPORT, *TESTS, "state/conftest.py"):
            (target := kit / "tests" / test).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / "tests" / test, target)
            target.with_name("__init__.py").touch()
        for empty in ("tests/__init__.py", "pytest.ini"):
            (kit / empty).touch()
        (kit / "run").write_text(RUN)
        (kit / "run").chmod(0o755)
        archive.parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(archive, "w:gz") as tar:
            tar.add(kit, NAME, filter=_shared)


def _shared(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    entry.mode |= 0o555 if entry.isdir() else 0o444
    return None if entry.name.endswith("__pycache__") else entry


def _for_other_pythons() -> Path:
    """cryptography serves any Python, but needs one module of cffi that is built for each."""
    cffi, machine = f"cffi=={version('cffi')}", f"{platform.machine()}-manylinux_2_28"

    def build(folder: Path) -> None:
        for python in PYTHONS:
            install = ("pip", "install", "--quiet", "--no-deps", "--python", sys.executable)
            target = "--python-version", python, "--python-platform", machine
            uv(*install, *target, "--target", folder / python, cffi)

    return Part("cffi", "cffi for each Python", 1, f"{cffi} {PYTHONS} {machine}", build).ensure()


if __name__ == "__main__":
    pack(made := Path(sys.argv[1]))
    print(f"Wrote {made}, {made.stat().st_size / 2**20:.0f} MiB. Unpack it, and run {NAME}/run.")
