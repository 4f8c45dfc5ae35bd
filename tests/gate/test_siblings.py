"""Finding siblings and choosing among them, with no network."""

import argparse
import asyncio
import contextlib
import socket
from dataclasses import replace

import pytest

from kvseal.cli import gate as cli
from kvseal.core.boundary import Boundary, Provenance
from kvseal.core.errors import ConfigError
from kvseal.gate.identity import Identity
from kvseal.gate.replicas import name_of
from kvseal.gate.routing.channels import Address, Reply
from kvseal.gate.routing.offer import LOAD, Claim, Offer, fleet_of
from kvseal.gate.routing.placement import ranking
from kvseal.gate.routing.router import Router
from kvseal.gate.routing.siblings import Siblings
from kvseal.gate.salting import Caller
from tests.gate.rig import STAMPS

OWN = Address("10.0.0.0", 8002)
KEY = bytes(32)


class Network:
    """DNS, and replicas that answer heartbeats with their loads."""

    def __init__(self, size):
        self.loads = {f"10.0.0.{number}": 0 for number in range(size)}
        self.fault, self.asked = None, []
        self.siblings = Siblings([Address("gates", 8002)], OWN, "fleet", self)
        self.router = Router(name_of(*OWN), self.siblings)

    async def getaddrinfo(self, _, port, **__):
        if self.fault:
            raise socket.gaierror(self.fault, "no answer")
        return [(None, None, None, None, (host, port)) for host in self.loads]

    @contextlib.asynccontextmanager
    async def asking(self, address, _):
        self.asked.append(address.host)
        yield None, Reply(200, {LOAD: str(self.loads[address.host])}, None)

    def round(self):
        async def run():
            asyncio.get_running_loop().getaddrinfo = self.getaddrinfo
            await self.siblings.discover()
            await self.siblings.ask()
            await asyncio.sleep(0)

        self.asked.clear()
        asyncio.run(run())
        return sorted(one.address.host for one in self.siblings.ready().values())

    def ranked(self):
        names = {name_of(host, 8002): host for host in self.loads}
        return [names[name] for name in ranking(KEY, names)]

    def candidates(self, key=KEY):
        found = self.router.candidates(key)
        return [(one.address.host if one else OWN.host, claim.mean) for one, claim in found]


def test_siblings_follow_dns_and_outlast_its_outage():
    network = Network(3)
    assert network.round() == ["10.0.0.1", "10.0.0.2"]
    del network.loads["10.0.0.1"]
    assert network.round() == ["10.0.0.2"]
    network.fault = socket.EAI_AGAIN
    assert network.round() == ["10.0.0.2"]
    network.fault = socket.EAI_NONAME
    assert network.round() == []


def test_a_large_fleet_is_asked_a_few_at_a_time_and_all_in_turn():
    network = Network(129)
    assert [len(network.round()) for _ in range(2)] == [64, 128]
    asked = []
    for _ in range(8):
        network.round()
        assert len(network.asked) == 16
        asked += network.asked
    assert len(set(asked)) == 128


def test_a_home_is_always_asked_and_others_only_if_they_seem_to_have_room():
    network = Network(12)
    home, second, *rest = network.ranked()
    assert OWN.host not in (home, second, *rest[:2])
    network.loads |= {home: 60, second: 60}
    network.round()
    bounded = [host for host, mean in network.candidates() if mean == 10]
    assert bounded == [home, *rest[:2]]


def test_a_request_that_every_bound_declines_is_served_here_or_else_where_least_is():
    network = Network(3)
    network.loads |= {"10.0.0.1": 5, "10.0.0.2": 2}
    network.round()
    unbounded = [host for host, mean in network.candidates() if mean is None]
    assert unbounded == [OWN.host, "10.0.0.2", "10.0.0.1"]


def test_a_request_that_three_idle_replicas_decline_is_offered_to_three_others():
    network = Network(12)
    network.loads = dict.fromkeys(network.loads, 1) | dict.fromkeys(network.ranked()[:3], 0)
    network.round()
    assert len({host for host, _ in network.candidates()} - {OWN.host}) == 6


@pytest.mark.parametrize("name", ["acme", "\U0001f600", "\ud83d\ude00", 'a"\r\nX: y', "\udce9"])
def test_an_offer_carries_each_name_exactly(name):
    identity = Identity(name, name, name, names_users=True, realm="r", key_digest=b"\0\xff")
    boundary = Boundary(**STAMPS, tenant=name, user=name, session=name, agent=name)
    offer = Offer(Caller(identity, boundary), Claim(KEY, home=True, mean=1.5))
    assert offer.dumps().isascii()
    assert offer.dumps().isprintable()
    assert Offer.loads(offer.dumps(), Provenance(**STAMPS)) == offer


def test_gates_that_differ_in_any_stamp_are_of_two_fleets():
    ours = Provenance(**STAMPS)
    others = {fleet_of(replace(ours, **{stamp: "other"})) for stamp in STAMPS}
    assert len(others - {fleet_of(ours)}) == len(STAMPS)


def settings(*flags):
    cli.arguments(parser := argparse.ArgumentParser(exit_on_error=False))
    args = parser.parse_args(["--engine-socket=s", "--api-keys=k", *flags])
    return cli.settings_of(args, args.engine_socket, admin_host="")


def test_a_sibling_is_on_our_own_replica_port_unless_it_names_one(monkeypatch):
    monkeypatch.setenv("KVSEAL_POD_IP", "10.0.0.1")
    given = settings("--siblings", "Gates.example.com.", "10.0.0.7:9002", "[fd00::7]")
    assert given.siblings == (("gates.example.com.", 8002), ("10.0.0.7", 9002), ("fd00::7", 8002))


@pytest.mark.parametrize("name", ["", "https://gates", "fd00::7", "a..b", "gates:0", "a" * 64])
def test_what_is_no_host_is_refused_as_a_sibling(name):
    with pytest.raises(argparse.ArgumentError, match="must be"):
        settings("--siblings", name)


def test_siblings_need_our_own_address(monkeypatch):
    monkeypatch.delenv("KVSEAL_POD_IP", raising=False)
    with pytest.raises(ConfigError, match="--siblings needs KVSEAL_POD_IP"):
        settings("--siblings", "gates")
