"""The check, at each rank's start, that the engine holds no state that kvseal does not know of.

It is what keeps a buffer that a later release adds from holding one tenant's KV for the next.
"""

import contextlib
import fnmatch
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import cast

import torch

from kvseal.core.errors import ConfigError

# Ids, lengths, addresses and masks. KV is in floats, or in bytes if it is quantized.
BOOKKEEPING = {torch.bool, torch.int16, torch.int32, torch.int64, torch.uint32, torch.uint64}
# Enough to find a tensor in a list in an object that another holds.
DEPTH = 4
# A longer list or dict is of tokens or blocks, and its items are all alike.
MOST_ITEMS = 1024


def account_for(
    holders: Mapping[str, object],
    zeroed: Iterable[torch.Tensor],
    reviewed: Mapping[str, str],
    *,
    all_state: bool = False,
) -> None:
    """Raise ConfigError, naming it, for a tensor of the holders' that could keep state unseen.

    Each must share its memory with one that is `zeroed`, be a weight or bookkeeping, or be under
    a name that is `reviewed`. Those are patterns such as `runner.*_config`, each with the reason
    why it carries nothing from one step to the next. With `all_state`, none passes as bookkeeping.
    """
    known = set(map(_memory, zeroed))
    seen = set(map(id, holders.values()))
    parts = [part for name, holder in holders.items() for part in _parts(name, holder)]
    others = []
    for path, value in parts:
        if not any(fnmatch.fnmatchcase(path, pattern) for pattern in reviewed):
            others.append((path, value))
            continue
        # The same objects and memory under another name are reviewed too.
        is_module = issubclass(type(value), torch.nn.Module)
        inner = list(cast(torch.nn.Module, value).modules()) if is_module else [value]
        found = _tensors([(path, one) for one in inner], set(map(id, holders.values())))
        known.update(_memory(tensor) for _, tensor in found)
        seen.update(map(id, inner))
    for path, tensor in _tensors(others, seen):
        is_bookkeeping = tensor.dtype in BOOKKEEPING and not all_state
        if not is_bookkeeping and _memory(tensor) not in known:
            raise ConfigError(
                f"the engine is refused: it holds {path}, a tensor of {list(tensor.shape)} that is "
                "in no pool and that kvseal does not know to be harmless"
            )


def _tensors(roots: list[tuple[str, object]], seen: set[int]) -> Iterator[tuple[str, torch.Tensor]]:
    """Breadth first, so that each tensor goes by its shortest name."""
    queue = deque((path, value, DEPTH) for path, value in roots)
    while queue:
        path, value, depth = queue.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if type(value) in weakref.ProxyTypes:
            continue  # what holds it for good is walked, and a dead one raises at any touch
        if not isinstance(value, torch.Tensor):
            queue += ((*part, depth - 1) for part in (_parts(path, value) if depth else ()))
        elif _could_be_state(value):
            yield path, value


def _could_be_state(tensor: torch.Tensor) -> bool:
    is_weight = isinstance(tensor, torch.nn.Parameter)
    has_memory = _memory(tensor)[0].type != "meta"  # the compiler's fake tensors have none either
    return tensor.numel() > 1 and has_memory and not is_weight


def _parts(path: str, value: object) -> list[tuple[str, object]]:
    if isinstance(value, type | ModuleType | str | bytes):
        return []
    if isinstance(value, dict):
        items = enumerate(list(value.items())[:MOST_ITEMS])
        return [(f"{path}[{key if isinstance(key, str) else n}]", v) for n, (key, v) in items]
    if isinstance(value, list | tuple | deque):
        return [(f"{path}[{n}]", item) for n, item in enumerate(list(value)[:MOST_ITEMS])]
    fields: dict[str, object] = {}
    # Not by `getattr`, which could run the engine's code.
    with contextlib.suppress(AttributeError):
        fields |= object.__getattribute__(value, "__dict__")
    for kind in type(value).__mro__:
        for name in vars(kind).get("__slots__", ()):
            with contextlib.suppress(AttributeError):
                fields.setdefault(name, object.__getattribute__(value, name))
    return [(f"{path}.{name}", item) for name, item in fields.items()]


def _memory(tensor: torch.Tensor) -> tuple[torch.device, int]:
    try:
        storage = tensor.untyped_storage()
        return storage.device, 0 if storage.device.type == "meta" else storage.data_ptr()
    except RuntimeError:
        # A sparse tensor, or one that wraps others, shares memory with nothing that is known.
        return tensor.device, id(tensor)
