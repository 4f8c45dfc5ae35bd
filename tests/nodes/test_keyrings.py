"""How the schedulers of two pods come to one keyring, each from its own mount."""

import pickle
import socket
from pathlib import Path

import pytest
from torch.distributed import TCPStore

from kvseal import Keyring
from kvseal.core.pod import Pod
from kvseal.core.salt import Salt
from kvseal.engines.launch import nodes
from kvseal.engines.launch.keyrings import LeaderKeyrings, RankKeyrings
from kvseal.state.salts import RESERVED_LABEL
from kvseal.state.snapshot import Cause, PolicySnapshot
from tests.vllm.mounts import REVISION, mount, signed


class Replica:
    def __init__(self, folder, listener):
        self.store = TCPStore(
            *listener.getsockname(), is_master=True, master_listen_fd=listener.detach()
        )
        self.envs = [mount(folder)]
        self.envs.append(self.envs[0] | {"KVSEAL_KEYRING": str(folder / "workers")})
        self.first = Keyring.load(folder / "keyring")
        self.first.save(folder / "workers")
        several = nodes.Nodes(2, 0, "127.0.0.1")
        self.ranks = [RankKeyrings(several, Pod.from_env(env)) for env in self.envs]
        self.leader = LeaderKeyrings(several)

    def mount(self, ring, *pods):
        for at in pods:
            ring.save(self.envs[at]["KVSEAL_KEYRING"])
            self.ranks[at].look()

    def message(self):
        return self.leader.name(PolicySnapshot.read(Pod.from_env(self.envs[0]), now=0))

    def rings(self, message=None):
        return [rank.take(message or self.message()).ring for rank in self.ranks]


@pytest.fixture
def replica(tmp_path, monkeypatch):
    listener = socket.create_server(("127.0.0.1", 0))
    monkeypatch.setattr(nodes, "REPORT_PORT", listener.getsockname()[1])
    return Replica(tmp_path, listener)


def test_no_key_crosses_between_nodes_so_a_rank_has_only_what_its_own_pod_mounts(replica):
    assert replica.rings() == [replica.first] * 2
    replica.mount(new := Keyring.generate(), 0)
    assert replica.rings() == [None, None]
    replica.mount(new, 1)
    assert replica.rings() == [new, new]
    keys = (new.identity, new.current.secret)
    assert all(key in pickle.dumps(PolicySnapshot(None, new, 0)) for key in keys)
    assert not any(key in pickle.dumps(replica.message()) for key in keys)


def test_ranks_keep_to_the_leaders_keyring_though_a_workers_mount_is_ahead_or_damaged(replica):
    message = replica.message()
    replica.mount(Keyring.generate(), 1)
    assert replica.rings(message) == [replica.first] * 2
    Path(replica.envs[1]["KVSEAL_KEYRING"]).write_text("{")
    assert replica.rings(message) == [replica.first] * 2


def test_a_rotation_waits_for_no_rank(replica):
    replica.mount(replica.first.rotated(), 0)
    assert [ring.identity for ring in replica.rings()] == [replica.first.identity] * 2


def test_only_while_a_keyring_is_awaited_is_a_salt_taken_on_trust_and_then_for_no_cache(replica):
    worker = replica.ranks[1]
    replica.mount(new := Keyring.generate(), 0)
    salt, snapshot = signed(replica.envs[0], "acme"), worker.take(replica.message())
    holder = worker.while_awaited(salt)
    assert snapshot.bar(holder) is Cause.REVOKED
    self_tests = Salt(RESERVED_LABEL, 0, 0, holder.salt.boundary_digest).sign(new, REVISION)
    assert not any(map(worker.while_awaited, [self_tests, "acme", None]))

    replica.mount(new, 1)
    assert worker.take(replica.message()).bar(holder) is Cause.REVOKED
    assert not worker.while_awaited(salt)


def test_a_leaders_damaged_keyring_is_not_one_that_is_awaited(replica):
    salt, pod = signed(replica.envs[0], "acme"), Pod.from_env(replica.envs[0])
    Path(replica.envs[0]["KVSEAL_KEYRING"]).write_text("{")
    assert replica.rings(replica.leader.name(PolicySnapshot.read(pod, now=0))) == [None, None]
    assert not replica.ranks[1].while_awaited(salt)
