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


def zeroed() -> int | None:
    """The pod's count, or None if a rank has not zeroed. A group's ranks share their blocks."""
    groups, folder = defaultdict(list), os.environ.get(FOLDER)
    for file in Path(folder).iterdir() if folder else ():
        if not (count := file.read_text()):
            return None
        groups[file.name.partition("-")[0]].append(int(count))
    return sum(map(max, groups.values()))


def report() -> None:
    """Call it once the ranks have stopped."""
    if (target := os.environ.get(REPORT)) and (blocks := zeroed()) is not None:
        Path(target).write_text(WORDS.format(blocks))


def blocks_in(message: str) -> int | None:
    """None unless it is such a report."""
    found = re.fullmatch(WORDS.format("([0-9]{1,12})"), message)
    return int(found[1]) if found else None
