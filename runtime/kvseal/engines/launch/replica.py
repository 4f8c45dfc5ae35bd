"""How the pods of one replica meet, report to their leader, and stop together.

The leader keeps a `TCPStore`. Each worker writes its `Report` there, and reads the leader's stage:

    meeting    no engine starts until every pod is there, and is of the same revision
    loading    the engines load, and each pod hashes its own files
    loaded     each pod sees that its files did not change meanwhile
    serving    every rank has passed the self-test

A pod that misses another stops. Each is started again, and they meet afresh.
"""

import atexit
import contextlib
import functools
import hashlib
import json
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from datetime import timedelta
from typing import Any, Literal, TypedDict

from torch.distributed import DistError, TCPStore  # type: ignore[attr-defined]

from kvseal.core.errors import ConfigError, KvsealError
from kvseal.core.pod import Pod
from kvseal.engines.contract import FileAcks, RankAcks, TcpAcks
from kvseal.engines.launch import adapters, counters, draft, fatal, keyrings, last_scrub, nodes
from kvseal.engines.launch.launcher import Start
from kvseal.engines.launch.nodes import Nodes
from kvseal.engines.launch.verification import FILES_SECONDS, Verification

log = logging.getLogger(__name__)

BEAT_SECONDS = 0.2
COUNTERS_BEATS = 5
RETRY_SECONDS = 1
CLOSE_SECONDS = 5
SILENCE_SECONDS = 30
# For the last scrub. A rank that waits for a lost one may never hear that it should stop.
STOP_SECONDS = 45
STAGE = "stage"
Facts = Callable[[], dict[str, Any]]
Stage = Literal["meeting", "loading", "loaded", "serving"]


class Report(TypedDict):
    run: str
    """New at each start of its process."""
    beat: int
    name: str
    facts: dict[str, Any]
    verified: bool
    policy: str
    currentKey: str
    keys: list[str]
    changedFiles: list[str]
    counters: str
    """A digest of what it has last written under its other key."""
    stopped: bool


def meet(start: Start, address_variable: str) -> "Leader | Worker | None":
    """Wait for the replica's other pods, if it has any, and tell the engine where they are.

    Import the engine first, since it sets variables that torch reads as it loads.
    """
    if not (given := nodes.from_env()):
        return None
    facts = functools.partial(facts_of, start.pod, start.engine_args)
    own = (
        Worker(given, facts, start.pod, start.verification) if given.rank else Leader(given, facts)
    )
    os.environ[nodes.LEADER], os.environ[address_variable] = own.nodes.leader, own.address
    return own


def acks(ranks: int, depth: int, findings: int) -> RankAcks:
    """The supervisor's end, of the kind that reaches all of this replica's ranks."""
    several = nodes.from_env()
    return TcpAcks(ranks, depth, several.store) if several else FileAcks(ranks, depth, findings)


def facts_of(pod: Pod, engine_args: Sequence[str]) -> dict[str, Any]:
    """What all of a replica's pods must have alike. Each verifies its files against its own."""
    return {
        **asdict(pod.provenance),
        "adapters": adapters.stamped(),
        "draft": draft.stamped(),
        "store": [bool(pod.store_url), pod.store_prefix],
        "keyring": keyrings.name_of(pod.ring()),
        "engine arguments": _digest(json.dumps(list(engine_args)).encode()),
        "number of nodes": os.environ.get(nodes.COUNT),
    }


def stop(error: Exception | None) -> None:
    """End this pod's engine, since its replica cannot go on."""
    fatal.leave_within(STOP_SECONDS)
    fatal.interrupt(error)


