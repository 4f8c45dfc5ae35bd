"""Which files of a model folder enter which hash.

A file counts unless it is known to be inert, so a format that an engine learns later is covered.
"""

import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from kvseal.core.errors import FingerprintError

MAX_FILES = 100_000
# Left by file systems, Python and archivers. Hidden names are skipped too: .git, .cache, ..data.
LITTER = {"lost+found", "__pycache__", "__MACOSX", "Thumbs.db", "desktop.ini"}
INERT = re.compile(
    # For people to read.
    r"(.*/)?(readme|licen[cs]e|notice|copying|use_policy)([-_][^./]*)?(\.txt)?"
    r"|.*\.(md|rst|pdf|html|ipynb|png|jpe?g|gif|svg|webp|mp4)"
    # Training logs, and weights for frameworks that no supported engine runs.
    r"|(.*/)?events\.out\.tfevents\.[0-9][^/]*(?<!\.py)(?<!\.bin)(?<!\.pt)(?<!\.safetensors)"
    r"|.*\.(onnx|onnx_data|onnx\.data|tflite|ot|mlmodel)"
    r"|.*\.(h5|msgpack)(\.index\.json)?"
    r"|.*\.(mlpackage|mlmodelc)/.*",
    re.IGNORECASE | re.DOTALL,
)
TOKENIZER = re.compile(
    r"(.*/)?("
    r"(tokeniz|vocab|merges|chat_template|special_tokens_map|added_tokens|tekken)[^/]*"
    r"|[^/]*\.(model|tiktoken|spm|jinja)"
    r"|[^/]*processor_config\.json"
    r")",
    re.DOTALL,
)
WEIGHTS = re.compile(r"(?!(.*/)?training_args\.bin).*\.(safetensors|gguf|bin|pt|pth)")


def matters(relative_path: str) -> bool:
    """Whether a file, named with forward slashes from the model's folder, enters either hash."""
    return not any(map(_skipped, relative_path.split("/"))) and not INERT.fullmatch(relative_path)


def is_tokenizer(relative_path: str) -> bool:
    return bool(TOKENIZER.fullmatch(relative_path))


def is_weights(relative_path: str) -> bool:
    return bool(WEIGHTS.fullmatch(relative_path)) and not is_tokenizer(relative_path)


def sizes(folder: Path) -> dict[str, int]:
    """The size of each file that matters. Links are followed, as an engine would follow them."""
    found = {}
    for count, (name, size) in enumerate(_walk(folder, "", ())):
        if count >= MAX_FILES:
            raise FingerprintError(
                f"{folder} holds over {MAX_FILES} files; name the model's folder"
            )
        if size is not None:
            found[name] = size
    return found


def _skipped(name: str) -> bool:
    return not name or name.startswith(".") or name in LITTER


def _walk(
    folder: Path, prefix: str, ancestors: tuple[os.stat_result, ...]
) -> Iterator[tuple[str, int | None]]:
    """Every name that is looked at, with a size if it is a file that matters."""
    try:
        here = folder.stat()
        children = sorted(child for child in folder.iterdir() if not _skipped(child.name))
    except OSError as error:
        raise FingerprintError(f"cannot list {folder}: {error.strerror}") from None
    if any(os.path.samestat(here, ancestor) for ancestor in ancestors):
        raise FingerprintError(f"{folder} is a link to a folder that contains it")
    for child in children:
        name = prefix + child.name
        if os.path.isdir(child):  # noqa: PTH112 (Path.is_dir can raise)
            yield name, None
            yield from _walk(child, f"{name}/", (*ancestors, here))
        else:
            yield name, _size(child, name) if matters(name) else None


def _size(path: Path, name: str) -> int:
    # sha256sum escapes these, and a line break would let one name pose as two lines.
    if re.search(r"[\\\r\n]", name):
        raise FingerprintError(f"{name!r} has a backslash or a line break in its name; rename it")
    try:
        status = path.stat()
    except OSError as error:
        raise FingerprintError(f"cannot read {path}: {error.strerror}") from None
    if not stat.S_ISREG(status.st_mode):
        raise FingerprintError(f"{path} is not a regular file")
    return status.st_size
