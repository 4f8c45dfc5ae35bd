"""The trace as 24 tenants', through real gates, smg and Envoy, to engines that only cache.

Nothing expires for any of them, so that only the placing differs.
"""

import asyncio
import contextlib
import json
import random
import statistics
import tempfile
import urllib.request
from collections import defaultdict
from pathlib import Path

from aiohttp import web

from benchmarks import replay
from benchmarks.fleet.placement import BLOCKS, beside
from benchmarks.fleet.stand_in import Fleet
from benchmarks.measure import Row
from devcluster.setup.routers import router
from kvseal import Keyring
from kvseal.gate.identity.issuing import new_key
from tests.gate.rig import unstarted
from tests.support.processes import eventually, free_port, running

REPLICAS, TENANTS, RUNS = 8, 24, 2
# Within this of a peer is level with it.
LEVEL = 0.02
PATIENCE = 300


def rows(_, trace):
    router("smg")
    requests = replay.read(trace)
    blocks = sum(len(one.ids) for one in requests)
    hits, busiest = defaultdict(list), defaultdict(list)
    for seed in range(RUNS):
        chance, keys = random.Random(seed), [new_key() for _ in range(TENANTS)]
        owners = {tuple(one.ids[:2]): chance.choice(keys) for one in requests}
        senders = [owners[tuple(one.ids[:2])] for one in requests]
        for start in (_gates, _smg, _envoy):
            engines = asyncio.run(_run(start, requests, senders, chance))
            hits[start].append(sum(one.hits for one in engines) / blocks)
            busiest[start].append(max(one.requests for one in engines) * REPLICAS / len(requests))
    name = f"{TENANTS} tenants on {REPLICAS} replicas"
    for peer, start in {"smg": _smg, "Envoy": _envoy}.items():
        yield beside(f"{name}: hit ratio", hits[_gates], peer, hits[start], 1 - LEVEL)
        ours, theirs = (f"{statistics.median(busiest[one]):.2f}" for one in (_gates, start))
        ratios = [a / b for a, b in zip(busiest[_gates], busiest[start], strict=True)]
        yield Row(
            f"{name}: busiest, of the mean", ours, f"{peer} {theirs}", ratios, at_most=1 + LEVEL
        )


async def _run(start, requests, senders, chance):
    async with contextlib.AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        fleet = Fleet(BLOCKS, stack)
        ports, is_ready = await start(fleet, stack, folder, set(senders))
        await asyncio.to_thread(eventually, is_ready, PATIENCE, 0.5)
        entries = chance.choices(ports, k=len(requests))
        await fleet.play(requests, senders, entries, salted=start is not _gates)
        return fleet.engines


async def _gates(fleet, stack, folder, keys):
    """A request enters at any of them, as behind a Service."""
    rigs, ring = [stack.enter_context(unstarted()) for _ in range(REPLICAS)], Keyring.generate()
    for number, key in enumerate(keys):
        (folder / f"tenant-{number}").write_text(key)
    flags = ["--api-keys", folder, "--siblings", *(f"127.0.0.1:{one.replica_port}" for one in rigs)]
    for rig in rigs:
        ring.save(rig.folder / "keyring")
        await fleet.add(web.UnixSite, rig.folder / "engine.sock")
        env = rig.env | {"KVSEAL_POD_IP": "127.0.0.1"}
        stack.enter_context(running([*rig.command, *flags], rig.log, env))

    def is_ready():
        return all(one.metric("kvseal_gate_siblings") == REPLICAS - 1 for one in rigs)

    return [one.port for one in rigs], is_ready


async def _smg(fleet, stack, folder, _keys):
    """Its defaults."""
    port, workers = free_port(), [f"http://127.0.0.1:{one}" for one in await _on_ports(fleet)]
    command = [router("smg"), "launch", "--policy=cache_aware", "--worker-urls", *workers]
    command += ["--host=127.0.0.1", f"--port={port}", "--prometheus-host=127.0.0.1"]
    command += [f"--prometheus-port={free_port()}", "--disable-tokenizer-autoload"]
    stack.enter_context(running([*command, "--log-level=warn"], folder / "log"))

    def is_ready():
        known = json.loads(_get(port, "/workers"))["workers"]
        return sum(one["is_healthy"] for one in known) == REPLICAS

    return [port], is_ready


async def _envoy(fleet, stack, folder, _keys):
    """A ring hash on the API key."""
    port, manager = free_port(), "envoy.extensions.filters.network.http_connection_manager.v3"
    route = {"cluster": "engines", "timeout": "0s"}
    route["hash_policy"] = [{"header": {"header_name": "authorization"}}]
    host = {"name": "all", "domains": ["*"], "routes": [{"match": {"prefix": "/"}, "route": route}]}
    relay = _typed("router", "envoy.extensions.filters.http.router.v3.Router")
    settings = {"route_config": {"virtual_hosts": [host]}, "http_filters": [relay]}
    http = _typed("http", f"{manager}.HttpConnectionManager", stat_prefix="http", **settings)
    listener = _address(port) | {"filter_chains": [{"filters": [http]}]}
    engines = [{"endpoint": _address(one)} for one in await _on_ports(fleet)]
    cluster = {"name": "engines", "lb_policy": "RING_HASH"}
    cluster["load_assignment"] = {
        "cluster_name": "engines",
        "endpoints": [{"lb_endpoints": engines}],
    }
    config = json.dumps({"static_resources": {"listeners": [listener], "clusters": [cluster]}})
    command = [
        router("envoy"),
        "--config-yaml",
        config,
        "--concurrency",
        "1",
        "--disable-hot-restart",
    ]
    stack.enter_context(running(command, folder / "log"))
    return [port], lambda: _get(port, "/health")


async def _on_ports(fleet):
    for port in (ports := [free_port() for _ in range(REPLICAS)]):
        await fleet.add(web.TCPSite, "127.0.0.1", port)
    return ports


def _typed(name, kind, **settings):
    return {"name": name, "typed_config": {"@type": f"type.googleapis.com/{kind}", **settings}}


def _address(port):
    return {"address": {"socket_address": {"address": "127.0.0.1", "port_value": port}}}


def _get(port, path):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}{path}", timeout=30) as reply:
        return reply.read()
