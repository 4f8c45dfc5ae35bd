"""`make demo`. Every figure is a live result, and a claim that does not hold ends the run."""

import signal
import statistics
import time
import zlib

from devcluster import images
from devcluster.bare import exports
from devcluster.client import CommandFailed
from devcluster.cluster import dev_cluster
from devcluster.demo.asking import WORDS, Answer, long_prompt
from devcluster.demo.steps import Steps

STAMPS = ("KVSEAL_IMAGE_DIGEST", "KVSEAL_WEIGHTS_SHA256", "KVSEAL_TOKENIZER_SHA256")
CONVERSATIONS = 8
STARTED = time.monotonic()


def run(*, keep: bool) -> None:
    _heading("Starting etcd, Kubernetes and a local node")
    with dev_cluster() as cluster:
        steps = Steps(cluster, images.KVSEAL, lambda note: _say(f"... {note}"))
        _say("$ helm install kvseal charts/kvseal")
        cluster.install_operator(images.KVSEAL)
        revision = _deploy(steps)
        prompt = _isolate(steps)
        _inspect_store(steps, revision)
        _rotate(steps, prompt)
        _route(steps)
        _swap(steps, revision)
        _heading("Done")
        if keep:
            _stay_up(steps)


def _deploy(steps: Steps) -> str:
    _heading("1. One resource becomes a measured, running deployment")
    _say("$ kubectl apply -f examples/", steps.apply_examples())
    steps.hold_epoch()
    steps.start_stock()
    revision: str = steps.ready()["revision"]["id"]
    _say("$ kubectl get sid", steps.cluster.kubectl("get", "sid"))
    stamps = steps.stamps()
    _say("In the pod's env:", *(f"  {name}={stamps[name]}" for name in STAMPS))
    return revision


def _isolate(steps: Steps) -> str:
    _heading("2. A tenant hits its own cache, and nobody else's")
    prompt, seen = long_prompt(), {}
    for server, (acme, zephyr) in {
        "kvseal": steps.tenants(),
        "stock": steps.stock_tenants(),
    }.items():
        # An engine's first request is slow for reasons of its own.
        acme.ask(long_prompt(200))
        seen[server] = [acme.ask(prompt), acme.ask(prompt), zephyr.ask(prompt)]
    steps.stop_stock()
    _say(f"{'':<34}{'cached tokens':>14}{'first token':>14}")
    for server, answers in seen.items():
        for who, answer in zip(("acme", "acme again", "zephyr, same prompt"), answers, strict=True):
            _say(f"{server + ' vLLM':<14}{who:<20}{_figures(answer)}")
    _require(seen["kvseal"][1].cached_tokens, "acme got a hit on its own prompt")
    _require(not seen["kvseal"][2].cached_tokens, "zephyr got none through kvseal")
    _require(seen["stock"][2].cached_tokens, "a stock engine gave zephyr acme's hit")
    return prompt


def _inspect_store(steps: Steps, revision: str) -> None:
    _heading("3. Redis holds only sealed entries")
    entries = steps.saved_entries(revision)
    first, words = entries[0], [word.encode() for word in (*WORDS, *steps.keys) if len(word) > 5]
    ratio = len(zlib.compress(first.value)) / len(first.value)
    _say(
        f"{len(entries)} entries, such as {first.key}",
        f"  {len(first.value):,} bytes, TTL {first.ttl} s, ending in {first.value[-16:].hex()}",
    )
    _require(all(entry.ttl > 0 for entry in entries), "every entry has a TTL")
    readable = any(word in entry.key.encode() + entry.value for entry in entries for word in words)
    _require(not readable, "none holds a word of the prompt or a tenant's name")
    _require(ratio > 0.999, f"an entry compresses to {ratio:.1%} of its size, as noise does")


def _rotate(steps: Steps, prompt: str) -> None:
    _heading("4. The key rotates with no restart")
    key, before = steps.ready()["keyId"], steps.lifetime()
    _say("$ kubectl kvseal rotate chat --wait", steps.cluster.kvseal("rotate", "chat", "--wait"))
    _require(steps.ready()["keyId"] != key, f"key {key} no longer seals")
    _require(steps.lifetime() == before, f"pod {before[0]} runs on, with {before[1]} restarts")
    cached = steps.tenants()[0].ask(prompt).cached_tokens
    _require(cached, f"acme still hits its cache ({cached} tokens)")


