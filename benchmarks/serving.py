"""Live servers, and `vllm bench serve` to drive two of them in turns. It suits any engine."""

import contextlib
import itertools
import json
import os
import secrets
import shutil
import statistics
import subprocess
import sys
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import load_file, save_file

from benchmarks.measure import Row
from devcluster.setup.cache import CHECKOUT
from devcluster.setup.models import model_folder
from kvseal.core.policy import Policy
from tests.support.processes import eventually, free_port, running
from tests.vllm import pod

NAME = "bench"
KEYS = {f"tenant-{number}": f"sk-{secrets.token_hex(16)}" for number in range(4)}
ALLOWED_DELAY_MS = 2
STOP_SECONDS = 40


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen
    log: Path
    port: int
    health: str

    def wait(self):
        def healthy():
            if self.process.poll() is not None:
                raise RuntimeError(f"a server has stopped:\n{self.log.read_text()[-8000:]}")
            return _get(self.health) is not None

        eventually(healthy, timeout=900, interval=0.5)


@dataclass(frozen=True)
class Sealed(Server):
    """`kvseal serve`: the gate, and the patched engine."""

    admin: str
    state: Path

    def set_policy(self, **settings):
        policy = Policy(**settings)
        (self.state / "draft").write_bytes(policy.dumps())
        (self.state / "draft").replace(self.state / "policy.json")
        status = f"{self.admin}/status"
        eventually(lambda: json.loads(_get(status))["engine"]["policy"] == policy.digest)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(_get(f"{self.admin}/metrics"))
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )


@contextlib.contextmanager
def stock(folder, command, env):
    """`command` lacks only its port. Like `sealed`, it does not wait for the start."""
    log = folder / f"stock-{(port := free_port())}.log"
    with running([*command, "--host=127.0.0.1", f"--port={port}"], log, env) as process:
        yield Server(process, log, port, f"http://127.0.0.1:{port}/health")


@contextlib.contextmanager
def sealed(folder, model, flags, engine_args, env, state=None):
    """Replicas of one fleet share their `state`."""
    port, admin_port = free_port(), free_port()
    state = state or folder / f"sealed-{port}"
    (keys := state / "keys").mkdir(parents=True, exist_ok=True)
    for tenant, key in KEYS.items():
        (keys / tenant).write_text(key)
    command = [Path(sys.executable).with_name("kvseal"), "serve", model, f"--name={NAME}", *flags]
    command += [f"--port={port}", f"--admin-port={admin_port}", f"--state={state}"]
    command += [f"--api-keys={keys}", "--", *engine_args]
    admin, log = f"http://127.0.0.1:{admin_port}", state / f"{port}.log"
    with running(command, log, env) as process:
        try:
            yield Sealed(process, log, port, f"{admin}/readyz", admin, state)
        finally:
            # The engine is in a session of its own, and only `kvseal serve` can end it.
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(STOP_SECONDS)


def relayed(folder, server):
    command = [sys.executable, "-m", "benchmarks.bare_relay", server.port]
    return stock(folder, command, os.environ | {"PYTHONPATH": str(CHECKOUT)})


def one_layer(folder):
    """The model, cut down so that what kvseal adds stands out. Its answers are nonsense."""
    whole, cut = model_folder(), folder / "one-layer"
    shutil.copytree(whole, cut, ignore=shutil.ignore_patterns("*.safetensors"))
    weights = load_file(whole / "model.safetensors").items()
    kept = {name: one for name, one in weights if ".layers." not in name or ".layers.0." in name}
    save_file(kept, cut / "model.safetensors", {"format": "pt"})
    config = json.loads((whole / "config.json").read_text()) | {"num_hidden_layers": 1}
    (cut / "config.json").write_text(json.dumps(config))
    return cut


