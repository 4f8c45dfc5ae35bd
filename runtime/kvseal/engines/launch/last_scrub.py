"""How many blocks a pod zeroed as it stopped. The purge that follows a rollout counts them.

Each rank leaves its count in a file. If none is missing, the launcher puts the pod's in its
termination message, which outlasts the process.
"""

import os
import re
from collections import defaultdict
from pathlib import Path

REPORT, FOLDER = "KVSEAL_STOP_REPORT", "KVSEAL_LAST_SCRUBS"
WORDS = "kvseal: stopped, and zeroed {} blocks"


class LastScrub:
    """A rank's, made before it holds any state. `group` is its data-parallel rank."""

    def __init__(self, group: int) -> None:
        folder = os.environ.get(FOLDER)
        self._file = Path(folder, f"{group}-{os.getpid()}") if folder else None
        if self._file:
            self._file.touch()

    def done(self, blocks: int) -> None:
        if self._file:
            self._file.write_text(str(blocks))


def report() -> None:
    """Call it once the ranks have stopped. A group's ranks each have a part of the same blocks."""
    if not (target := os.environ.get(REPORT)):
        return
    groups = defaultdict(list)
    for file in Path(os.environ[FOLDER]).iterdir():
        if not (count := file.read_text()):
            return
        groups[file.name.partition("-")[0]].append(int(count))
    Path(target).write_text(WORDS.format(sum(map(max, groups.values()))))


def blocks_in(message: str) -> int | None:
    """None unless it is such a report."""
    found = re.fullmatch(WORDS.format("([0-9]{1,12})"), message)
    return int(found[1]) if found else None