def _route(steps: Steps) -> None:
    _heading("5. On two replicas, each conversation is taken to its cache")
    _say("$ kubectl scale sid chat --replicas=2", steps.scale(2))
    steps.settle(2)
    acme, openings = steps.tenants()[0], [long_prompt(240) for _ in range(CONVERSATIONS)]
    firsts = [acme.ask(opening) for opening in openings]

    def counts() -> tuple[float, float]:
        in_engine = steps.metric("kvseal_prompt_tokens_total", tier="engine")
        return in_engine, steps.metric("kvseal_gate_hops_total", outcome="relayed")

    before, pairs = counts(), zip(openings, firsts, strict=True)
    seconds = [acme.ask(opening, first.text, "Go on.") for opening, first in pairs]
    in_engine, passed = (int(now - then) for now, then in zip(counts(), before, strict=True))
    _say(f"{f'mean of {CONVERSATIONS} conversations':<34}{'cached tokens':>14}{'first token':>14}")
    for turn, answers in {"first turn": firsts, "second turn": seconds}.items():
        _say(f"{turn:<34}{_figures(*answers)}")
    _say(f"The Service sent {passed} second turns to the wrong replica, whose gate passed them on.")
    warm = all(one.cached_tokens for one in seconds)
    held = in_engine == sum(one.cached_tokens for one in seconds)
    _require(warm and held, "every second turn hit its engine's own memory, and not the store")
    _say("$ kubectl scale sid chat --replicas=1", steps.scale(1))
    steps.settle(1)


def _swap(steps: Steps, old: str) -> None:
    _heading("6. A model swap purges the old model's cache")
    before = len(steps.entries(old))
    _say("$ kubectl apply -f examples/model-swap/", steps.swap_model())
    new = steps.ready()["revision"]
    purge = steps.purge_of(old)
    _say("$ kubectl get cachepurges", steps.cluster.kubectl("get", "cachepurges"))
    text = steps.tenants()[0].complete("The capital of France is")
    _require(new["id"] != old, f"revision {new['id']} serves {new['uri']}, and says {text!r}")
    _require(purge["status"]["outcome"] == "Verified", "the purge ran by itself, and is verified")
    left = len(steps.entries(old))
    _require(not left, f"{left} of the old revision's {before} entries are left")


def _stay_up(steps: Steps) -> None:
    acme, zephyr = steps.tenants()
    _say(
        "The cluster stays up until Ctrl-C. In another terminal:",
        f"  {exports(steps.cluster)}",
        f"  export OPENAI_BASE_URL={acme.url} ACME_KEY={acme.key} ZEPHYR_KEY={zephyr.key}",
        "  kubectl kvseal status chat",
        '  curl $OPENAI_BASE_URL/completions -H "Authorization: Bearer $ACME_KEY" \\',
        """    -H 'Content-Type: application/json' -d '{"model": "chat", "prompt": "Hello"}'""",
    )
    signal.pause()


def _figures(*answers: Answer) -> str:
    """Their means."""
    rows = ((one.cached_tokens, one.prompt_tokens, one.first_token_seconds) for one in answers)
    cached, tokens, seconds = map(statistics.fmean, zip(*rows, strict=True))
    return f"{f'{cached:.0f} of {tokens:.0f}':>14}{seconds * 1000:>11.0f} ms"


def _require(holds: object, claim: str) -> None:
    if not holds:
        raise CommandFailed(f"this should hold, and does not: {claim}")
    _say(f"ok: {claim}")


def _heading(text: str) -> None:
    minutes, seconds = divmod(int(time.monotonic() - STARTED), 60)
    print(f"\n[{minutes}:{seconds:02}] {text}", flush=True)


def _say(*texts: str) -> None:
    for line in "\n".join(text.rstrip() for text in texts).splitlines():
        print(f"    {line}", flush=True)
