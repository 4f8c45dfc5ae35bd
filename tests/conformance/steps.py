"""What several tests do to an engine."""

import contextlib
import json

from tests.support.processes import eventually
from tests.vllm.pod import BLOCK, salt_of, set_policy, signed, tokens


def apply(engine, env, **changes):
    digest = set_policy(env, **changes).digest
    done = {"policy": digest, "staleCached": 0, "staleHeld": 0}
    eventually(lambda: done.items() <= engine.status().items(), interval=0.02)


def cache(engine, salt, blocks=1):
    """Returns the prompt, and the blocks that it left in the pool."""
    before, prompt = engine.pool(), tokens(blocks * BLOCK + 3)
    assert engine.complete(prompt, salt, max_tokens=1).cached == 0
    eventually(lambda: len(engine.pool()) == len(before) + blocks)
    return prompt, dict(engine.pool().items() - before.items())


def scrubbed(engine, cause):
    return engine.metric("kvseal_blocks_scrubbed_total", cause=cause)


def empty(engine, env):
    """And go back to the usual policy."""
    apply(engine, env, enabled=False)
    eventually(lambda: not engine.pool())
    apply(engine, env)


def evict(engine, salt):
    """Give every block of the pool to new prompts."""
    for blocks in (7, 3):
        engine.complete(tokens(blocks * BLOCK + 1), salt, max_tokens=1)


def counted(engine, name, env, tenant):
    return engine.metric(name, tier="store", tenant=salt_of(env, tenant).tenant_label)


@contextlib.contextmanager
def in_flight(engine, prompt, salt):
    """A stream that runs all the while, and must then end well."""
    with contextlib.ExitStack() as stack:
        with engine.slowly():
            stream = stack.enter_context(engine.generating(prompt, salt, 3 * BLOCK))
            yield
        assert b'"finish_reason":"length"' in stream.read()


def steps_of_three_tenants(engine, env, batching):
    """The requests in each step, while each has one. Two could take turns in a pipeline."""
    apply(engine, env, batching=batching)
    engine.inspect("take_steps")
    with (
        in_flight(engine, tokens(3), signed(env, "acme")),
        in_flight(engine, tokens(3), signed(env, "orbit")),
    ):
        engine.complete(tokens(3), signed(env, "zephyr"), max_tokens=3)
    return engine.inspect("take_steps")


def see_a_stale_block_id_stopped(engine, env, tenant):
    """The engine is out of service afterwards. Returns the blocks of the tenant that was spared."""
    salt = signed(env, tenant)
    empty(engine, env)
    _, theirs = cache(engine, signed(env, "victim"))
    prompt, _ = cache(engine, salt)
    (block,) = theirs
    engine.inspect("plant", "reader", block)
    with in_flight(engine, tokens(3), signed(env, "bystander")):
        body = {"prompt": prompt, "cache_salt": salt}
        status, text = engine.request("/v1/completions", body, name="reader")
        assert (status, "choices" in text) == (500, False)

    eventually(lambda: not engine.healthy())
    assert engine.status()["fault"].startswith("violation: the worker's check stopped a request")
    assert engine.request("/v1/completions", body)[0] == 503
    assert engine.metric("kvseal_violations_total", check="worker") == 1
    assert engine.metric("kvseal_engine_fault") == 1
    assert theirs.items() <= engine.pool().items()
    (line,) = [line for line in engine.log.read_text().splitlines() if '"incident"' in line]
    incident = json.loads(line[line.index("{") :])
    assert "reader" in incident["request"]
    assert (incident["batch"] > 0, incident["block"]) == (True, block)
    digests = [salt_of(env, name).boundary_digest for name in (tenant, "victim")]
    assert [incident["boundary"], incident["blockBoundary"]] == digests
    return theirs
