import time

import pytest

from kvseal import Boundary, Keyring
from kvseal.core.boundary import tenant_label
from kvseal.core.encoding import encode
from kvseal.core.policy import Policy
from kvseal.gate.names import joined
from kvseal.gate.salting import salt_of
from kvseal.gate.screening import opening
from tests.gate.rig import COMPLETIONS, FIRST_RING, HELLO, STAMPS, ZEPHYR

pytestmark = pytest.mark.engine

RING = FIRST_RING
SYSTEM = {"role": "system", "content": "Be brief. " * 100}


def user(content):
    return {"role": "user", "content": content}


def turnover(head, tenant="acme"):
    """The first second of a new bucket, in an epoch so long that no two coincide by chance."""
    boundary, policy = Boundary(tenant=tenant, **STAMPS), Policy(epoch=2**40)
    early, late = 0, policy.epoch
    while late - early > 1:
        middle = (early + late) // 2
        turned = salt_of(boundary, encode(*head), RING, policy, middle).bucket
        early, late = (early, middle) if turned else (middle, late)
    return late


def chat(*messages, **kwargs):
    return turnover(opening.of_chat({"messages": list(messages)}), **kwargs)


def completion(prompt):
    return turnover(opening.of_completion({"prompt": prompt}))


def test_the_boundary_is_the_keys_tenant_and_the_pods_stamps(gate):
    acme, zephyr = gate.salt(HELLO | {"model": "claimed"}), gate.salt(key=ZEPHYR)
    assert acme.boundary_digest == gate.digest("acme")
    assert zephyr.boundary_digest == gate.digest("zephyr")
    assert acme.tenant_label == tenant_label(gate.ring, "acme")


def test_sending_another_tenants_signed_salt_only_narrows_ones_own_boundary(gate):
    gate.ask()
    stolen = gate.engine.received[0].body["cache_salt"]
    salt = gate.salt(HELLO | {"cache_salt": stolen}, key=ZEPHYR)
    assert salt.boundary_digest == gate.digest("zephyr", cache_salt=joined(stolen, None))


def test_a_session_an_agent_and_a_salt_narrow_together_and_stay_from_the_engine(gate):
    own = "a/b" * 100
    headers = [("X-Kvseal-Session", "s"), ("X-Kvseal-Agent", "a")]
    salt = gate.salt(HELLO | {"cache_salt": own}, headers=headers)
    narrowing = {"session": "s", "agent": joined(None, None, "a"), "cache_salt": joined(own, None)}
    assert salt.boundary_digest == gate.digest("acme", **narrowing)
    assert b"a/b" not in gate.engine.received[0].raw


@pytest.mark.parametrize("header", ["X-Kvseal-Session", "X-Kvseal-Agent"])
@pytest.mark.parametrize("values", [[""], ["a", "b"], ["a" * 1025]])
def test_a_doubtful_header_is_refused_and_not_ignored(gate, header, values):
    reply = gate.ask(headers=[(header, value) for value in values])
    assert (reply.status, reply.error["param"]) == (400, header)


@pytest.mark.parametrize("value", ["", 7, ["a"]])
def test_a_doubtful_cache_salt_is_refused_and_not_ignored(gate, value):
    reply = gate.ask(HELLO | {"cache_salt": value})
    assert (reply.status, reply.error["param"]) == (400, "cache_salt")


def test_the_next_request_follows_a_new_policy_and_a_new_keyring(own_gate):
    (own_gate.folder / "policy").write_bytes(Policy(generation=12, epoch=1).dumps())
    own_gate.ring = Keyring.generate()
    own_gate.ring.save(own_gate.folder / "keyring")
    before = int(time.time())
    salt = own_gate.salt()
    assert salt.generation == 12
    assert before <= salt.bucket <= time.time()


def test_both_routes_spread_their_conversations_over_two_buckets(own_gate):
    # Half of this epoch has passed, so about half of all phases have turned over.
    (own_gate.folder / "policy").write_bytes(Policy(epoch=2 * int(time.time())).dumps())
    texts = [str(number) for number in range(40)]
    assert {own_gate.salt({"messages": [user(text)]}).bucket for text in texts} == {0, 1}
    assert {own_gate.salt({"prompt": text}, path=COMPLETIONS).bucket for text in texts} == {0, 1}


def test_a_conversation_keeps_its_phase_as_it_grows():
    later = [{"role": "assistant", "content": "hi"}, user("more")]
    assert chat(SYSTEM, user("hello")) == chat(SYSTEM, user("hello"), *later)
    assert chat(SYSTEM, user("hello")) == chat(SYSTEM, user([{"type": "text", "text": "hello"}]))
    assert chat(SYSTEM) == chat(SYSTEM, later[0])


def test_messages_and_responses_keep_their_phase_too():
    def message(billing, *messages):
        system = [{"text": f"x-anthropic-billing-header: {billing}"}, {"text": "Be brief."}]
        return opening.of_chat({"system": system, "messages": list(messages)})

    later = [{"role": "assistant", "content": "hi"}, user("more")]
    assert message(1, user("hello")) == message(2, user("hello"), *later) != message(1, user("bye"))
    first, grown = {"input": "hello"}, {"input": [user("hello"), *later]}
    assert opening.of_response(first) == opening.of_response(grown)


def test_conversations_and_tenants_turn_over_at_moments_of_their_own():
    assert chat(SYSTEM, user("hello")) != chat(SYSTEM, user("goodbye"))
    assert chat(user("hello")) != chat(user("hello"), tenant="zephyr")


@pytest.mark.parametrize(("head", "tail"), [("x" * 256, "y"), ([7] * 64, [8])])
def test_plain_prompts_that_share_a_long_prefix_share_a_phase(head, tail):
    assert completion(head) == completion(head + tail) == completion([head + tail * 2, tail])
    assert completion(head) != completion(tail + head)
