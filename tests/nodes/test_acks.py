"""`TcpAcks`, on a real store on loopback."""

import pickle
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.distributed import TCPStore

from kvseal.core.errors import KvsealError
from kvseal.state import tcp_acks
from kvseal.state.acks import Count
from kvseal.state.plan import Finding
from kvseal.state.tcp_acks import TcpAcks
from tests.support.processes import eventually

DEPTH = 4
FINDING = Finding(ticket=7, pool=0, column=1, block=3, owner=9)


class Ranks:
    def __init__(self):
        listener = socket.create_server(("127.0.0.1", 0))
        address = listener.getsockname()
        self.store = TCPStore(*address, is_master=True, master_listen_fd=listener.detach())
        self.acks = TcpAcks(2, DEPTH, address)
        self.near, self.far = (pickle.loads(pickle.dumps(self.acks)).sender(at) for at in (0, 1))

    def step(self, number, findings=()):
        self.near.post(number, [])
        self.far.post(number, findings)
        return self.acks.collect(number)


@pytest.fixture
def ranks():
    return Ranks()


def test_a_finding_on_another_node_comes_with_its_own_step_alone(ranks):
    for step in (1, 2, 3):
        ranks.near.post(step, [])
        ranks.far.post(step, [FINDING] * (step == 2))
    assert list(map(ranks.acks.collect, (1, 2, 3))) == [[], [FINDING], []]


def test_a_rank_that_is_silent_confirms_nothing(ranks, monkeypatch):
    ranks.step(1)
    ranks.near.post(2, [])
    with ThreadPoolExecutor() as beside:
        monkeypatch.setattr(tcp_acks, "PATIENCE_SECONDS", 0.5)
        sound = beside.submit(ranks.near.is_sound, 2)
        with pytest.raises(
            KvsealError, match=r"rank \d did not confirm that it had checked step 2"
        ):
            ranks.acks.collect(2)
        assert not sound.result()


def test_with_the_leader_gone_nothing_is_confirmed_or_vouched_for(ranks):
    ranks.step(1)
    del ranks.store
    with pytest.raises(KvsealError, match="out of reach"):
        ranks.acks.collect(2)
    assert not ranks.far.is_sound(1)


def test_counts_arrive_with_their_step_and_a_save_with_none(ranks):
    ranks.far.count(Count.CHECKS)
    ranks.step(1)
    assert ranks.acks.counts(Count.CHECKS) == [0, 1]
    ranks.far.count(Count.SAVES)
    eventually(lambda: ranks.acks.counts(Count.SAVES) == [0, 1])


@pytest.mark.parametrize("violated", [False, True])
def test_after_a_finding_on_any_node_a_save_waits_for_the_verdict(ranks, violated):
    ranks.step(1, [FINDING])
    with ThreadPoolExecutor() as beside:
        sound = beside.submit(ranks.near.is_sound, 1)
        with pytest.raises(TimeoutError):
            sound.result(timeout=0.05)
        ranks.acks.judge(1, violated=violated)
        assert sound.result() is not violated


def test_a_violation_spoils_the_steps_that_were_in_flight_and_no_later_one(ranks):
    sound = []
    for step in range(1, DEPTH + 3):
        ranks.step(step, [FINDING] * (step == 1))
        ranks.acks.judge(step, violated=step == 1)
        sound.append(ranks.near.is_sound(step))
    assert sound == [False] * DEPTH + [True, True]
