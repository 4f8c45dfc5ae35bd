"""A worker: screens one body after another, from its standard input, until that ends.

Each message, in either direction, is a line of JSON and then as many bytes as its `size` says.
"""

import json
import os
import signal
import sys
from typing import Any

from kvseal.gate.refusal import Refusal
from kvseal.gate.screening.engines import ROUTES
from kvseal.gate.screening.rules import Options
from kvseal.gate.screening.screened import screen


def answer(engine: str, path: str, options: dict[str, Any], size: int) -> None:
    route = ROUTES[engine].served[path]
    # JSON has no sets, and a body may have a million fields to look up.
    options |= {name: frozenset(one) for name, one in options.items() if isinstance(one, list)}
    try:
        head = vars(screen(route, sys.stdin.buffer.read(size), Options(**options))).copy()
        data = head.pop("before_salt")
    except Refusal as refusal:
        head, data = {"refusal": {**vars(refusal), "message": str(refusal)}}, b""
    sys.stdout.buffer.writelines([json.dumps({**head, "size": len(data)}).encode(), b"\n", data])
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    # Streams come first. And a signal to the gate's whole group must not cut its drain short.
    os.nice(5)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    while line := sys.stdin.buffer.readline():
        answer(**json.loads(line))
