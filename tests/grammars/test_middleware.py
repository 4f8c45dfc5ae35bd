import asyncio
import json
from types import SimpleNamespace

import pytest

from kvseal import Keyring
from kvseal.core.pod import Pod
from kvseal.core.policy import Policy
from kvseal.core.salt import Salt
from kvseal.engines.api import admission
from kvseal.engines.grammars.middleware import GrammarTrials
from kvseal.engines.grammars.verdicts import Queue


@pytest.mark.parametrize(("replaced", "status"), [(False, 200), (True, 400)])
async def test_a_key_that_is_replaced_during_a_trial_sends_the_request_back_to_the_gate(
    monkeypatch, replaced, status
):
    rings, policy, sent = [Keyring.generate()], Policy(), []
    provenance = SimpleNamespace(revision="r")
    pod = SimpleNamespace(ring=lambda: rings[-1], policy=lambda: policy, provenance=provenance)
    monkeypatch.setattr(Pod, "from_env", lambda: pod)

    async def rehearse(_):
        rings.extend([Keyring.generate()] * replaced)
        return {"grammars": []}

    async def engine(scope, receive, send):
        await admission.answer(send, 200, b"{}")

    async def send(message):
        sent.append(message)

    trials = GrammarTrials(engine, compiler_of=None)
    trials._queue = Queue(rehearse)
    app = admission.Admission(trials, lambda _: SimpleNamespace(pod=pod, refusal=lambda: None))
    salt = Salt("11" * 8, 0, 0, "22" * 16).sign(rings[0], "r")
    body = json.dumps({"regex": "a", "cache_salt": salt}).encode()
    scope = {"type": "http", "method": "POST", "path": "/v1/completions"}
    await app(scope, admission.replaying(body, asyncio.Future), send)
    assert (sent[0]["status"], admission.SALT_REFUSED in sent[0]["headers"]) == (status, replaced)
