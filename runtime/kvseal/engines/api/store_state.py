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
    """Why this model can have no hit from it. It is then no longer asked."""


class StoreState:
    def __init__(self, pod: Pod, unused: str | None = None) -> None:
        self._pod = pod
        self._checked: State | None = None
        self._unused: State | None = None
        self._last_failed = False
        if unused:
            self.leave_unused(unused)

    @property
    def state(self) -> State | None:
        """None with no store, and until the first check has ended."""
        return self._unused or self._checked

    def leave_unused(self, why: str) -> None:
        if self._pod.store_url and not self._unused:
            log.warning("the store is left unused: %s", why)
            self._unused = State(answered=False, error=None, unused=why)

    def start(self) -> None:
        if (url := self._pod.store_url) and not self._unused:
            threading.Thread(target=self._run, args=[url], name="kvseal-store", daemon=True).start()

    def check(self, backend: Backend) -> None:
        """Ask once. A store that was answering may miss one check, as it does in a failover."""
        error, before = health.fault(backend, self._pod.store_prefix), self._checked
        answered = error is None or bool(before and before["answered"])
        excused = answered and not self._last_failed
        self._last_failed = error is not None
        self._checked = State(answered=answered, error=None if excused else error)
        if self._checked["error"] != (before and before["error"]):
            log.warning("the store %s", f"does not answer: {error}" if error else "answers again")

    def _run(self, url: str) -> None:
        backend = connect(url)
        while not self._unused:
            self.check(backend)
            time.sleep(CHECK_SECONDS)
