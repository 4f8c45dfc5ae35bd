"""The host's copies of SGLang's small tensors of slots, since each read of a device is a wait.

A mirror is kept on its tensor's storage, so every view has it, and it ends when the memory does.
It is never trusted: the device's check fails a request on a slot that is not its own.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode

Mirror = NDArray[np.int32]
LABEL, UNKNOWN = "kvseal_mirror", -1


def get(slots: Tensor) -> Mirror | None:
    if (whole := getattr(slots.untyped_storage(), LABEL, None)) is None:
        return None
    strides = [stride * whole.itemsize for stride in slots.stride()]
    return np.ndarray(slots.shape, np.int32, whole[int(slots.storage_offset()) :], 0, strides)


def put(slots: Tensor, values: ArrayLike) -> None:
    if not hasattr(storage := slots.untyped_storage(), LABEL):
        setattr(storage, LABEL, np.full(storage.nbytes() // slots.itemsize, UNKNOWN, np.int32))
    if (mirror := get(slots)) is not None:
        mirror[...] = values


def known(slots: Tensor, size: int = 1) -> list[int] | None:
    """The pages of `size` slots that these are in, if that takes no read."""
    if (mirror := get(slots)) is None:
        return None
    pages: list[int] = (mirror.ravel()[::size] // size).tolist()
    return None if UNKNOWN in pages else pages


def pages_of(slots: Tensor, size: int = 1) -> list[int]:
    """The same, with one read if need be. The tensor must not be changed unseen afterwards."""
    if (pages := known(slots, size)) is None:
        put(slots, slots_in(pages := read(slots, size), size, slots.numel()))
    return pages


def read(slots: Tensor, size: int) -> list[int]:
    return [slot // size for slot in slots.view(-1)[::size].tolist()]


def slots_in(pages: list[int], size: int, count: int) -> Mirror:
    """The first so many of them."""
    heads = np.array(pages, dtype=np.int32) * size
    return np.add.outer(heads, np.arange(size, dtype=np.int32)).ravel()[:count]


class Following(TorchFunctionMode):
    """Within it, each copy that SGLang makes of a mirrored tensor gets a mirror too.

    `source` is in the place of `get`, for a caller that knows more tensors.
    """

    def __init__(self, source: Callable[[Tensor], Mirror | None] = get) -> None:
        super().__init__()
        self._source = source

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self:
            return function(*args, **kwargs)

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = call(*args, **kwargs or {})
        if not args:
            return result
        if call is Tensor.clone or (call is Tensor.to and result is not args[0]):
            if (mirror := self._source(args[0])) is not None:
                put(result, mirror)
        elif call is torch.cat and result.dim() == 1:
            parts = [one for one in map(self._source, args[0]) if one is not None]
            if len(parts) == len(args[0]):
                put(result, np.concatenate(parts))
        elif call is Tensor.new_full and get(args[0]) is not None:
            put(result, UNKNOWN)
        elif call is Tensor.__setitem__ and get(args[0]) is not None:
            self._assign(*args)
        return result

    def _assign(self, target: Tensor, index: Any, value: Any) -> None:
        parts = index if isinstance(index, tuple) else [index]
        if not all(isinstance(part, int | slice) for part in parts):
            return put(target, UNKNOWN)
        mirror = self._source(value) if isinstance(value, Tensor) else None
        return put(target[index], UNKNOWN if mirror is None else mirror)
