"""Runs in an engine's API process: the heartbeat that keeps the policy applied, and the self-test.

An idle core sleeps until it is spoken to. The heartbeat wakes it, and the status is the last
answer, so that a core in the middle of a long step delays nobody who asks.
"""

import asyncio
import logging
import threading
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kvseal.core.errors import ConfigError
from kvseal.core.pod import Pod
from kvseal.engines.api.store_state import StoreState
from kvseal.engines.contract import EngineControl, Failed
from kvseal.engines.launch import compiled, fatal, self_test
from kvseal.engines.launch.launcher import self_test_seconds
from kvseal.engines.launch.logs import Redaction
from kvseal.engines.launch.self_test import Core, Inconclusive
from kvseal.engines.launch.verification import FILES_SECONDS, Verification
from kvseal.state import metrics
from kvseal.state.report import Status

if TYPE_CHECKING:
    from kvseal.engines.launch.replica import Leader

log = logging.getLogger(__name__)

BEAT_SECONDS = 0.2
RETRY_SECONDS = 10
# A GPU may compile kernels for minutes at its first request, and a queue may be as long.
PATIENCE_SECONDS = 900


class Watch:
    def __init__(
        self,
        control: EngineControl,
        pod: Pod,
        verification: Verification,
        redaction: Redaction | None = None,
        *,
        store_unused: str | None = None,
        leader: "Leader | None" = None,
    ) -> None:
        """`redaction` is installed at the last moment before a request can be admitted.

        `store_unused` is why the model has no use for a store, if it has none. `leader` knows the
        other pods, if the replica has several.
        """
        self.pod = pod
        self._control = control
        self._verification = verification
        self._redaction = redaction
        self._leader = leader
        self._interval = self_test_seconds()
        self._store = StoreState(pod, store_unused)
        self._cores: list[Status] = []
        self._passed = False
        self._failure: str | None = None
        self._changed_files: list[str] = []
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._task = asyncio.get_running_loop().create_task(self._run())
        self._store.start()
        # A thread of its own, because a volume can hang.
        threading.Thread(target=self._watch_files, name="kvseal-files", daemon=True).start()

    @property
    def fault(self) -> str | None:
        return next(filter(None, [self._failure, *(core["fault"] for core in self._cores)]), None)

    def refusal(self) -> str | None:
        """Why the engine takes no request just now, if it takes none."""
        if self.fault:
            return f"the engine is out of service until it is restarted ({self.fault})"
        if self._leader and self._leader.lost:
            return self._leader.lost
        if not (self._passed and self._cores):
            return "the engine has not passed kvseal's self-test"
        try:
            self.pod.ring(), self.pod.policy()
        except ConfigError as error:
            return str(error)
        return None

    def status(self) -> dict[str, Any] | None:
        """None while there is no heartbeat."""
        if not (cores := self._cores):
            return None
        workers = self._leader.status() if self._leader else []
        policies = {core["policy"] for core in cores} | {node["policy"] for node in workers}
        return {
            "policy": policies.pop() if len(policies) == 1 else "",
            "staleCached": sum(core["staleCached"] for core in cores),
            "staleHeld": sum(core["staleHeld"] for core in cores),
            "staleHeldByTenant": _summed(core["staleHeldByTenant"] for core in cores),
            "blocksPurged": sum(core["blocksPurged"] for core in cores),
            "blocksPurgedByTenant": _summed(core["blocksPurgedByTenant"] for core in cores),
            "changedFiles": self._changed_files,
            "store": self._store.state,
            "fault": self.fault,
            **({"workers": workers} if workers else {}),
        }

    async def _run(self) -> None:
        try:
            if self._leader:
                self._leader.announce("loaded")
                while not self._leader.all_verified:
                    await asyncio.sleep(BEAT_SECONDS)
            cores = await self_test.attach(self._control)
            if not any(core.has_prefix_cache for core in cores):
                self._store.leave_unused("the engine turned prefix caching off as the model loaded")
            await asyncio.gather(self._beat(), self._test_on_schedule(cores))
        except Exception as error:
            self._passed, self._cores = False, []
            # A core that is stopping or dead fails every call, and the engine then stops by itself.
            if not self._control.is_stopping(error):
                fatal.interrupt(error)

    async def _beat(self) -> None:
        while True:
            self._cores = await self._control.ask("tick")
            metrics.FAULT.set(self.fault is not None)
            await asyncio.sleep(BEAT_SECONDS)

    async def _test_on_schedule(self, cores: Sequence[Core]) -> None:
        while not self.fault:
            result = await self._test(cores)
            metrics.SELF_TESTS.labels(result).inc()
            again = self._interval if result == "passed" else RETRY_SECONDS
            await asyncio.sleep(min(again, self._interval))

    async def _test(self, cores: Sequence[Core]) -> str:
        started = time.monotonic()
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                for core in cores:
                    await self_test.run(self._control, self.pod, core)
        except Failed as error:
            self._failure = f"self-test: {error}"
            log.error("the self-test failed, and the engine is out of service: %s", error)
            return "failed"
        except Exception as error:
            # An engine that has passed may turn a request away when it is full.
            excused = self._passed or isinstance(error, Inconclusive | TimeoutError)
            if not excused or self._control.is_stopping(error):
                raise
            why = error if isinstance(error, Inconclusive) else type(error).__name__
            log.warning("the self-test was inconclusive, and will be run again: %s", why)
            return "inconclusive"
        if self._redaction:
            self._redaction.install()
        await asyncio.to_thread(compiled.keep)
        self._passed = True
        if self._leader:
            self._leader.announce("serving")
        metrics.SELF_TEST_PASSED.set_to_current_time()
        log.info("the self-test passed in %.1f s", time.monotonic() - started)
        return "passed"

    def _watch_files(self) -> None:
        while True:
            time.sleep(FILES_SECONDS)
            changed = self._verification.changed_files()
            if changed and changed != self._changed_files:
                log.warning("changed since they were verified: %s", ", ".join(changed))
            self._changed_files = changed


def _summed(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    return dict(sum(map(Counter, counts), Counter[str]()))
