"""A leader and a worker that meet on loopback, with no engine."""

import asyncio
import http.client
import json
import os
import queue
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from prometheus_client.mmap_dict import MmapedDict, mmap_key
from prometheus_client.multiprocess import MultiProcessCollector

from kvseal import Keyring
from kvseal.core.errors import ConfigError, KvsealError
from kvseal.core.pod import Pod
from kvseal.engines.api.watch import Watch
from kvseal.engines.launch import counters, last_scrub, launcher, nodes, replica
from kvseal.engines.launch.nodes import Nodes
from kvseal.engines.launch.verification import Verification
from kvseal.provenance.fingerprint import fingerprint
from kvseal.state.tcp_acks import connect
from tests.operator.space import write_model
from tests.support.processes import eventually, free_port, listening
from tests.vllm.mounts import mount, set_policy


class Pods:
    def __init__(self, folder):
        self.model = write_model(folder / "model", "red")
        self.env = mount(folder, **asdict(fingerprint(self.model)))
        self.losses, self.now = (queue.Queue(), queue.Queue()), 0
        self.leader = self.worker = None

    def lead(self):
        facts = partial(replica.facts_of, Pod.from_env(self.env), ["-tp=2"])
        given = Nodes(2, 0, "localhost")
        self.leader = replica.Leader(given, facts, self.losses[0].put, lambda: self.now)

    def work(self, args=("-tp=2",), **env):
        pod = Pod.from_env(self.env | env)
        checks = Verification(self.model, pod.provenance, self.losses[1].put)
        facts = partial(replica.facts_of, pod, args)
        self.worker = replica.Worker(
            Nodes(2, 1, "localhost"), facts, pod, checks, self.losses[1].put
        )

    def meet(self):
        with ThreadPoolExecutor() as beside:
            leading = beside.submit(self.lead)
            self.work()
            leading.result()
        return self.leader, self.worker

    def loss(self, rank):
        return self.losses[rank].get(timeout=60)


@pytest.fixture
def pods(tmp_path, monkeypatch):
    monkeypatch.setattr(nodes, "REPORT_PORT", free_port())
    monkeypatch.setattr(nodes, "READY_PORT", free_port())
    monkeypatch.setattr(replica, "BEAT_SECONDS", 0.01)
    monkeypatch.setattr(replica, "RETRY_SECONDS", 0.01)
    monkeypatch.setenv(counters.FOLDER, str(tmp_path))
    yield (pods := Pods(tmp_path))
    for one in filter(None, (pods.worker, pods.leader)):
        one.close()


def test_a_worker_verifies_its_own_files_once_the_engine_has_loaded_them(pods):
    leader, _ = pods.meet()
    assert not leader.all_verified
    leader.announce("loaded")
    eventually(lambda: leader.all_verified)


def test_a_worker_whose_files_changed_during_the_load_is_never_verified(pods):
    leader, worker = pods.meet()
    worker._verification.finish()
    (pods.model / "config.json").chmod(0o600)
    leader.announce("loaded")
    assert "config.json changed while the engine was loading it" in str(pods.loss(1))
    assert not leader.all_verified


@pytest.mark.parametrize(
    ("env", "args", "differs"),
    [
        ({"KVSEAL_REVISION": "f" * 16}, ["-tp=2"], "revision"),
        ({"KVSEAL_REGION": "nyc3"}, ["-tp=2"], "region"),
        ({"KVSEAL_WEIGHTS_SHA256": "1" * 64}, ["-tp=2"], "weights"),
        ({"KVSEAL_STORE_URL": "redis://store"}, ["-tp=2"], "store"),
        ({"KVSEAL_KEYRING": "another"}, ["-tp=2"], "keyring"),
        ({}, ["-tp=2", "--dtype=half"], "engine arguments"),
    ],
)
def test_a_node_that_differs_from_its_leader_is_refused_by_name(pods, tmp_path, env, args, differs):
    if "KVSEAL_KEYRING" in env:
        Keyring.generate().save(other := tmp_path / "another")
        env = {"KVSEAL_KEYRING": str(other)}
    facts = replica.facts_of(Pod.from_env(pods.env | env), args)
    with ThreadPoolExecutor() as beside:
        leading = beside.submit(pods.lead)
        eventually(lambda: listening(nodes.REPORT_PORT))
        report = {"name": "chat-1", "facts": facts, "stopped": False}
        connect(("127.0.0.1", nodes.REPORT_PORT)).set("nodes/1", json.dumps(report))
        with pytest.raises(ConfigError, match=rf"node 1 \(chat-1\) is refused: .* in {differs}$"):
            leading.result()


def test_the_leader_shows_the_policy_and_the_keys_that_its_worker_has(pods):
    leader, _ = pods.meet()
    digest = set_policy(pods.env, enabled=False).digest
    ring = Keyring.load(path := Path(pods.env["KVSEAL_KEYRING"])).rotated()
    ring.save(path)
    wanted = {"policy": digest, "currentKey": ring.current.id, "keys": list(ring.keys)}
    eventually(lambda: wanted.items() <= leader.status()[0].items())
    path.write_text("{")
    eventually(lambda: leader.status()[0]["policy"] == "")


def test_a_worker_that_stops_is_a_fault_and_confirms_no_policy(pods):
    leader, worker = pods.meet()
    worker.leave()
    assert "has stopped, so its replica stops" in str(pods.loss(0))
    assert leader.status()[0]["policy"] == ""


