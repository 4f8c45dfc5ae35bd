"""The last release, taken from this checkout's history, to upgrade from."""

import subprocess
import sys
from pathlib import Path

from devcluster.setup.cache import CHECKOUT, Part, uv
from devcluster.setup.engine import PYTHON

VERSION, COMMIT = "0.1.0", "e2970f4"


def _build(part: Path) -> None:
    (source := part / "source").mkdir()
    archive = subprocess.check_output(["git", "archive", COMMIT], cwd=CHECKOUT)
    subprocess.run(["tar", "--extract"], input=archive, cwd=source, check=True)
    pins, env = part / "requirements.txt", part / "env"
    exported = ("--frozen", "--no-dev", "--no-emit-project", "--output-file", pins)
    uv("export", "--quiet", "--project", source, *exported)
    uv("venv", "--quiet", "--python", sys.executable, env)
    install = ("pip", "install", "--quiet", "--python", env, "--compile-bytecode", "--no-deps")
    uv(*install, "--requirement", pins)
    uv(*install, source)


RELEASED = Part(
    name="released",
    summary=f"kvseal {VERSION}, with its source in source/ and installed in env/",
    download_mb=0,
    recipe=f"{COMMIT} {PYTHON}",
    build=_build,
)
