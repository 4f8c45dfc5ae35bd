"""Payloads, and the memory that holds them."""

import contextlib
import ctypes
import mmap
from typing import TYPE_CHECKING, Any, TypeAlias

from kvseal.core.envelope import Read
from kvseal.core.errors import ConfigError

if TYPE_CHECKING:
    from typing_extensions import Buffer as Buffer
else:
    # The standard library has it from Python 3.12.
    Buffer: TypeAlias = Any

# Past this much at once, malloc takes new pages, and small ones cost more than the cipher does.
HUGE_BYTES = 8 << 20
HUGE_PAGE_BYTES = 2 << 20
SHORT_REST_BYTES = 1 << 18
# The most that a batch's payloads share, and so the most that one of them keeps in memory.
SLAB_BYTES = 4 << 20
ALIGNMENT = 64


def allocate(size: int, count: int = 1) -> memoryview:
    """A new buffer, one of about `count` that will be held together."""
    if size < HUGE_PAGE_BYTES or size * count < HUGE_BYTES or not hasattr(mmap, "MADV_HUGEPAGE"):
        return memoryview(bytearray(size))
    # Linux aligns a mapping of whole huge pages. A short rest stays in small ones, to save memory.
    rest = size % HUGE_PAGE_BYTES
    pages = mmap.mmap(-1, size + -size % HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE, 0, size - rest if rest < SHORT_REST_BYTES else len(pages))
    return memoryview(pages)[:size]


class Staging:
    """Buffers for a batch of about `count` payloads. Small ones share huge pages."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._slab = memoryview(b"")

    def allocate(self, size: int) -> memoryview:
        if size >= HUGE_PAGE_BYTES or size * self._count < HUGE_BYTES:
            return allocate(size, self._count)
        if size > len(self._slab):
            self._slab = allocate(SLAB_BYTES, self._count)
        # Not a slice, whose `obj` would show its neighbours, even those that failed their tags.
        taken = (ctypes.c_ubyte * size).from_buffer(self._slab)
        self._slab = self._slab[size + -size % ALIGNMENT :]
        return memoryview(taken).cast("B")


def wipe(payload: memoryview) -> None:
    payload[:] = bytes(len(payload))


def reading(data: bytes) -> Read:
    """Like a file's `read`, but with no copy."""
    rest = memoryview(data)

    def read(count: int) -> memoryview:
        nonlocal rest
        piece, rest = rest[:count], rest[count:]
        return piece

    return read


def view_of(payload: Buffer) -> memoryview:
    try:
        return memoryview(payload)
    except (TypeError, ValueError):
        kind = type(payload).__name__
        raise ConfigError(
            f"a payload must be bytes or another buffer, not {kind}; for a tensor, use put_tensor"
        ) from None
