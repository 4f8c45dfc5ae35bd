"""Whether the store answers, for the pod's status. It is asked even while no request comes."""

import logging
import threading
import time
from typing import NotRequired, TypedDict

from kvseal.core.pod import Pod
from kvseal.store import health
from kvseal.store.backend import Backend
from kvseal.store.connect import connect

# Longer than a server that timed out is left alone, so that each check really asks it.
CHECK_SECONDS = 10

log = logging.getLogger(__name__)


class State(TypedDict):
    answered: bool
    """Whether it has ever answered this engine."""
    error: str | None
    """Why it is not answering, if it is not."""
    unused: NotRequired[str]
    """Why this model can have no hit from it. It is then never asked."""


class StoreState:
    def __init__(self, pod: Pod, unused: str | None = None) -> None:
        self.state: State | None = None
        """None with no store, and until the first check has ended."""
        self._pod, self._unused = pod, unused
        self._last_failed = False

    def start(self) -> None:
        if not (url := self._pod.store_url):
            return
        if self._unused:
            log.warning("the store is left unused: %s", self._unused)
            self.state = State(answered=False, error=None, unused=self._unused)
        else:
            threading.Thread(target=self._run, args=[url], name="kvseal-store", daemon=True).start()

    def check(self, backend: Backend) -> None:
        """Ask once. A store that was answering may miss one check, as it does in a failover."""
        error, before = health.fault(backend, self._pod.store_prefix), self.state
        answered = error is None or bool(before and before["answered"])
        excused = answered and not self._last_failed
        self._last_failed = error is not None
        self.state = State(answered=answered, error=None if excused else error)
        if self.state["error"] != (before and before["error"]):
            log.warning("the store %s", f"does not answer: {error}" if error else "answers again")

    def _run(self, url: str) -> None:
        backend = connect(url)
        while True:
            self.check(backend)
            time.sleep(CHECK_SECONDS)
