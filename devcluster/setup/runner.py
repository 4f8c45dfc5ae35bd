"""pytest for the engines' own Pythons, which have none. It is pure Python, so one copy serves."""

import sys
from importlib.metadata import version
from pathlib import Path

from devcluster.setup.cache import Part, uv
from devcluster.setup.engine import PYTHON

# At the versions that uv.lock pins. Every engine has `packaging`, which pytest needs too.
PACKAGES = ("pytest", "pluggy", "iniconfig", "pygments")


def pytest_package() -> Path:
    """A folder for PYTHONPATH."""
    pins = [f"{name}=={version(name)}" for name in PACKAGES]

    def build(folder: Path) -> None:
        install = ("pip", "install", "--quiet", "--no-deps", "--compile-bytecode")
        uv(*install, "--python", sys.executable, "--target", folder, *pins)

    return Part("pytest", "pytest for the engines", 2, f"{pins} {PYTHON}", build).ensure()
