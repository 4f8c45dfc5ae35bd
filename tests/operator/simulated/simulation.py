"""The simulated cluster as a test sees it. Time passes, a second a step, only while it waits."""

import contextlib
import itertools
import logging
from datetime import UTC, datetime, timedelta
from functools import partial
from types import SimpleNamespace

from kvseal_operator.cluster import gates, switch
from kvseal_operator.cluster.api import Api
from kvseal_operator.kubectl import command
from kvseal_operator.manifests.common import Installation
from kvseal_operator.reconcile import metrics, once
from tests.operator.simulated.api_server import ApiServer, Client
from tests.operator.simulated.node import Node
from tests.operator.space import SHARED_STORE, SID, Namespace, manifest, run_plugin

PATIENCE_STEPS = 600
# How often in one step an operator that dies is started again.
LIVES = 8


class Killed(BaseException):
    pass


class Simulation(Namespace):
    def __init__(self, models, monkeypatch, caplog):
        self.now = datetime(2030, 1, 1, tzinfo=UTC)
        self.server = ApiServer(lambda: self.now, lambda *asked: self.node.admin_port(*asked))
        self.node = Node(self.server, models)
        self.after_write = lambda: None
        """Called after each of the operator's writes that changes anything."""
        self._each_step, self._turns, self._log = [], itertools.count(), caplog
        super().__init__("simulated", Client(self.server, "simulated", in_cluster=False))
        self.create("PersistentVolumeClaim", "models")
        self.furnish(models)
        self.start_operator(Installation("kvseal"))

        caplog.set_level(logging.INFO, "kvseal.audit")
        clock = SimpleNamespace(now=lambda _: self.now)
        timer = SimpleNamespace(monotonic=lambda: self.now.timestamp(), sleep=lambda _: self.step())
        in_turn = contextlib.nullcontext(SimpleNamespace(map=lambda *work: list(map(*work))))
        monkeypatch.setattr(gates, "ThreadPoolExecutor", lambda _: in_turn)
        monkeypatch.setattr(once, "datetime", clock)
        monkeypatch.setattr(switch, "datetime", clock)
        monkeypatch.setattr(command, "time", timer)
        monkeypatch.setattr(Api, "connect", lambda *_: self.api)

    def close(self):
        metrics.EACH_RESOURCE.forget((self.name, "chat"))

    def start_operator(self, installation):
        """A new one, which remembers nothing."""

        def send(*request):
            version, answer = self.server.version, self.server(*request)
            if self.server.version != version:
                self.after_write()
            return answer

        self.installation, self._seen, self._due = installation, None, None
        self._reconcile = once.Reconciler(Client(send, self.name, in_cluster=False), installation)
        self.node.watch = partial(self._reconcile.saw_pod, (self.name, "chat"))

    def step(self):
        """The operator looks only when something has changed, or at the time that it asked for."""
        for _ in range(LIVES):
            if self._seen == self.server.version and not (self._due and self._due <= self.now):
                break
            self._seen = self.server.version
            try:
                delay = self._reconcile((self.name, "chat"))
            except Killed:
                self.start_operator(self.installation)
            else:
                self._due = None if delay is None else self.now + timedelta(seconds=delay)
                break
        self.now += timedelta(seconds=1)
        self.node.step(self.now)
        for action in self._each_step:
            action()

    def run(self, seconds):
        for _ in range(seconds):
            self.step()

    def until(self, check):
        for _ in range(PATIENCE_STEPS):
            try:
                if result := check():
                    return result
                failure = None
            except AssertionError as error:
                failure = error
            self.step()
        raise AssertionError(f"still not true after {PATIENCE_STEPS} steps") from failure

    def apply(self, **spec):
        wanted = manifest(**spec)
        if found := self.get(SID):
            self.server.replace(found | {"spec": wanted["spec"]})
        else:
            self.create(SID, "chat", spec=wanted["spec"])

    def plugin(self, *args):
        return run_plugin(*args)

    def ask(self, tenant="acme", prompt="hello"):
        """Ready pods take turns."""
        if not (replicas := self.node.serving()):
            raise ConnectionRefusedError("no pod is ready")
        return replicas[next(self._turns) % len(replicas)].ask(tenant, prompt)

    @contextlib.contextmanager
    def traffic(self, tenant="zephyr"):
        """A request in each step of the block. One that fails ends the test."""
        replies = [self.ask(tenant, "steady")]
        self._each_step.append(lambda: replies.append(self.ask(tenant, "steady")))
        yield replies
        self._each_step.pop()

    def entries(self, store=SHARED_STORE):
        return list(self.node.stores[store])

    def audit(self, event):
        lines = (record.facts for record in self._log.records if record.name == "kvseal.audit")
        return [line for line in lines if line["event"] == event]
