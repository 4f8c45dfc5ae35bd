"""Chats on three real replicas with no store: kvseal, and stock vLLM, each behind a Service.

Six engines do not fit on a small machine, so one fleet runs after the other.
"""

import contextlib
import random
import statistics
import tempfile
from pathlib import Path

from benchmarks import serving
from benchmarks.measure import Row
from devcluster.demo.asking import WORDS, Tenant
from devcluster.setup.models import model_folder
from tests.support.processes import eventually, free_port
from tests.vllm import pod

REPLICAS, ROUNDS, CHATS, TURNS = 3, 3, 4, 4
OPENING_WORDS, TURN_WORDS = 500, 50
# Each pool holds every chat, so stock loses nothing to eviction.
ENGINE_ARGS = ["--enforce-eager", "--dtype=float32", "--block-size=32", "--max-model-len=1024"]
ENGINE_ARGS += ["--num-gpu-blocks-override=320"]


def rows(_):
    ours, theirs = _later_turns(_sealed), _later_turns(_stock)

    def row(name, form, of, at_most=None):
        means = [[statistics.fmean(map(of, one)) for one in side] for side in (ours, theirs)]
        mine, other = (form.format(statistics.fmean(side)) for side in means)
        ratios = [a / b for a, b in zip(*means, strict=True)]
        name = f"later turns on {REPLICAS} real replicas: {name}"
        return Row(name, mine, f"stock behind a Service {other}", ratios, at_most=at_most)

    yield row("first token, mean", "{:,.0f} ms", lambda one: 1000 * one.first_token_seconds, 0.5)
    yield row("tokens computed, mean", "{:,.0f}", lambda one: one.prompt_tokens - one.cached_tokens)


def _later_turns(start):
    """For each round, the answers to every turn but a chat's first. Both fleets get the same."""
    with tempfile.TemporaryDirectory(prefix="kvseal-") as name, contextlib.ExitStack() as stack:
        env = pod.engine_env(Path(name), TMPDIR=name, VLLM_ENABLE_V1_MULTIPROCESSING="0")
        urls = [f"http://127.0.0.1:{one.port}/v1" for one in start(Path(name), env, stack)]
        chance, keys, rounds = random.Random(0), list(serving.KEYS.values()), []

        def text(words):
            return " ".join(chance.choices(WORDS, k=words))

        for url in urls * 2:
            Tenant(url, keys[0], serving.NAME).ask(text(TURN_WORDS))
        for _ in range(ROUNDS):
            chats, answers = [[text(OPENING_WORDS)] for _ in range(CHATS)], []
            for _ in range(TURNS):
                for key, chat in zip(keys, chats, strict=True):
                    # A Service picks a replica at random for each connection.
                    answers.append(Tenant(chance.choice(urls), key, serving.NAME).ask(*chat))
                    chat += [answers[-1].text, text(TURN_WORDS)]
            rounds.append(answers[CHATS:])
        return rounds


def _sealed(folder, env, stack):
    ports, state, servers = [free_port() for _ in range(REPLICAS)], folder / "state", []
    flags = [f"--engine-python={pod.python()}", "--siblings", *(f"127.0.0.1:{n}" for n in ports)]
    for port in ports:
        own, env = [*flags, f"--replica-port={port}"], env | {"KVSEAL_POD_IP": "127.0.0.1"}
        server = serving.sealed(folder, model_folder(), own, ENGINE_ARGS, env, state)
        servers.append(stack.enter_context(server))
        # The first makes the keyring and the revision.
        eventually(lambda: any(one.read_text() for one in state.glob("revisions/*")), timeout=300)
    for server in servers:
        server.wait()
    eventually(lambda: all(one.metric("kvseal_gate_siblings") == REPLICAS - 1 for one in servers))
    return servers


def _stock(folder, env, stack):
    command = [pod.python(), "-m", "vllm.entrypoints.cli.main", "serve", model_folder()]
    command += [
        *ENGINE_ARGS,
        f"--served-model-name={serving.NAME}",
        "--enable-prompt-tokens-details",
    ]
    servers = [stack.enter_context(serving.stock(folder, command, env)) for _ in range(REPLICAS)]
    for server in servers:
        server.wait()
    return servers
