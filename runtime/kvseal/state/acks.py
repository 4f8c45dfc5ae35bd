"""Where every rank tells the scheduler that it has carried out a step's orders, and what it found.

An engine returns the output of one rank alone, and a violation may be on any. All ranks are in one
pod, so they share a mapped file, which costs no message and no collective.
"""

import itertools
import mmap
import os
import tempfile
import time
from collections.abc import Sequence
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple, Self

from kvseal.core.errors import KvsealError
from kvseal.state.plan import Finding

PATIENCE_SECONDS = 120
WORD = 8
FIELDS = len(Finding._fields)


class Count(IntEnum):
    SAVES = 1
    CHECKS = 2
    AUDITS = 3
    FAILED_AUDITS = 4
    WITNESSED = 5
    """Steps in which a block of the self-test's held data before it was zeroed."""


# A rank's part begins with its last step and its counts. A slot for each step in flight follows.
STEP, HEADER = 0, 1 + len(Count)


class Shape(NamedTuple):
    ranks: int
    steps: int
    """More than can be in flight."""
    findings: int
    """The most in one step."""


class Board:
    def __init__(self, path: str, shape: Shape) -> None:
        self.path, self.shape = path, shape
        self._slot = 1 + shape.findings * FIELDS
        size = HEADER + shape.steps * self._slot
        with Path(path).open("r+b") as file:
            # Or a full disk would end the process at its first finding.
            os.posix_fallocate(file.fileno(), 0, shape.ranks * size * WORD)
            words = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        self._ranks = [words[rank * size : (rank + 1) * size] for rank in range(shape.ranks)]

    @classmethod
    def create(cls, shape: Shape) -> Self:
        """The caller deletes the file once the ranks have opened it."""
        descriptor, path = tempfile.mkstemp(prefix="kvseal-board-")
        os.close(descriptor)
        return cls(path, shape)

    # On a rank

    def post(self, rank: int, step: int, findings: Sequence[Finding]) -> None:
        words, at = self._ranks[rank], self._slot_of(step)
        words[at] = len(findings)
        for offset, number in enumerate(itertools.chain(*findings), at + 1):
            words[offset] = number
        words[STEP] = step

    def count(self, rank: int, what: Count) -> None:
        self._ranks[rank][what] += 1

    # In the scheduler

    def collect(self, step: int) -> list[Finding]:
        """A rank posts before it computes, so by the time of the output there is seldom a wait."""
        findings: list[Finding] = []
        at = self._slot_of(step)
        for rank, words in enumerate(self._ranks):
            if words[STEP] < step:
                self._wait(rank, step)
            for start in range(at + 1, at + 1 + words[at] * FIELDS, FIELDS):
                findings.append(Finding(*words[start : start + FIELDS]))
        return findings

    def counts(self, what: Count) -> list[int]:
        return [words[what] for words in self._ranks]

    def _slot_of(self, step: int) -> int:
        return HEADER + step % self.shape.steps * self._slot

    def _wait(self, rank: int, step: int) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self._ranks[rank][STEP] < step:
            if time.monotonic() > deadline:
                raise KvsealError(f"rank {rank} did not confirm that it had checked step {step}")
            time.sleep(0.0001)
