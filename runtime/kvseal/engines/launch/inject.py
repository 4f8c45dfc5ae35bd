"""Copies the runtime to where an engine, in an image that is not ours, can import it.

The image's own packages win over these copies. So any `cryptography` there must be 47 or later, and
any `prometheus_client` 0.18 or later. A kvseal from `pip install` also needs `cffi` there, unless
both Pythons have the same minor version.
"""

import importlib.metadata
import shutil
from collections.abc import Iterator
from pathlib import Path

from kvseal.core.errors import KvsealError
from kvseal.engines.launch import bootstrap

PACKAGE = Path(__file__).parents[2]


def inject(target: Path) -> None:
    """Fill `target` for use as PYTHONPATH. An earlier copy is replaced, and nothing else is."""
    entry, folder = target / "kvseal.py", target / bootstrap.FOLDER
    if folder.resolve().is_relative_to(PACKAGE.resolve()):
        raise KvsealError(f"cannot inject into {target}: it is inside the runtime")
    try:
        # The entry goes first and comes back last, so half a copy is never imported.
        entry.unlink(missing_ok=True)
        if folder.exists():
            shutil.rmtree(folder)
        (folder / "dependencies").mkdir(parents=True)
        shutil.copytree(PACKAGE, folder / "kvseal")
        for source in _dependencies():
            copy = shutil.copytree if source.is_dir() else shutil.copy2
            copy(source, folder / "dependencies" / source.name)
        shutil.copyfile(bootstrap.__file__, entry)
    except OSError as error:
        raise KvsealError(f"cannot inject into {target}: {error.strerror or error}") from None


def _dependencies() -> Iterator[Path]:
    for name in bootstrap.MINIMUM:
        distribution = importlib.metadata.distribution(name)
        installed = {file.parts[0] for file in distribution.files or ()} - {"..", "__pycache__"}
        yield from (Path(str(distribution.locate_file(top))) for top in sorted(installed))
    # cryptography needs this one module of cffi, and an image may hold a build for each Python.
    site = Path(str(importlib.metadata.distribution("cffi").locate_file("")))
    yield from site.glob("_cffi_backend.*")
    yield from site.glob("cffi.libs")
