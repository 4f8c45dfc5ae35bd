"""Terms, salts and boards for the tests, and the devices and layouts that they run on."""

from pathlib import Path

import pytest
import torch

from kvseal import Keyring
from kvseal.core.boundary import tenant_label
from kvseal.core.policy import Policy
from kvseal.core.salt import Salt
from kvseal.state.acks import Board, Shape
from kvseal.state.ledger import Ledger
from kvseal.state.snapshot import PolicySnapshot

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


def board(ranks=1, steps=5, findings=16):
    made = Board.create(Shape(ranks, steps, findings))
    Path(made.path).unlink()
    return made


class Books:
    def __init__(self):
        self.clock, self.unindexed = Clock(), []
        self.ledger = Ledger(5, snapshot(), self.unindexed.extend, self.clock)

    def start(self, salt, block):
        ticket = self.ledger.admit("request", salt, RING.identity)
        self.ledger.allocate([block])
        assert self.ledger.claim(ticket, [block]) == []
        return ticket

    def cache(self, salt, block):
        ticket = self.start(salt, block)
        self.ledger.release({block: True})
        self.ledger.dismiss(ticket)

    def scrubbed(self):
        blocks = self.ledger.close_step().scrub
        self.ledger.confirm_step()
        return blocks, dict(self.ledger.take_tally().scrubbed)
