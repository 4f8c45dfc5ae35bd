"""The whole product, beside stock vLLM. `vllm bench serve` drives both."""

import contextlib
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks import serving
from benchmarks.serving import KEYS, Traffic, first_token_delay, first_token_gain, throughput
from devcluster.setup.models import model_folder
from tests.support.processes import eventually
from tests.vllm import pod
from tests.vllm.store import Store

BLOCK, STORED = 32, 2048
ONE_AT_A_TIME = Traffic(requests=15, at_once=1, prompt=32, answer=2)
FROM_THE_STORE = Traffic(requests=1, at_once=1, prompt=STORED + BLOCK // 2, answer=1)
UNCACHED = "stock, no prefix cache,"


@dataclass(frozen=True)
class Setup:
    """Each pool is so small that blocks are evicted, and so zeroed, all the time."""

    args: str
    new: Traffic
    shared: Traffic


SETUPS = {
    "cpu": Setup(
        "--enforce-eager --dtype=float32 --num-gpu-blocks-override=67",
        Traffic(requests=8, at_once=8, prompt=40, answer=16),
        Traffic(requests=8, at_once=4, prompt=24, answer=8, prefix=256),
    ),
    # With the pool's size given, vLLM does not profile, so engines can share a GPU as they start.
    "cuda": Setup(
        f"--kv-cache-memory-bytes={4 << 30} --gpu-memory-utilization=0.15 --max-num-seqs=128",
        Traffic(requests=256, at_once=128, prompt=512, answer=128),
        Traffic(requests=256, at_once=64, prompt=24, answer=32, prefix=1536),
    ),
}


class Servers:
    def __init__(self, folder, device, *more):
        self._folder = folder
        self._args = [f"--block-size={BLOCK}", "--max-model-len=2112", *SETUPS[device].args.split()]
        self._args += more
        self._env = pod.engine_env(folder, TMPDIR=str(folder))
        if device == "cpu":
            self._env["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # a process less, as on one GPU
        else:
            del self._env["TORCHDYNAMO_DISABLE"]

    def stock(self, model, *more):
        command = [pod.python(), "-m", "vllm.entrypoints.cli.main", "serve", model, *self._args]
        command += [f"--served-model-name={serving.NAME}", *more]
        return serving.stock(self._folder, command, self._env)

    def sealed(self, model, *flags):
        flags = [f"--engine-python={pod.python()}", *flags]
        return serving.sealed(self._folder, model, flags, self._args, self._env)


def rows(seconds, device):
    """A turn takes seconds, so each comparison runs for many times as long as others do."""
    with tempfile.TemporaryDirectory(prefix="kvseal-") as name, contextlib.ExitStack() as stack:
        folder, setup = Path(name), SETUPS[device]
        driver, servers = stack.enter_context(serving.driving(folder)), Servers(folder, device)

        @contextlib.contextmanager
        def warmed(sealed, stock):
            with sealed as ours, stock as peer:
                for server in (ours, peer):
                    server.wait()
                driver.turns(ours, peer, setup.new, 0, fewest=1)
                yield ours, peer

        cut, whole = serving.one_layer(folder), model_folder()
        with warmed(servers.sealed(cut), servers.stock(cut)) as pair:
            yield from _overhead(driver, *pair, folder, setup, seconds)
        with warmed(servers.sealed(whole), servers.stock(whole)) as pair:
            yield from _policies(driver, *pair, setup, seconds)
        (store := Store(folder)).start()
        stack.callback(store.stop)
        stored = servers.sealed(whole, f"--store={store.url}")
        with warmed(stored, servers.stock(whole, "--no-enable-prefix-caching")) as pair:
            yield from _reuse(driver, *pair, setup, seconds)


def _overhead(driver, ours, stock, folder, setup, seconds):
    turns = driver.turns(ours, stock, ONE_AT_A_TIME, 24 * seconds)
    yield first_token_delay("first token, one layer", turns, at_most=1)
    with serving.relayed(folder, stock) as relay:
        relay.wait()
        turns = driver.turns(relay, stock, ONE_AT_A_TIME, 12 * seconds)
    yield first_token_delay("limit: stock behind a bare aiohttp relay", turns)
    yield throughput("throughput, one layer", driver.turns(ours, stock, setup.new, 4 * seconds))


def _policies(driver, ours, stock, setup, seconds):
    # Telling 98% from 100% takes more turns.
    yield throughput(
        "throughput", driver.turns(ours, stock, setup.new, 90 * seconds), at_least=0.98
    )
    for name, policy in {
        "Immediate": {"scrub": "Immediate"},
        f"PerBoundary, {len(KEYS)} tenants": {"batching": "PerBoundary"},
    }.items():
        ours.set_policy(**policy)
        yield throughput(f"throughput, {name}", driver.turns(ours, stock, setup.new, 5 * seconds))


def _reuse(driver, ours, uncached, setup, seconds):
    """Here kvseal has a store, which costs it a look-up for each prompt."""
    turns = driver.turns(ours, uncached, setup.shared, 5 * seconds)
    yield throughput("throughput, shared prefix", turns, UNCACHED)
    yield first_token_gain("first token, shared prefix", turns, UNCACHED)
    turns = driver.turns(ours, uncached, setup.new, 5 * seconds)
    yield throughput("throughput, saving every block", turns, UNCACHED)

    # Or the engine would keep the prompt, and never ask the store for it.
    ours.set_policy(scrub="Immediate")
    written, turns = ours.metric("kv_write_total"), []
    driver.run(ours, FROM_THE_STORE)
    eventually(lambda: ours.metric("kv_write_total") >= written + STORED // BLOCK)
    loaded = ours.metric("kvseal_prompt_tokens_total", tier="store")
    for _ in range(3):
        turns.append((driver.run(ours, FROM_THE_STORE), driver.run(uncached, FROM_THE_STORE)))
    assert ours.metric("kvseal_prompt_tokens_total", tier="store") == loaded + len(turns) * STORED
    yield first_token_gain("first token, 2k prompt in the store", turns, UNCACHED, at_least=5)
