"""Policies, holders, pools and acks for the tests, and the devices and layouts that they run on."""

import pickle
import queue
from collections import Counter

import pytest
import torch

from kvseal import Keyring
from kvseal.core.boundary import tenant_label
from kvseal.core.policy import Policy
from kvseal.core.salt import Salt
from kvseal.state.file_acks import FileAcks
from kvseal.state.ledger import Ledger
from kvseal.state.plan import BlockChanges, StepPlan
from kvseal.state.pools import IdSpace, PoolKind, PoolSpec
from kvseal.state.salts import Holder
from kvseal.state.snapshot import PolicySnapshot
from tests.gpu.simulated import SimulatedGpu

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=NO_GPU)]
# vLLM's layouts, as the order in memory of layer, block, head, token and content.
LAYOUTS = ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]
RING = Keyring.generate()


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def snapshot(ring=RING, epoch_number=0, **policy):
    return PolicySnapshot(Policy(**policy), ring, epoch_number)


def salt(tenant, generation=0, bucket=0):
    return Salt(tenant_label(RING, tenant), generation, bucket, f"digest of {tenant}")


def spec(blocks, block_size=1, kind=PoolKind.PREFIX, space="kv", window=0):
    return PoolSpec(f"{kind} in {space}", kind, IdSpace(space, blocks), block_size, window)


def plan(step, scrub=(), witness=(), grants=(), space="kv", **more):
    return StepPlan(step, {space: BlockChanges(list(scrub), list(witness), dict(grants))}, **more)


def file_acks(ranks=1, depth=5, findings=16):
    made = FileAcks(ranks, depth, findings)
    made.joined()
    return made


class MessageAcks:
    """Acks for ranks that share no memory with the supervisor: each is a message on a queue."""

    depth = 5

    def __init__(self, ranks):
        self._wire, self._found = queue.Queue(), [{} for _ in range(ranks)]
        self._counts = [Counter() for _ in range(ranks)]

    def sender(self, rank):
        class Sender:
            depth = self.depth

            def post(_, step, findings):
                self._wire.put(pickle.dumps((rank, step, findings)))

            def count(_, what):
                self._wire.put(pickle.dumps((rank, None, what)))

        return Sender()

    def collect(self, step):
        while not all(step in found for found in self._found):
            rank, its_step, what = pickle.loads(self._wire.get(timeout=60))
            if its_step is None:
                self._counts[rank][what] += 1
            else:
                self._found[rank][its_step] = what
        return [finding for found in self._found for finding in found.pop(step)]

    def judge(self, step, *, violated):
        """Its ranks save nothing, and so never ask."""

    def counts(self, what):
        return [counts[what] for counts in self._counts]


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, torch's threads take longer to meet than these small tensors do."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def gpu():
    with (made := SimulatedGpu()).installed():
        yield made


@pytest.fixture(params=["cpu", "simulated", pytest.param("cuda", marks=NO_GPU)])
def place(request):
    """Where to make tensors."""
    if request.param == "simulated":
        return request.getfixturevalue("gpu").place
    return torch.device(request.param)


class Books:
    def __init__(self):
        self.clock, self.unindexed = Clock(), []
        self.ledger = Ledger([IdSpace("kv", 5)], self._unindex, self.clock)
        self.ledger.follow(snapshot())
        self.blocks = self.ledger.spaces["kv"]

    def _unindex(self, _, blocks):
        self.unindexed += blocks

    def claim(self, ticket, blocks):
        return self.blocks.claim([(ticket, blocks)]).get(ticket, [])

    def start(self, salt, block):
        ticket = self.ledger.admit("request", Holder(salt, RING.identity))
        self.blocks.allocate([block])
        assert self.claim(ticket, [block]) == []
        return ticket

    def cache(self, salt, block):
        ticket = self.start(salt, block)
        self.blocks.release({block: True})
        self.ledger.dismiss(ticket)

    def scrubbed(self):
        blocks = self.ledger.close_step().changes["kv"].scrub
        self.ledger.confirm_step()
        return blocks, dict(self.ledger.take_tally().scrubbed)
