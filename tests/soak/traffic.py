"""The tenants and their requests, all of which follow from the seed.

A prompt is a document that all tenants share, then the tenant's marker, then a question. So a
tenant often sends what another has just had cached.
"""

import contextlib
import functools
import http.client
import itertools
import json
import math
import random
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tokenizers import Tokenizer

from devcluster.setup.models import tiny_model
from devcluster.setup.tiny import WORDS

TENANTS, DOCUMENTS = 24, 12
A_SECOND = 4
# So many long answers at once do not fit in the pools, and some are pre-empted.
BURST, LONG = 16, 48


@dataclass(frozen=True)
class Tenant:
    name: str
    key: str
    marker: str


@dataclass(frozen=True)
class Ask:
    tenant: Tenant
    prompt: str
    max_tokens: int = 2
    stream: bool = False
    abort: bool = False


@dataclass
class Request:
    """What a client saw. `cached` stays None if the reply did not reach its end."""

    tenant: str
    tokens: tuple
    began: float
    ended: float = math.inf
    id: str | None = None
    cached: int | None = None
    logprob: float | None = None
    aborted: bool = False
    failure: str | None = None


@functools.cache
def tokenizer():
    return Tokenizer.from_file(str(tiny_model() / "tokenizer.json"))


def headers_of(tenant):
    return {"Authorization": f"Bearer {tenant.key}", "Content-Type": "application/json"}


def tenants_of(seed, count=TENANTS):
    chance = random.Random(f"{seed} tenants")
    return [
        Tenant(*(f"{kind}{chance.randbytes(8).hex()}" for kind in ("corp", "sk-", "marker")))
        for _ in range(count)
    ]


def asks_of(seed, block):
    """Without end: the seconds to wait, and what to ask then."""
    chance, tenants = random.Random(f"{seed} traffic"), tenants_of(seed)
    lengths = [chance.randint(2 * block + 6, 5 * block + 10) for _ in range(DOCUMENTS)]
    documents = [" ".join(chance.choices(WORDS, k=length)) for length in lengths]
    # One conversation never pauses, so that only the epoch can end it.
    steady = tenants[0], documents[0]
    recent = deque([steady], maxlen=16)

    def ask(**how):
        own, stranger = chance.choice(recent), chance.choice(tenants)
        choices = [steady, own, (stranger, own[1]), (stranger, chance.choice(documents))]
        ((tenant, document),) = chance.choices(choices, weights=[2, 9, 5, 4])
        recent.append((tenant, document))
        question = f" {chance.choice(WORDS[:2])}" * block
        return Ask(tenant, f"{document}\n{tenant.marker}{question}?", **how)

    for count in itertools.count(1):
        gap = chance.expovariate(A_SECOND)
        if count % 200 == 0:
            yield from ((0, ask(max_tokens=LONG)) for _ in range(BURST))
        elif chance.random() < 0.08:
            yield gap, ask(max_tokens=200, stream=True, abort=True)
        else:
            yield gap, ask(max_tokens=chance.randint(1, 4), stream=chance.random() < 0.5)


class Traffic:
    """Each request has a connection of its own through the Service, and is never sent again."""

    def __init__(self, asks, address, requests):
        self._asks, self._address, self._requests = asks, address, requests

    @contextlib.contextmanager
    def flowing(self):
        done, room = threading.Event(), threading.Semaphore(2 * BURST)

        def send_all():
            for gap, ask in self._asks:
                if done.wait(gap):
                    return
                # A slow machine then gets fewer requests, and no queue that grows without end.
                room.acquire()
                clients.submit(self._send, ask).add_done_callback(lambda _: room.release())

        with ThreadPoolExecutor(1 + 2 * BURST) as clients:
            sending = clients.submit(send_all)
            try:
                yield
            finally:
                done.set()
                sending.result()

    def _send(self, ask):
        tokens = tuple(tokenizer().encode(ask.prompt).ids)
        self._requests.append(request := Request(ask.tenant.name, tokens, time.monotonic()))
        body = {"model": "chat", "prompt": ask.prompt, "max_tokens": ask.max_tokens}
        body |= {"temperature": 0, "logprobs": 0, "ignore_eos": True}
        if ask.stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        connection = http.client.HTTPConnection(*self._address, timeout=180)
        try:
            connection.request("POST", "/v1/completions", json.dumps(body), headers_of(ask.tenant))
            with connection.getresponse() as reply:
                _read(reply, ask, request)
        except Exception as error:
            request.failure = repr(error)
        finally:
            connection.close()
            request.ended = time.monotonic()


def _read(reply, ask, request):
    request.id = reply.getheader("X-Request-Id")
    assert reply.status == 200, (reply.status, reply.read())
    events = (line.removeprefix(b"data:") for line in reply if line.startswith(b"data: {"))
    usage = None
    for part in map(json.loads, events if ask.stream else [reply.read()]):
        assert "error" not in part, part
        if request.logprob is None:
            request.logprob = part["choices"][0]["logprobs"]["token_logprobs"][0]
        if ask.abort:
            request.aborted = True
            return
        usage = part.get("usage")
    assert usage, "the reply broke off"
    counts = usage["prompt_tokens"], usage["completion_tokens"]
    assert counts == (len(request.tokens), ask.max_tokens), usage
    request.cached = usage["prompt_tokens_details"]["cached_tokens"]
