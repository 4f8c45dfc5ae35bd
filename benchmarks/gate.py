"""The real `kvseal gate` beside nginx, both in front of the same engine. Linux only."""

import asyncio
import contextlib
import re
import resource
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks import wire
from benchmarks.measure import FEWEST_TURNS, KIB, MIB, Row
from devcluster.setup.web import nginx
from kvseal.gate.identity.issuing import new_key
from tests.gate.rig import ACME, unstarted
from tests.support.processes import eventually, free_port, listening, running

PROMPT_BYTES = 32 * KIB
REQUESTS_A_TURN = 200
ALLOWED_DELAY = 0.002
BUSY_STREAMS, TOKENS_A_TURN = 64, 50
OPEN_STREAMS, ALLOWED_MEMORY = 2000, 300 * MIB
EARLY_TOKENS = 40
KEY_FILES, IDLE_SECONDS, ALLOWED_IDLE, ALLOWED_REVOCATION = 10_000, 10, 0.02, 2
RESUMABLE = "X-Kvseal-Resumable: true"
NGINX = """
daemon off;
master_process off;
user {user} {group};
pid nginx.pid;
events {{ worker_connections 8192; }}
http {{
    access_log access.log;
    client_body_temp_path tmp; proxy_temp_path tmp;
    fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
    client_body_buffer_size 64k;
    keepalive_requests 1000000;
    upstream engine {{ server unix:{socket}; keepalive 64; }}
    server {{
        listen 127.0.0.1:{port};
        proxy_http_version 1.1;
        proxy_set_header Connection "";
        proxy_buffering off;
        location / {{ proxy_pass http://engine; }}
    }}
}}
"""


@dataclass(frozen=True)
class Proxy:
    pid: int
    port: int

    def connect(self):
        return asyncio.open_connection("127.0.0.1", self.port)

    def cpu_seconds(self):
        return time.clock_gettime((~self.pid << 3) | 2)  # what clock_getcpuclockid(3) gives

    def memory(self):
        status = Path(f"/proc/{self.pid}/status").read_text()
        return KIB * int(re.search(r"VmRSS:\s*(\d+)", status)[1])


def rows(seconds):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    nginx()  # its installer has an event loop of its own
    return [*asyncio.run(_rows(seconds)), *_many_keys(seconds)]


def _many_keys(seconds):
    """An idle gate with a file for each of many tenants, and how soon it refuses a revoked key."""
    with unstarted() as rig:
        keys = [new_key() for _ in range(KEY_FILES)]
        for number, key in enumerate(keys):
            (rig.keys / f"tenant-{number}").write_text(key)
        with running([*rig.command, *rig.identity], rig.log, rig.env) as process:
            eventually(lambda: rig.admin("/healthz").status == 200)
            gate, shares, delays = Proxy(process.pid, rig.port), [], []
            for _ in _turns(seconds):
                before = gate.cpu_seconds()
                time.sleep(IDLE_SECONDS)
                shares.append((gate.cpu_seconds() - before) / IDLE_SECONDS)
            for number, _ in enumerate(_turns(seconds)):
                began = time.monotonic()
                (rig.keys / f"tenant-{number}").write_text(new_key())
                eventually(lambda at=number: rig.ask(key=keys[at]).status == 401, interval=0.01)
                delays.append(time.monotonic() - began)
    return [
        Row(
            f"gate: share of a core while idle, with {KEY_FILES:,} key files",
            f"{statistics.median(shares):.1%}",
            f"limit {ALLOWED_IDLE:.0%}",
            [share / ALLOWED_IDLE for share in shares],
            at_most=1,
        ),
        Row(
            "gate: the same, from revoking a key to its refusal",
            f"{statistics.median(delays):.2f} s",
            f"limit {ALLOWED_REVOCATION} s",
            [delay / ALLOWED_REVOCATION for delay in delays],
            at_most=1,
        ),
    ]


async def _rows(seconds):
    engine = wire.Engine()
    with unstarted() as rig:
        socket = rig.folder / "engine.sock"
        async with (
            await asyncio.start_unix_server(engine.serve, socket),
            _proxies(rig, socket) as (gate, peer),
        ):
            return [
                *await _first_token(engine, socket, gate, peer, seconds),
                await _relaying(engine, gate, peer, seconds),
                *await _memory(engine, gate, peer),
                # Last, because what it keeps for a resume would count as memory.
                await _relaying(engine, gate, peer, seconds, RESUMABLE),
            ]


@contextlib.asynccontextmanager
async def _proxies(rig, socket):
    port, config = free_port(), rig.folder / "nginx.conf"
    owner = {"user": rig.folder.owner(), "group": rig.folder.group()}
    config.write_text(NGINX.format(port=port, socket=socket, **owner))
    command = [nginx(), "-p", rig.folder, "-c", config, "-e", "stderr"]
    with (
        running([*rig.command, *rig.identity], rig.log, rig.env) as gate,
        running(command, rig.folder / "nginx.log") as peer,
    ):
        await asyncio.to_thread(
            eventually, lambda: listening(port) and rig.admin("/readyz").status == 200
        )
        yield Proxy(gate.pid, rig.port), Proxy(peer.pid, port)


