"""Writable places for what an engine compiles as it starts, since its image is read-only."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

BYTECODE = ".cache/kvseal/bytecode"
# Always the same place: FlashInfer rebuilds what it has compiled if that path changes.
MIRROR = ".cache/kvseal/mirror"
CUBINS = "flashinfer_cubin"


def cache_bytecode(package: str) -> None:
    """If the image has no bytecode, let one process compile it for all that follow.

    Python then passes over all bytecode that the image does have, so this is not always done.
    """
    source = _source_of(package)
    if source is None or sys.pycache_prefix or os.access(source.parent, os.W_OK):
        return
    has_bytecode = Path(importlib.util.cache_from_source(str(source))).exists()
    if not has_bytecode and os.access(Path.home(), os.W_OK):
        sys.pycache_prefix = os.environ["PYTHONPYCACHEPREFIX"] = str(Path.home() / BYTECODE)


def mirror_cubins() -> None:
    """Put a writable mirror of FlashInfer's package of kernels first on the path.

    FlashInfer makes links and locks in that package. Its variable for another folder is ignored by
    some releases, and makes the others download every kernel again.
    """
    source = _source_of(CUBINS)
    if source is None or os.access(source.parent, os.W_OK) or not os.access(Path.home(), os.W_OK):
        return
    shutil.rmtree(scratch := Path.home() / MIRROR, ignore_errors=True)
    scratch.mkdir(parents=True)
    for folder, _, files in os.walk(source.parent):
        (mirror := scratch / CUBINS / Path(folder).relative_to(source.parent)).mkdir()
        for file in map(Path(folder).joinpath, files):
            if file.suffix == ".py":  # it finds its kernels by its own path
                shutil.copy2(file, mirror / file.name)
            elif file.suffix != ".lock":
                (mirror / file.name).symlink_to(file)
    sys.path.insert(0, str(scratch))
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(scratch), os.getenv("PYTHONPATH")])
    )


def _source_of(package: str) -> Path | None:
    spec = importlib.util.find_spec(package)
    return Path(spec.origin) if spec and spec.origin else None
