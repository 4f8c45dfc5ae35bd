"""What an engine finds when it imports `kvseal`: `inject` installs this file as kvseal.py.

PYTHONPATH comes before an engine's own packages, so it offers this one name and no other. The
dependencies go last on the path, where they are found only if the engine has none of its own.
"""

import os
import signal
import sys

# First of all, because a container's first process ignores a signal for which it has no handler.
if os.getpid() == 1 and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
    try:  # noqa: SIM105 - contextlib would be one more import to wait for
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    except ValueError:  # not the main thread
        pass

import importlib.metadata
import importlib.util
import re
from pathlib import Path

# The dot keeps the folder from being imported as a package.
FOLDER = "kvseal.d"
MINIMUM = {"cryptography": "47", "prometheus_client": "0.18"}


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def _check_dependencies() -> None:
    for name, minimum in MINIMUM.items():
        found = importlib.metadata.version(name)
        if _release(found) < _release(minimum):
            sys.exit(
                f"kvseal: the engine's image has {name} {found}, and kvseal needs {minimum} or "
                f"later; upgrade {name} in the image, or remove it"
            )
    try:
        importlib.import_module("cryptography.hazmat.bindings._rust")
    except ImportError as error:
        sys.exit(
            f"kvseal: cryptography does not load in the engine's Python ({error}); "
            "install cryptography in the engine's image"
        )


def _become_the_package(folder: Path) -> None:
    spec = importlib.util.spec_from_file_location("kvseal", folder / "__init__.py")
    if spec is None or spec.loader is None:
        raise ImportError(f"{folder} is not a package")
    sys.modules["kvseal"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)


if __name__ == "kvseal":
    if sys.version_info < (3, 11):  # noqa: UP036 - this Python is the engine's, not ours
        sys.exit("kvseal: the engine's Python is older than 3.11; use a newer image")
    _injected = Path(__file__).with_name(FOLDER)
    sys.path.append(str(_injected / "dependencies"))
    _check_dependencies()
    _become_the_package(_injected / "kvseal")
