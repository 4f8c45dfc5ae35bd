"""Keeps xgrammar's warnings, which quote a grammar, out of the log.

Its C++ writes them to `std::cerr`, and has no setting for that. The stream is muted only while
xgrammar reads a grammar, so that other libraries can still say why they fail.
"""

import contextlib
import ctypes
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

from kvseal.engines.grammars.patches import XGRAMMAR

GOOD, FAILED = 0, 4  # of std::ios_base::iostate


class _Cerr:
    def __init__(self) -> None:
        library = ctypes.CDLL("libstdc++.so.6")
        table = ctypes.c_void_p.in_dll(library, "_ZSt4cerr")
        # Its state is in a virtual base. The C++ ABI keeps the offset three words before the table.
        before = (table.value or 0) - 3 * ctypes.sizeof(table)
        base = ctypes.addressof(table) + ctypes.c_ssize_t.from_address(before).value
        clear = library["_ZNSt9basic_iosIcSt11char_traitsIcEE5clearESt12_Ios_Iostate"]
        self._set_state = functools.partial(clear, ctypes.c_void_p(base))
        self._lock, self._muting = threading.Lock(), 0

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        with self._lock:
            self._muting += change
            self._set_state(FAILED if self._muting else GOOD)


@functools.cache
def install() -> None:
    from xgrammar import Grammar, GrammarCompiler

    XGRAMMAR.verify()
    muted: Callable[[Any], Any] = _Cerr().muted()
    for kind, prefix in ((Grammar, "from_"), (GrammarCompiler, "compile_")):
        for name in [name for name in vars(kind) if name.startswith(prefix)]:
            quiet = muted(getattr(kind, name))
            is_static = isinstance(inspect.getattr_static(kind, name), staticmethod)
            XGRAMMAR.replace(kind, name, staticmethod(quiet) if is_static else quiet)
