"""What a request pays for being passed on: two real gates, and engines that answer at once."""

import asyncio
import contextlib
import statistics
import time

from benchmarks import wire
from benchmarks.gate import PROMPT_BYTES, REQUESTS_A_TURN, Proxy, first_token_delays
from benchmarks.measure import FEWEST_TURNS, Row
from tests.gate.rig import ACME, unstarted
from tests.support.processes import eventually, running

ALLOWED_DELAY = 0.0015
TOKENS_A_TURN = 1000


def rows(seconds):
    return asyncio.run(_rows(seconds))


async def _rows(seconds):
    engine, data = wire.Engine(), wire.request(PROMPT_BYTES, ACME)
    async with contextlib.AsyncExitStack() as stack:
        gates = await _start_two(engine, stack)
        home, entry = await _home_first(engine, gates, data)
        connections = [await home.connect(), await entry.connect()]
        for _, writer in connections:
            stack.callback(writer.close)
        return [
            await _first_token(engine, connections, data, seconds),
            await _work(engine, connections, data, home, entry),
            await _relaying(engine, connections[1], data, home, entry),
        ]


async def _start_two(engine, stack):
    rigs, gates = [stack.enter_context(unstarted()) for _ in range(2)], {}
    siblings = ["--siblings", *(f"127.0.0.1:{rig.replica_port}" for rig in rigs)]
    for rig in rigs:
        server = await asyncio.start_unix_server(engine.serve, rig.folder / "engine.sock")
        await stack.enter_async_context(server)
        command = [*rig.command, *rig.identity, *siblings]
        env = rig.env | {"KVSEAL_POD_IP": "127.0.0.1"}
        gates[rig] = Proxy(stack.enter_context(running(command, rig.log, env)).pid, rig.port)
    await asyncio.to_thread(eventually, lambda: all("1 of 1" in rig.log_text() for rig in rigs))
    return gates


async def _home_first(engine, gates, data):
    """The gate that serves this request, which alone logs it, and the one that passes it on."""
    first, second = gates
    stream = await engine.open_stream(await gates[first].connect(), data)
    await stream.finish()
    stream.client.close()
    [home] = await asyncio.to_thread(eventually, lambda: [r for r in gates if r.access_lines("")])
    return gates[home], gates[second if home is first else first]


async def _first_token(engine, connections, data, seconds):
    turns, end = [], time.monotonic() + seconds
    while len(turns) < FEWEST_TURNS or time.monotonic() < end:
        delays = await first_token_delays(engine, connections, data)
        turns.append(list(map(statistics.median, delays)))
    added = [passed_on - direct for direct, passed_on in turns]
    direct = statistics.median(direct for direct, _ in turns)
    return Row(
        "hop: added to the first token at p50, 32 KiB prompt",
        f"{statistics.median(added) * 1e3:.2f} ms",
        f"limit {ALLOWED_DELAY * 1e3} ms; {direct * 1e3:.2f} ms in all with no hop",
        [one / ALLOWED_DELAY for one in added],
        at_most=1,
    )


async def _work(engine, connections, data, home, entry):
    """Both gates' CPU time for a whole request. It leaves out the waits for a core."""

    async def spent(connection):
        before = home.cpu_seconds() + entry.cpu_seconds()
        for _ in range(REQUESTS_A_TURN):
            await (await engine.open_stream(connection, data)).finish()
        return (home.cpu_seconds() + entry.cpu_seconds() - before) / REQUESTS_A_TURN

    turns = [[await spent(connection) for connection in connections] for _ in range(FEWEST_TURNS)]
    direct, passed_on = map(statistics.median, zip(*turns, strict=True))
    return Row(
        "hop: the gates' CPU time for a request, 32 KiB prompt",
        f"{passed_on * 1e3:.2f} ms",
        f"no hop {direct * 1e3:.2f} ms",
        [passed_on / direct for direct, passed_on in turns],
    )


async def _relaying(engine, connection, data, home, entry):
    """By each gate's own CPU time, for the same chunks."""
    stream, rates = await engine.open_stream(connection, data), []
    for _ in range(FEWEST_TURNS):
        before = {gate: gate.cpu_seconds() for gate in (entry, home)}
        for _ in range(TOKENS_A_TURN):
            await stream.pass_token()
        rates.append([TOKENS_A_TURN / (g.cpu_seconds() - then) for g, then in before.items()])
    await stream.finish()
    passing, serving = map(statistics.median, zip(*rates, strict=True))
    return Row(
        "hop: chunks a second a core in the first gate, one stream",
        f"{passing:,.0f}",
        f"the serving gate {serving:,.0f}",
        [first / second for first, second in rates],
    )
