"""A busy engine's shares, through `kvseal serve` and beside the stock engine, on a CPU."""

import asyncio
import contextlib
import itertools
import random
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp

from benchmarks import serving
from benchmarks.measure import Row
from benchmarks.serving import KEYS, NAME
from devcluster.setup.sglang import CPU_ARGS
from kvseal.core.policy import TenantPolicy
from tests.sglang import pod as sglang
from tests.vllm import pod as vllm

SEATS, TOKENS, LONG = 64, 16384, 100
FLOOD, QUIET, *_ = KEYS
FLOODS = {
    "vLLM": {"300 long requests": [1] * 300, "one request with n = 512": [512]},
    # It takes no larger n.
    "SGLang": {"300 long requests": [1] * 300, "four requests with n = 128": [128] * 4},
}
VLLM_ARGS = ["--enforce-eager", "--dtype=float32", "--max-model-len=256", "--block-size=32"]
VLLM_ARGS += [f"--max-num-seqs={SEATS}", f"--num-gpu-blocks-override={TOKENS // 32}"]
SGLANG_ARGS = [*CPU_ARGS, "--context-length=256", "--page-size=16"]
SGLANG_ARGS += [f"--max-running-requests={SEATS}", f"--max-total-tokens={TOKENS}"]


def rows(seconds):
    for engine, servers in (("vLLM", _vllm), ("SGLang", _sglang)):
        with tempfile.TemporaryDirectory(prefix="kvseal-") as name:
            sealed, stock = servers(Path(name), serving.one_layer(Path(name)))
            with sealed as ours, stock as peer:
                for server in (ours, peer):
                    server.wait()
                yield from asyncio.run(_measure(engine, ours, peer, seconds))


def _vllm(folder, model):
    env = vllm.engine_env(folder, TMPDIR=str(folder), VLLM_ENABLE_V1_MULTIPROCESSING="0")
    stock = [vllm.python(), "-m", "vllm.entrypoints.cli.main", "serve", model, *VLLM_ARGS]
    return (
        serving.sealed(folder, model, [f"--engine-python={vllm.python()}"], VLLM_ARGS, env),
        serving.stock(folder, [*stock, f"--served-model-name={NAME}"], env),
    )


def _sglang(folder, model):
    env = sglang.engine_env(
        folder, TMPDIR=str(folder), SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION="0"
    )
    flags = ["--engine=sglang", f"--engine-python={sglang.python()}"]
    stock = [sglang.python(), "-m", "sglang.launch_server", f"--model-path={model}", *SGLANG_ARGS]
    return (
        serving.sealed(folder, model, flags, SGLANG_ARGS, env),
        serving.stock(folder, [*stock, f"--served-model-name={NAME}", "--skip-server-warmup"], env),
    )


class Client:
    def __init__(self, session, server):
        self._session, self._url = session, f"http://127.0.0.1:{server.port}/v1/completions"
        self._chance = random.Random(0)

    def _post(self, tenant, answer, **more):
        prompt = [self._chance.randrange(100, 40_000) for _ in range(16)]
        body = {"model": NAME, "prompt": prompt, "max_tokens": answer, "ignore_eos": True}
        body |= {"temperature": 1 if more.get("n", 1) > 1 else 0, **more}
        headers = {"Authorization": f"Bearer {KEYS[tenant]}"}
        return self._session.post(self._url, json=body, headers=headers, raise_for_status=True)

    async def complete(self, tenant, answer, **more):
        """Returns the tokens that were served."""
        async with self._post(tenant, answer, **more) as reply:
            return (await reply.json())["usage"]["total_tokens"]

    async def first_token(self, tenant):
        """The wait for it, and then the time of a step, from the tokens that follow."""
        sent = time.monotonic()
        async with self._post(tenant, 9, stream=True) as reply:
            times = [time.monotonic() async for line in reply.content if b'"choices"' in line]
        return times[0] - sent, (times[-1] - times[0]) / 8


async def _measure(engine, sealed, stock, seconds):
    limits = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
    async with aiohttp.ClientSession(**limits) as session:
        ours, peer = Client(session, sealed), Client(session, stock)
        found = [await _alone(engine, ours, peer, 30 * seconds)]
        for name, flood in FLOODS[engine].items():
            waits, (stocks,) = await _beside(ours, flood, 7), await _beside(peer, flood, 1)
            found.append(
                Row(
                    f"{engine}, a quiet tenant's first token beside {name}, in steps",
                    f"{statistics.median(wait for wait, _ in waits):.2f} s",
                    f"stock {stocks[0]:.1f} s",
                    [wait / step for wait, step in waits],
                    at_most=5,
                )
            )
        sealed.set_policy(tenants={FLOOD: TenantPolicy(weight=3)})
        return [*found, await _by_weight(engine, ours, 10 * seconds)]


async def _alone(engine, ours, peer, seconds):
    async def rate(client):
        began = time.monotonic()
        served = await asyncio.gather(*(client.complete(FLOOD, 24) for _ in range(2 * SEATS)))
        return {"total_token_throughput": sum(served) / (time.monotonic() - began)}

    turns, end = [], time.monotonic() + seconds
    while len(turns) < 4 or time.monotonic() < end:
        rates = {one: await rate(one) for one in ((ours, peer) if len(turns) % 2 else (peer, ours))}
        turns.append((rates[ours], rates[peer]))
    return serving.throughput(f"{engine}, one tenant alone", turns[1:], at_least=0.97)


async def _beside(client, flood, times):
    async with _running(client.complete(FLOOD, LONG, n=n) for n in flood):
        await asyncio.sleep(4)
        return [await client.first_token(QUIET) for _ in range(times)]


async def _by_weight(engine, client, seconds):
    served = dict.fromkeys((FLOOD, QUIET), 0)

    async def keep_asking(tenant, answers):
        for answer in answers:
            tokens = await client.complete(tenant, answer)
            served[tenant] += tokens

    answers = itertools.cycle(range(16, 48))
    async with _running(
        keep_asking(tenant, answers) for tenant in served for _ in range(SEATS + 8)
    ):
        marks = []
        for _ in range(4):
            await asyncio.sleep(seconds)
            marks.append(list(served.values()))
    shares = [(b[0] - a[0]) / (b[1] - a[1]) for a, b in itertools.pairwise(marks)]
    name = f"{engine}, two floods with weights 3 and 1, tokens as a share of 3 to 1"
    ratio = f"{statistics.median(shares):.2f} to 1"
    return Row(name, ratio, "", [share / 3 for share in shares], at_least=0.9, at_most=1.1)


@contextlib.asynccontextmanager
async def _running(calls):
    tasks = list(map(asyncio.create_task, calls))
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await asyncio.sleep(2)  # for the engine to see that they have gone
    for task in tasks:
        if not task.cancelled():
            task.result()
