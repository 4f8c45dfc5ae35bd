"""What a grammar costs on vLLM with the gate and the trial, beside stock vLLM.

The model has one layer and a real vocabulary, and answers one token, so the grammar stands out.
"""

import itertools
import json
import statistics
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

from benchmarks import serving
from benchmarks.measure import Row
from benchmarks.serving import KEYS, NAME
from benchmarks.vllm import Servers
from tests.conformance.grammars import CRASHING, GROWING, json_format, memory_capped

FEWEST_TURNS = 3
REFUSAL_SECONDS = 2
USES = ("first use", "repeat", "another tenant's first use")
_unused = itertools.count()


def _fields(count, **limits):
    """A schema that no server has seen."""
    names = (f"field{next(_unused)}" for _ in range(count))
    return {"type": "object", "properties": {name: {"type": "string", **limits} for name in names}}


SCHEMAS = {
    "30 plain fields": lambda: _fields(30),
    # A length of its own each time, or stock would have the rule from the turn before.
    "one maxLength": lambda: _fields(1, maxLength=80 + next(_unused) % 41),
}


def rows(seconds):
    with tempfile.TemporaryDirectory(prefix="kvseal-") as name:
        servers, model = Servers(Path(name), "cpu"), serving.one_layer(Path(name))
        with servers.sealed(model) as ours, servers.stock(model) as stock:
            for server in (ours, stock):
                server.wait()
                _seconds(server, 0, _fields(1))
            for label, make in SCHEMAS.items():
                yield from _uses(label, make, ours, stock, seconds)
            # Stock is not sent these: the first takes all its memory, and the second crashes it.
            with memory_capped(ours.process.pid):
                yield _refusal("minItems 10^8", GROWING, ours)
                yield _refusal("30,000 nested parentheses", CRASHING, ours)


def _uses(label, make, ours, stock, seconds):
    turns, end = [], time.monotonic() + 5 * seconds
    while len(turns) < FEWEST_TURNS or time.monotonic() < end:
        schema = make()
        turns.append(
            [[_seconds(one, tenant, schema) for one in (ours, stock)] for tenant in (0, 0, 1)]
        )
    for use, pairs in zip(USES, zip(*turns, strict=True), strict=True):
        mine, theirs = map(statistics.median, zip(*pairs, strict=True))
        ratios = [one / other for one, other in pairs]
        yield Row(f"grammar, {label}, {use}", _ms(mine), f"stock {_ms(theirs)}", ratios)


def _refusal(label, schema, ours):
    fresh = (schema | {"title": str(next(_unused))} for _ in range(5))
    taken = [_seconds(ours, 0, one, status=400) for one in fresh]
    ratios = [one / REFUSAL_SECONDS for one in taken]
    median, limit = _ms(statistics.median(taken)), f"limit {_ms(REFUSAL_SECONDS)}"
    return Row(f"grammar, refusing {label}", median, limit, ratios, at_most=1)


def _seconds(server, tenant, schema, status=200):
    body = {"model": NAME, "prompt": "hi", "max_tokens": 1, "response_format": json_format(schema)}
    key = list(KEYS.values())[tenant]
    request = urllib.request.Request(
        f"http://127.0.0.1:{server.port}/v1/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json", "Authorization": f"Bearer {key}"},
    )
    started = time.perf_counter()
    try:
        answer = urllib.request.urlopen(request, timeout=300)
    except urllib.error.HTTPError as refusal:
        answer = refusal
    with answer:
        text = answer.read()
    assert answer.status == status, text
    return time.perf_counter() - started


def _ms(seconds):
    return f"{seconds * 1000:.0f} ms"