class Leader:
    """Making one waits for every worker. `address` is then this pod's."""

    def __init__(
        self,
        given: Nodes,
        facts: Facts,
        on_loss: Callable[[Exception], None] = stop,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        listener = _listen(given)
        self.address: str = listener.getsockname()[0]
        self.nodes = replace(given, leader=self.address)
        self._store = TCPStore(
            *self.nodes.store, is_master=True, master_listen_fd=listener.detach()
        )
        self._keys = [_key(rank) for rank in range(1, given.count)]
        self._on_loss, self._clock = on_loss, clock
        self.lost: str | None = None
        self.reports = self._meet(facts)
        self._runs = [report["run"] for report in self.reports]
        self.announce("loading")
        self._stopped = threading.Event()
        self.close = _keep_running(self._watch, self._stopped)

    def announce(self, stage: Stage) -> None:
        self._store.set(STAGE, json.dumps([stage, self._runs]))

    @property
    def all_verified(self) -> bool:
        return all(report["verified"] for report in self.reports)

    def status(self) -> list[dict[str, Any]]:
        """What each worker has mounted. A lost one is taken to follow no policy."""
        shown = ("name", "policy", "currentKey", "keys", "changedFiles")
        unknown = {"policy": ""} if self.lost else {}
        return [{k: v for k, v in one.items() if k in shown} | unknown for one in self.reports]

    def _read(self) -> list[Any]:
        # A key that a worker has not written is made here, or the read would wait for it.
        return [json.loads(self._store.compare_set(key, "", "null")) for key in self._keys]

    def _meet(self, facts: Facts) -> list[Report]:
        self._runs = []
        self.announce("meeting")
        said = None
        while True:
            reports = self._read()
            absent = [at for at, one in enumerate(reports, 1) if not one or one["stopped"]]
            for rank, report in enumerate(reports, 1):
                if rank not in absent:
                    _require_alike(rank, report, facts())
            if not absent:
                return reports
            if absent != said:
                log.info("waiting for the nodes %s of this replica", said := absent)
            time.sleep(BEAT_SECONDS)

    def _watch(self) -> None:
        heard, copied = [self._clock()] * len(self._keys), [""] * len(self._keys)
        try:
            while not self._stopped.wait(BEAT_SECONDS):
                now, reports = self._clock(), self._read()
                for at, (before, report) in enumerate(zip(self.reports, reports, strict=True)):
                    heard[at] = now if report["beat"] != before["beat"] else heard[at]
                    _require_alive(at + 1, before, report, silence=now - heard[at])
                    if report["counters"] != copied[at]:
                        counters.adopt(at + 1, self._store.get(f"{self._keys[at]}/counters"))
                        copied[at] = report["counters"]
                self.reports = reports
        except Exception as error:
            self.lost = str(error)
            self._on_loss(error)


class Worker:
    """Making one waits for the leader, and for the other workers. `address` is then this pod's."""

    def __init__(
        self,
        given: Nodes,
        facts: Facts,
        pod: Pod,
        verification: Verification,
        on_loss: Callable[[Exception | None], None] = stop,
    ) -> None:
        self._key, self._pod, self._verification = _key(given.rank), pod, verification
        self._on_loss, self._stopped = on_loss, threading.Event()
        self._report = Report(
            run=secrets.token_hex(8), beat=0, name=socket.gethostname(), facts={},
            verified=False, policy="", currentKey="", keys=[], changedFiles=[], counters="",
            stopped=False,
        )  # fmt: skip
        log.info("waiting for the replica's leader, %s, and its other nodes", given.leader)
        while not self._meet(given, facts):
            time.sleep(RETRY_SECONDS)
        self.close = _keep_running(self._keep_reporting, self._stopped)

    @contextlib.contextmanager
    def running(self, *, ends_with_leader: bool = False) -> Iterator[None]:
        """Run the engine in this. The leader hears at once of its end.

        `ends_with_leader` is for an engine that returns when its leader has told it to stop. It
        also returns when a rank is killed, but that rank has not zeroed its pool.
        """
        try:
            yield
            if not ends_with_leader or last_scrub.zeroed() is None:
                raise KvsealError("a rank of this node has stopped; see above")
            self._stopped.set()  # the leader is on its way out, and would take news for a fault
        except SystemExit as leaving:
            if leaving.code:
                raise
        finally:
            fatal.leave_within(STOP_SECONDS)
            self.leave()

    def leave(self) -> None:
        if self._stopped.is_set():
            return
        self._stopped.set()
        self._report["stopped"] = True
        with contextlib.suppress(DistError):
            self._beat()

    def _meet(self, given: Nodes, facts: Facts) -> bool:
        """False if there is no leader yet, or it stops, as it does if it began without us."""
        try:
            with socket.create_connection(given.store, timeout=5) as probe:
                self.address: str = probe.getsockname()[0]
                self.nodes = replace(given, leader=probe.getpeername()[0])
            self._store = TCPStore(*self.nodes.store, timeout=timedelta(seconds=SILENCE_SECONDS))
            while True:
                self._report["facts"] = facts()  # the keyring may be replaced meanwhile
                if self._beat() != "meeting":
                    return True
                time.sleep(BEAT_SECONDS)
        except (OSError, DistError):
            return False

    def _beat(self) -> Stage:
        """Report, and return the stage that the leader has come to with this process."""
        self._report["beat"] += 1
        try:
            policy, ring = self._pod.policy().digest, self._pod.ring()
            current, keys = ring.current.id, list(ring.keys)
        except ConfigError:
            policy, current, keys = "", "", []
        self._report.update({"policy": policy, "currentKey": current, "keys": keys})
        self._store.set(self._key, json.dumps(self._report))
        stage: Stage
        stage, runs = json.loads(self._store.get(STAGE))
        return stage if self._report["run"] in runs else "meeting"

    def _keep_reporting(self) -> None:
        duties = {"loaded": self._verify, "serving": self._answer_probes}
        try:
            while not self._stopped.wait(BEAT_SECONDS):
                if self._report["beat"] % COUNTERS_BEATS == 0:
                    self._send_counters()
                if (stage := self._beat()) == "meeting":
                    raise KvsealError("the replica's leader has started again")
                if duty := duties.pop(stage, None):
                    threading.Thread(target=duty, name=f"kvseal-{stage}", daemon=True).start()
        except DistError:
            log.info("the replica's leader has gone, so this node stops too")
            self._on_loss(None)
        except Exception as error:
            self._on_loss(error)

    def _send_counters(self) -> None:
        if (digest := _digest(packed := counters.pack())) != self._report["counters"]:
            self._store.set(f"{self._key}/counters", packed)  # type: ignore[arg-type]
            self._report["counters"] = digest

    def _verify(self) -> None:
        try:
            self._verification.finish()
        except Exception as error:
            self._on_loss(error)
            return
        self._report["verified"] = True
        while not self._stopped.wait(FILES_SECONDS):
            self._report["changedFiles"] = self._verification.changed_files()

    def _answer_probes(self) -> None:
        with _server(self.address, nodes.READY_PORT) as listener:
            while not self._stopped.is_set():
                with contextlib.suppress(ConnectionError):
                    caller = listener.accept()[0]
                    threading.Thread(target=self._answer, args=[caller], daemon=True).start()

    def _answer(self, caller: socket.socket) -> None:
        """A readiness probe says nothing. A preStop hook asks, and is held until the end."""
        with caller, contextlib.suppress(OSError):
            if caller.recv(1 << 16) and self._stopped.wait():
                caller.sendall(b"HTTP/1.0 200 OK\r\nContent-Length: 0\r\n\r\n")


class Note:
    """What one rank leaves for another, which may be in another pod."""

    def __init__(self, several: Nodes) -> None:
        self._store = TCPStore(*several.store, timeout=timedelta(seconds=SILENCE_SECONDS))

    def leave(self, found: list[str]) -> None:
        self._store.set("note", json.dumps(found))

    def take(self) -> list[str]:
        text = self._store.compare_set("note", "", "[]").decode()
        if found := json.loads(text):
            self._store.compare_set("note", text, "[]")
        return list(found)


def _keep_running(loop: Callable[[], None], stopped: threading.Event) -> Callable[[], None]:
    """Start a thread, and return what ends it. One that is inside torch would abort the exit."""
    thread = threading.Thread(target=loop, name="kvseal-replica", daemon=True)

    def close() -> None:
        atexit.unregister(close)
        stopped.set()
        thread.join(CLOSE_SECONDS)

    thread.start()
    atexit.register(close)
    return close


def _key(rank: int) -> str:
    return f"nodes/{rank}"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _server(host: str, port: int) -> socket.socket:
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    return socket.create_server(address, family=family)


def _listen(given: Nodes) -> socket.socket:
    """A new pod's name takes a moment to resolve."""
    deadline = time.monotonic() + 4 * SILENCE_SECONDS
    while True:
        try:
            return _server(*given.store)
        except OSError as error:
            if time.monotonic() > deadline:
                raise ConfigError(
                    f"cannot listen on port {given.store[1]} of {given.leader} ({error.strerror}); "
                    f"in the leader, {nodes.LEADER} must be the pod's own name or address"
                ) from None
            time.sleep(RETRY_SECONDS)


def _require_alike(rank: int, report: Report, facts: dict[str, Any]) -> None:
    if unlike := [name for name, ours in facts.items() if report["facts"].get(name) != ours]:
        raise ConfigError(
            f"node {rank} ({report['name']}) is refused: it differs from its leader in "
            f"{', '.join(unlike)}"
        )


def _require_alive(rank: int, before: Report, report: Report, silence: float) -> None:
    node = f"node {rank} ({before['name']})"
    if report["stopped"] or report["run"] != before["run"]:
        raise KvsealError(f"{node} has stopped, {nodes.FOLLOWED}; see that node's log")
    if silence > SILENCE_SECONDS:
        raise KvsealError(f"{node} has been silent for {SILENCE_SECONDS} s, {nodes.FOLLOWED}")