def _turns(seconds):
    end, count = time.monotonic() + seconds, 0
    while count < FEWEST_TURNS or time.monotonic() < end:
        yield
        count += 1


async def first_token_delays(engine, connections, data):
    """One turn: each connection's waits for a first token, taken in rotation."""
    delays = [[] for _ in connections]
    for _ in range(REQUESTS_A_TURN):
        for connection, own in zip(connections, delays, strict=True):
            started = time.perf_counter()
            stream = await engine.open_stream(connection, data)
            own.append(time.perf_counter() - started)
            await stream.finish()
    return delays


async def _first_token(engine, socket, gate, peer, seconds):
    """What each proxy adds to the wait of a client that goes straight to the engine."""
    data, turns = wire.request(PROMPT_BYTES, ACME), []
    connections = [await asyncio.open_unix_connection(socket)]
    connections += [await gate.connect(), await peer.connect()]
    for _ in _turns(seconds):
        delays = await first_token_delays(engine, connections, data)
        turns.append([statistics.quantiles(own, n=100) for own in delays])
    for _, writer in connections:
        writer.close()
    return [_added(turns, 50), _added(turns, 99, at_most=1)]


def _added(turns, percentile, at_most=None):
    at = percentile - 1
    added = [(gate[at] - direct[at], peer[at] - direct[at]) for direct, gate, peer in turns]
    ours, theirs = map(statistics.median, zip(*added, strict=True))
    return Row(
        f"gate: added to the first token at p{percentile}, 32 KiB prompt",
        f"{ours * 1e3:.2f} ms",
        f"limit {ALLOWED_DELAY * 1e3:.0f} ms; nginx {theirs * 1e3:.2f} ms",
        [mine / ALLOWED_DELAY for mine, _ in added],
        at_most=at_most,
    )


@contextlib.asynccontextmanager
async def _streams(engine, proxy, count, data):
    streams = [await engine.open_stream(await proxy.connect(), data) for _ in range(count)]
    try:
        yield streams
    finally:
        for stream in streams:
            stream.close()


async def _pass_tokens(streams, count):
    async def one(stream):
        for _ in range(count):
            await stream.pass_token()

    await asyncio.gather(*map(one, streams))


async def _relaying(engine, gate, peer, seconds, *headers):
    """By the proxy's own CPU time, so it does not matter that the two ends need a core too."""

    async def rate(proxy, streams):
        before = proxy.cpu_seconds()
        await _pass_tokens(streams, TOKENS_A_TURN)
        return len(streams) * TOKENS_A_TURN / (proxy.cpu_seconds() - before)

    data = wire.request(KIB, ACME, *headers)
    async with (
        _streams(engine, gate, BUSY_STREAMS, data) as ours,
        _streams(engine, peer, BUSY_STREAMS, data) as theirs,
    ):
        rates = [(await rate(gate, ours), await rate(peer, theirs)) for _ in _turns(seconds)]
    our_rate, peer_rate = map(statistics.median, zip(*rates, strict=True))
    return Row(
        f"gate: {'resumable ' if headers else ''}chunks a second a core",
        f"{our_rate:,.0f}",
        f"nginx {peer_rate:,.0f}",
        [mine / other for mine, other in rates],
        at_least=None if headers else 0.33,
    )


async def _memory(engine, gate, peer):
    async def sizes(proxy, streams, tokens):
        found = []
        for _ in range(tokens):
            await _pass_tokens(streams, 1)
            found.append(proxy.memory())
        return found[-FEWEST_TURNS:]

    data = wire.request(PROMPT_BYTES, ACME)
    async with _streams(engine, peer, OPEN_STREAMS, data) as streams:
        theirs = max(await sizes(peer, streams, FEWEST_TURNS))
    async with _streams(engine, gate, OPEN_STREAMS, data) as streams:
        early = max(await sizes(gate, streams, EARLY_TOKENS))
        late = await sizes(gate, streams, 9 * EARLY_TOKENS)
    return [
        Row(
            f"gate: memory with {OPEN_STREAMS:,} open streams",
            f"{max(late) / MIB:.0f} MiB",
            f"limit {ALLOWED_MEMORY // MIB} MiB; nginx {theirs / MIB:.0f} MiB",
            [size / ALLOWED_MEMORY for size in late],
            at_most=1,
        ),
        Row(
            f"gate: the same after {10 * EARLY_TOKENS} tokens each",
            f"{max(late) / MIB:.1f} MiB",
            f"after {EARLY_TOKENS}, {early / MIB:.1f} MiB",
            [size / early for size in late],
            at_most=1.01,
        ),
    ]
