"""A scheduler whose fellow ranks lag. `tests/nodes` runs them live."""

import asyncio
import socket
from types import SimpleNamespace
from unittest import mock

import pytest
from sglang.srt.managers.io_struct import SetInternalStateReq
from torch.distributed import TCPStore

from kvseal.core.pod import Pod
from kvseal.engines.launch import nodes
from kvseal.engines.launch.keyrings import RankKeyrings
from kvseal.engines.launch.self_test import Inconclusive
from kvseal.engines.sglang.control import Control
from tests.sglang.inside.core import tokens


def test_a_purge_waits_for_the_pages_that_another_rank_has_staged(stored):
    two_ranks = SimpleNamespace(world_size=2, all_gather_object=lambda own: [own, 3])
    with mock.patch.object(stored.scheduler._ranks, "_stage", two_ranks):
        assert stored.tick()["staleHeld"] == 3
    assert stored.tick()["staleHeld"] == 0


@pytest.fixture
def several(monkeypatch):
    listener = socket.create_server(("127.0.0.1", 0))
    address = listener.getsockname()
    monkeypatch.setattr(nodes, "REPORT_PORT", address[1])
    monkeypatch.setattr(nodes, "from_env", lambda: nodes.Nodes(2, 0, address[0]))
    store = TCPStore(*address, is_master=True, master_listen_fd=listener.detach())
    yield nodes.from_env()
    del store


def test_until_every_rank_has_the_keyring_requests_run_and_nothing_is_cached(stored, several):
    pod, sent = Pod.from_env(), []
    mounted = SimpleNamespace(ring=pod.ring().generate)
    lagging = RankKeyrings(several, mounted)
    with mock.patch.object(stored.scheduler, "_keyrings", RankKeyrings(several, pod)):
        with mock.patch("kvseal.engines.sglang.control.API_SERVER") as patches:
            patches.wrap.return_value = sent.append
            control = Control(None, pod)

        def hits(prompt):
            control._send_policy(), control._send_policy()
            (message,) = sent
            assert isinstance(message, SetInternalStateReq)
            stored._inbox.append(sent.pop())
            return [stored.run(f"{prompt[0]} {turn}", prompt) for turn in (1, 2)]

        assert hits(tokens(9)) == [0, 0]
        assert (stored.held(), stored.tick()["policy"]) == (set(), "")
        mounted.ring = pod.ring
        lagging.look()
        assert hits(tokens(9)) == [0, 8]


@pytest.mark.parametrize(("lags", "error"), [(True, Inconclusive), (False, ValueError)])
def test_a_self_test_that_is_refused_is_excused_only_while_a_keyring_is_awaited(
    stored, several, lags, error
):
    async def refuse(_):
        yield control._send_policy()
        raise ValueError("a bad salt")

    pod = Pod.from_env()
    RankKeyrings(several, SimpleNamespace(ring=pod.ring().generate) if lags else pod)
    with mock.patch("kvseal.engines.sglang.control.API_SERVER"):
        control = Control(SimpleNamespace(generate_request=refuse), pod)
    with pytest.raises(error):
        asyncio.run(control.send(0, [1], "salt"))
