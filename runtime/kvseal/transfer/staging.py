"""Host memory that holds blocks in the clear, on their way to or from the store."""

import threading
from collections import Counter, deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from kvseal.state.salts import Holder
from kvseal.state.scrubber import Scrubber
from kvseal.state.snapshot import NOTHING_ALLOWED, ORDERED, PolicySnapshot
from kvseal.transfer.store import Bytes


class PagedStaging:
    """Staging in an engine's own pool of pages, which is `by_page` as bytes. Thread-safe.

    A page stays for as long as its request waits, so a purge must know whose each is.
    """

    def __init__(self, by_page: torch.Tensor) -> None:
        self.by_page = by_page
        self._scrubber = Scrubber([by_page], len(by_page))
        # No step or store holds this thread up.
        self._thread = ThreadPoolExecutor(1, "kvseal-staging")
        self._lock = threading.Lock()
        self._zeroing: deque[tuple[set[int], Future[None]]] = deque()
        self._in_use: set[int] = set()
        self._stale: set[int] = set()
        self._loaded_for: dict[int, Holder] = {}
        self._snapshot = NOTHING_ALLOWED

    def take(self, pages: list[int]) -> None:
        """Note that the engine has allocated these, and wait until they are zero."""
        with self._lock:
            self._retire(set(pages))
            self._in_use.update(pages)
            for page in pages:
                self._loaded_for.pop(page, None)

    def give_back(self, pages: list[int]) -> None:
        with self._lock:
            self._zeroing.append((set(pages), self._thread.submit(self._scrubber.zero, pages)))

    def targets(self, pages: Iterable[int]) -> list[Bytes]:
        return [self.by_page[page].numpy() for page in pages]

    def gather(self, pages: list[int]) -> Bytes:
        """A copy of these pages, a row for each."""
        rows = np.empty((len(pages), *self.by_page.shape[1:]), np.uint8)
        return np.stack(self.targets(pages), out=rows).reshape(len(pages), -1)

    def note_load(self, pages: Iterable[int], holder: Holder) -> None:
        with self._lock:
            self._loaded_for.update(dict.fromkeys(pages, holder))

    def follow(self, snapshot: PolicySnapshot) -> None:
        """If the policy or the key has changed, mark what is here: a purge may be waiting."""
        with self._lock:
            before, self._snapshot = self._snapshot, snapshot
            if not snapshot.same_as(before) and _rules(snapshot) != _rules(before):
                self._stale = set(self._in_use)

    def stale(self) -> int:
        """How many marked pages are left, less those known to be of no concern to a purge."""
        with self._lock:
            self._retire(set())
            holders = Counter(map(self._loaded_for.get, self._stale)).items()
            return sum(n for one, n in holders if not one or self._snapshot.bar(one) in ORDERED)

    def zero_all(self) -> None:
        self._scrubber.zero_all()

    def _retire(self, needed: set[int]) -> None:
        """Take note of the pages that have been zeroed, and wait for those that are needed."""
        while self._zeroing and (self._zeroing[0][1].done() or needed & self._in_use):
            pages, zeroed = self._zeroing.popleft()
            zeroed.result()
            self._in_use -= pages
            self._stale -= pages


def _rules(snapshot: PolicySnapshot) -> object:
    return snapshot.policy, snapshot.ring and snapshot.ring.identity