@dataclass(frozen=True)
class Traffic:
    """Random prompts. With a `prefix`, all begin alike."""

    requests: int
    at_once: int
    prompt: int
    answer: int
    prefix: int = 0

    def flags(self):
        return [
            *(f"--num-prompts={self.requests}", f"--max-concurrency={self.at_once}"),
            *(f"--random-input-len={self.prompt}", f"--random-output-len={self.answer}"),
            *(f"--random-prefix-len={self.prefix}", "--dataset-name=random"),
        ]


class Driver:
    def __init__(self, process, log):
        self._process, self._log, self._seeds = process, log, itertools.count(1)

    def run(self, server, traffic, seed=0, warm_up=False):
        """The same seed gives the same prompts. To `warm_up`, each tenant sends the first."""
        flags = [f"--base-url=http://127.0.0.1:{server.port}", f"--model={model_folder()}"]
        flags += [f"--served-model-name={NAME}", f"--seed={seed}", "--ignore-eos", "--disable-tqdm"]
        flags += ["--temperature=0", f"--num-warmups={len(KEYS) * warm_up}", *traffic.flags()]
        print(json.dumps([list(KEYS.values()), flags]), file=self._process.stdin, flush=True)
        result = json.loads(self._process.stdout.readline() or "{}")
        if result.get("completed") != traffic.requests:
            raise RuntimeError(f"vllm bench serve failed:\n{self._log.read_text()[-4000:]}")
        return result

    def turns(self, ours, peer, traffic, seconds, fewest=3):
        """Pairs of results, ours first. Each turn has new prompts, and both servers get them."""
        turns, end = [], time.monotonic() + seconds
        while len(turns) < fewest or time.monotonic() < end:
            seed, order = next(self._seeds), (ours, peer) if len(turns) % 2 else (peer, ours)
            results = {
                one: self.run(one, traffic, seed, warm_up=one is ours and traffic.prefix > 0)
                for one in order
            }
            turns.append((results[ours], results[peer]))
        return turns


@contextlib.contextmanager
def driving(folder):
    command = [pod.python(), "-m", "benchmarks.bench_serve"]
    env = pod.engine_env(folder, PYTHONPATH=str(CHECKOUT), HF_HUB_OFFLINE="1")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        (log := folder / "driver.log").open("w") as output,
        subprocess.Popen(command, env=env, stderr=output, **pipes) as process,
    ):
        try:
            yield Driver(process, log)
        finally:
            process.kill()


def throughput(name, turns, peer="stock", at_least=None):
    ours, theirs = _column(turns, "total_token_throughput")
    rates = [f"{statistics.median(one):,.0f} tokens/s" for one in (ours, theirs)]
    ratios = [mine / other for mine, other in zip(ours, theirs, strict=True)]
    return Row(f"{name} ({len(turns)} turns)", rates[0], f"{peer} {rates[1]}", ratios, at_least)


def first_token_gain(name, turns, peer, at_least=None):
    ours, theirs = _column(turns, "median_ttft_ms")
    ratios = [other / mine for mine, other in zip(ours, theirs, strict=True)]
    name = f"{name} ({len(turns)} turns)"
    return Row(name, _millis(ours), f"{peer} {_millis(theirs)}", ratios, at_least)


def first_token_delay(name, turns, at_most=None):
    """As a share of the delay that is allowed."""
    ours, theirs = _column(turns, "median_ttft_ms")
    added = [mine - other for mine, other in zip(ours, theirs, strict=True)]
    return Row(
        f"{name} ({len(turns)} turns)",
        f"{statistics.median(added):.2f} ms more",
        f"limit {ALLOWED_DELAY_MS} ms; stock takes {_millis(theirs)}",
        [delay / ALLOWED_DELAY_MS for delay in added],
        at_most=at_most,
    )


def _column(turns, name):
    return ([result[name] for result in side] for side in zip(*turns, strict=True))


def _millis(times):
    return f"{statistics.median(times):,.1f} ms"


def _get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        url, timeout=30
    ) as reply:
        return reply.read().decode()
