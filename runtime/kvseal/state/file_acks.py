"""Acks for the ranks of one pod: a mapped file, which costs no message and no collective."""

import itertools
import mmap
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kvseal.core.errors import KvsealError
from kvseal.state.acks import Count
from kvseal.state.plan import Finding

PATIENCE_SECONDS = 120
WORD = 8
FIELDS = len(Finding._fields)
# A rank's part begins with its last step, its counts and the step of its last finding. A slot for
# each step in flight follows.
STEP, FOUND_IN, HEADER = 0, 1 + len(Count), 2 + len(Count)
# The supervisor's part has the last step that it has judged, and the last with a violation.
VERDICT_WORDS, VIOLATED_IN = 2, 1


class FileAcks:
    """`depth` is more steps than can be in flight, and `findings` the most in one step."""

    def __init__(self, ranks: int, depth: int, findings: int, path: str | None = None) -> None:
        if path is None:
            descriptor, path = tempfile.mkstemp(prefix="kvseal-acks-")
            os.close(descriptor)
        self._path, self._shape = path, (ranks, depth, findings)
        size = HEADER + depth * (1 + findings * FIELDS)
        with Path(path).open("r+b") as file:
            # Or a full disk would end the process at its first finding.
            os.posix_fallocate(file.fileno(), 0, (ranks * size + VERDICT_WORDS) * WORD)
            words = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        by_rank = [words[at * size : (at + 1) * size] for at in range(ranks)]
        self._verdicts = words[ranks * size :]
        self._parts = [_Part(own, depth, by_rank, self._verdicts) for own in by_rank]

    def __reduce__(self) -> tuple[Any, ...]:
        return FileAcks, (*self._shape, self._path)

    def sender(self, rank: int) -> "_Part":
        # An engine may count its ranks across all its data-parallel groups.
        return self._parts[rank % len(self._parts)]

    def joined(self) -> None:
        Path(self._path).unlink()

    def collect(self, step: int) -> list[Finding]:
        findings: list[Finding] = []
        for part in self._parts:
            words = part.words
            # A rank posts before it computes, so by the time of the output there is seldom a wait.
            if words[STEP] < step and not _reaches(words, step, pause=0.0001):
                rank = self._parts.index(part)
                raise KvsealError(f"rank {rank} did not confirm that it had checked step {step}")
            if words[FOUND_IN] >= step:
                at = part.slot_of(step)
                for start in range(at + 1, at + 1 + words[at] * FIELDS, FIELDS):
                    findings.append(Finding(*words[start : start + FIELDS]))
        return findings

    def judge(self, step: int, *, violated: bool) -> None:
        if violated:
            self._verdicts[VIOLATED_IN] = step
        self._verdicts[STEP] = step

    def counts(self, what: Count) -> list[int]:
        return [part.words[what] for part in self._parts]


def _reaches(words: memoryview, step: int, pause: float = 0.002) -> bool:
    """Wait for a rank, or the supervisor, to be done with a step."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while words[STEP] < step:
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
    return True


class _Part:
    """The words that one rank writes."""

    def __init__(
        self, words: memoryview, depth: int, by_rank: Sequence[memoryview], verdicts: memoryview
    ) -> None:
        self.words, self.depth = words, depth
        self._by_rank, self._verdicts = by_rank, verdicts
        self._slot = (len(words) - HEADER) // depth

    def slot_of(self, step: int) -> int:
        return HEADER + step % self.depth * self._slot

    def post(self, step: int, findings: Sequence[Finding]) -> None:
        words, at = self.words, self.slot_of(step)
        words[at] = len(findings)
        for offset, number in enumerate(itertools.chain(*findings), at + 1):
            words[offset] = number
        if findings:
            words[FOUND_IN] = step
        words[STEP] = step

    def count(self, what: Count) -> None:
        self.words[what] += 1

    def is_sound(self, step: int) -> bool:
        settled = max(step - self.depth, 0)  # a violation up to here has been contained
        if not all(words is self.words or _reaches(words, step) for words in self._by_rank):
            return False
        has_findings = any(words[FOUND_IN] > settled for words in self._by_rank)
        if has_findings and not _reaches(self._verdicts, step):
            return False
        return self._verdicts[VIOLATED_IN] <= settled