def test_a_killed_rank_is_a_fault_though_its_engine_returns_as_if_told_to_stop(
    pods, tmp_path, monkeypatch
):
    _, worker = pods.meet()
    monkeypatch.setattr(replica.fatal, "leave_within", lambda _: None)
    (folder := tmp_path / "ranks").mkdir()
    monkeypatch.setenv(last_scrub.FOLDER, str(folder))
    stopped = pytest.raises(KvsealError, match="a rank of this node has stopped")
    with stopped, worker.running(ends_with_leader=True):
        last_scrub.LastScrub(0)
    assert "has stopped, so its replica stops" in str(pods.loss(0))


def test_a_worker_that_falls_silent_is_a_fault(pods):
    _, worker = pods.meet()
    worker._stopped.set()

    def time_passes():
        pods.now += replica.SILENCE_SECONDS + 1
        return not pods.losses[0].empty()

    eventually(time_passes)
    assert "has been silent" in str(pods.loss(0))


def test_a_worker_that_starts_again_ends_its_leader_and_meets_the_next(pods):
    leader, worker = pods.meet()
    worker._stopped.set()
    with ThreadPoolExecutor() as beside:
        working = beside.submit(pods.work)
        assert "has stopped" in str(pods.loss(0))
        assert not working.done()
        del leader._store
        pods.lead()
        working.result()


def test_a_worker_stops_cleanly_once_its_leader_has_gone(pods):
    leader, _ = pods.meet()
    del leader._store
    assert pods.loss(1) is None


def test_a_worker_is_ready_once_its_replica_serves_and_its_stop_hook_waits_for_the_end(pods):
    leader, worker = pods.meet()
    with pytest.raises(ConnectionRefusedError):
        listening(nodes.READY_PORT)
    leader.announce("serving")
    eventually(lambda: listening(nodes.READY_PORT))
    hook = http.client.HTTPConnection("127.0.0.1", nodes.READY_PORT)
    hook.request("GET", "/drained")
    with ThreadPoolExecutor() as beside:
        reply = beside.submit(hook.getresponse)
        with pytest.raises(TimeoutError):
            reply.result(timeout=0.1)
        worker.leave()
        assert reply.result().status == 200
    hook.close()


def test_a_note_from_another_node_is_taken_once(pods):
    leader, worker = pods.meet()
    replica.Note(worker.nodes).leave(["slow"])
    note = replica.Note(leader.nodes)
    assert (eventually(note.take), note.take()) == (["slow"], [])


def test_a_workers_counts_are_added_to_its_leaders(tmp_path, monkeypatch):
    for name, count in (("worker", 2), ("leader", 5)):
        (folder := tmp_path / name).mkdir()
        file = MmapedDict(str(folder / "counter_7.db"))
        file.write_value(mmap_key("rejects", "rejects_total", [], [], ""), count, 0)
        file.close()
    monkeypatch.setenv(counters.FOLDER, str(tmp_path / "worker"))
    packed = counters.pack()
    monkeypatch.setenv(counters.FOLDER, str(tmp_path / "leader"))
    for _ in range(2):
        counters.adopt(1, packed)
    (family,) = MultiProcessCollector(None).collect()
    assert family.samples[0].value == 7


def test_counters_that_are_too_many_to_send_stop_no_replica(pods, tmp_path, caplog):
    (tmp_path / "counter_7.db").write_bytes(os.urandom(9 << 20))
    leader, _ = pods.meet()
    eventually(lambda: leader.reports[0]["counters"])
    assert (leader.lost, "they are too many" in caplog.text) == (None, True)


def test_every_node_keeps_its_adapters_where_the_leader_says_they_are(pods, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    folders = []
    for rank in "01":
        with mock.patch.dict(os.environ, {nodes.COUNT: "2", nodes.RANK: rank, nodes.LEADER: "a"}):
            folders.append(launcher._adapters_folder(Pod.from_env(pods.env)))
            (folders[-1] / "0").mkdir()  # what a container that crashed has left
    assert folders[0] == folders[1]


def test_no_engine_is_tested_or_served_until_every_worker_is_verified(pods):
    async def ask(call):
        asked.append(call)
        raise KvsealError("enough")

    async def watch():
        checks = Verification(pods.model, pod.provenance, print)
        control = SimpleNamespace(ask=ask, is_stopping=lambda _: True, longest_prompt=99)
        running = asyncio.create_task(Watch(control, pod, checks, leader=leader)._run())
        await asyncio.sleep(0)
        assert not asked
        await running
        assert (asked, leader.all_verified) == (["attach"], True)

    asked, (leader, _), pod = [], pods.meet(), Pod.from_env(pods.env)
    asyncio.run(watch())


@pytest.mark.parametrize(("count", "interface"), [("1", "lo"), ("2", "net1")])
def test_ranks_leave_loopback_only_on_several_nodes_and_then_by_the_users_network(count, interface):
    env = {nodes.COUNT: count, nodes.RANK: "0", nodes.LEADER: "a", "NCCL_SOCKET_IFNAME": "net1"}
    with mock.patch.dict(os.environ, env):
        launcher.set_env({})
        assert os.environ["NCCL_SOCKET_IFNAME"] == interface


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"KVSEAL_NODES": "two"}, "KVSEAL_NODES must be a whole number from 1 to 64"),
        ({"KVSEAL_NODES": "2"}, "KVSEAL_NODE_RANK must be a whole number from 0 to 1"),
        ({"KVSEAL_NODE_RANK": "1"}, "KVSEAL_NODE_RANK must be a whole number from 0 to 0"),
        ({"KVSEAL_NODES": "2", "KVSEAL_NODE_RANK": "1"}, "KVSEAL_LEADER must be"),
    ],
)
def test_a_place_that_makes_no_sense_is_refused(env, words):
    with pytest.raises(ConfigError, match=words):
        nodes.from_env(env)
