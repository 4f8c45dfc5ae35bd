"""Triton, for the tests of the kernels. Its interpreter and its compiler need no GPU."""

import sys
from pathlib import Path

from devcluster.setup.cache import Part, uv
from devcluster.setup.engine import PYTHON
from devcluster.setup.sglang import SGLANG

OLDEST = "3.6.0"


def _link(folder: Path) -> None:
    for found in SGLANG.ensure().glob("lib/python3*/site-packages/triton*"):
        (folder / found.name).symlink_to(found)


def _install(folder: Path) -> None:
    install = ("pip", "install", "--quiet", "--no-deps", "--python", sys.executable)
    uv(*install, "--target", folder, f"triton=={OLDEST}")


def triton_package(*, oldest: bool = False) -> Path:
    """A folder for PYTHONPATH, with the one that SGLang brings, or the oldest that is supported."""
    if oldest:
        return Part("triton", f"Triton {OLDEST}", 190, f"{OLDEST} {PYTHON}", _install).ensure()
    SGLANG.ensure()
    return Part("triton-link", "a link to SGLang's Triton", 0, SGLANG.recipe, _link).ensure()
