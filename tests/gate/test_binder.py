import base64
import hmac
import json
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from devcluster.setup.web import node
from kvseal import Boundary, Keyring
from kvseal.cli import main
from kvseal.core.binder import TAG_BYTES, Binder, InvalidBinder, binder_key
from kvseal.core.keyring import Key
from tests.gate.streaming import RESUMABLE, numbered, read_events

pytestmark = pytest.mark.engine

VERIFIER = Path(__file__).parents[2] / "examples" / "binder" / "verify.ts"
RING = Keyring(identity=bytes(range(32)), current=Key("0123456789abcdef", bytes(range(32, 64))))
CALLER = Boundary(
    tenant="acme",
    session="s1",
    model="smol",
    weights="a" * 64,
    tokenizer="b" * 64,
    revision="r1",
    region="lon1",
)
BINDER = replace(Binder.of(CALLER, RING, "00ff"), step=7, expires=4102444800)
# Every later release must make and read these.
FROZEN_KEY = "92e264d8e6133ecf3fa7d1fac4cd1ed4c983ef727bcc3f43f596812274307e06"
FROZEN = (
    "eyJ2IjoxLCJrIjoiMDEyMzQ1Njc4OWFiY2RlZiIsInQiOiIzMDY3NWU5OWIyZDY3NzIxIiwibSI6InNtb2wiLCJ3Ijoi"
    "YWFhYWFhYWFhYWFhYWFhYWFhYWFhYWFhYWFhYWFhYWFhYWFhYWFhYWFhYWFhYWFhYWFhYWFhYWFhYWFhYWFhYSIsImQi"
    "OiJyMSIsInIiOiJsb24xIiwicyI6Ijc1NDM4YjVkOWJkOWU2YTdlMDc0ZGEyMDZkNjQ5ODA4IiwiYiI6IjExOWY0MjEy"
    "ZWYxZjk3NTE5N2U4NDBkOWIyNjhhOGIxIiwiaWQiOiIwMGZmIiwibiI6NywiZXhwIjo0MTAyNDQ0ODAwfTDnG4Reoiv-"
    "3QrjN5mKaTg"
)
BYTES = base64.urlsafe_b64decode(FROZEN + "==")
PAYLOAD, TAG = BYTES[:-TAG_BYTES], BYTES[-TAG_BYTES:]
FUZZ = settings(max_examples=100, deadline=None, database=None)


def encoded(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def altered(**changes):
    return json.dumps(json.loads(PAYLOAD) | changes, separators=(",", ":")).encode()


def signed(payload):
    return encoded(payload + hmac.digest(bytes.fromhex(FROZEN_KEY), payload, "sha256")[:16])


def reason(text, ring=RING, now=0):
    with pytest.raises(InvalidBinder) as refused:
        Binder.verify(text, ring, now)
    return refused.value.reason


SPOILED = {
    "cut short": [FROZEN[:length] for length in range(len(FROZEN))],
    "a truncated tag": [encoded(PAYLOAD + TAG[:length]) for length in range(TAG_BYTES)],
    "one bit changed": [
        encoded((int.from_bytes(BYTES) ^ 1 << bit).to_bytes(len(BYTES)))
        for bit in range(8 * len(BYTES))
    ],
    "another spelling": [FROZEN + "=", f" {FROZEN}", FROZEN + "!", FROZEN[:9] + "." + FROZEN[9:]],
    "another tenant": [encoded(altered(t="0" * 16, b="0" * 32) + TAG)],
    "another version": [signed(altered(v=2))],
    "a key that is no id": [signed(altered(k=k)) for k in (None, [], "constructor")],
    "no object": [signed(text) for text in (b"null", b"[]", b"1", b"[" * 3000)],
    "too long": [signed(altered(m="m" * 4096))],
}


def test_the_frozen_binder_is_made_and_read():
    assert binder_key(RING.current).hex() == FROZEN_KEY
    assert BINDER.sign(RING) == FROZEN == signed(PAYLOAD)
    assert Binder.verify(FROZEN, RING, 0) == BINDER


def test_a_binder_names_nobody():
    assert not [name for name in (b"acme", b"s1") if name in PAYLOAD]


@pytest.mark.parametrize("how", SPOILED)
def test_a_spoiled_binder_is_refused(how):
    assert {reason(text) for text in SPOILED[how]} <= {"malformed", "key", "forged"}


@FUZZ
@given(
    st.binary().map(lambda data: data.decode("latin-1"))
    | st.binary().map(encoded)
    | st.binary().map(lambda tag: encoded(PAYLOAD + tag))
)
def test_arbitrary_text_is_refused_and_raises_nothing_else(text):
    assert reason(text) in ("malformed", "key", "forged")


@FUZZ
@given(
    st.sampled_from(list(json.loads(PAYLOAD))),
    st.recursive(
        st.none() | st.integers() | st.binary().map(bytes.hex),
        lambda inner: st.lists(inner, max_size=2),
    ),
)
def test_no_field_can_be_changed_under_the_old_tag(name, value):
    payload = altered(**{name: value})
    assert payload == PAYLOAD or reason(encoded(payload + TAG)) in ("malformed", "key", "forged")


def test_a_binder_ends_at_its_expiry():
    assert Binder.verify(FROZEN, RING, BINDER.expires - 1) == BINDER
    assert reason(FROZEN, now=BINDER.expires) == "expired"


def test_a_binder_outlives_a_rotation_but_not_its_key():
    assert Binder.verify(FROZEN, RING.rotated(), 0) == BINDER
    assert reason(FROZEN, RING.rotated().retired()) == "key"


@pytest.mark.parametrize(
    ("field", "why"),
    [
        *((name, "caller") for name in ("tenant", "user", "session", "agent")),
        *((name, "provenance") for name in ("model", "weights", "revision", "region")),
    ],
)
def test_a_binder_serves_only_the_caller_and_the_revision_that_it_was_made_for(field, why):
    BINDER.require(CALLER, RING)
    with pytest.raises(InvalidBinder, match=why):
        BINDER.require(replace(CALLER, **{field: "other"}), RING)


@pytest.fixture
def under_node(tmp_path, capsys):
    def verify(ring, binders):
        ring.save(tmp_path / "keyring")
        assert main(["keys", "binder", str(tmp_path / "keyring")]) == 0
        (tmp_path / "keys.json").write_text(capsys.readouterr().out)
        command = [node(), VERIFIER, tmp_path / "keys.json"]
        lines = "".join(f"{binder}\n" for binder in binders)
        done = subprocess.run(command, input=lines, capture_output=True, text=True, timeout=60)
        verdicts = [json.loads(line) for line in done.stdout.splitlines()]
        assert (len(verdicts), done.returncode) == (len(binders), None in verdicts), done.stderr
        return verdicts

    return verify


def test_the_typescript_verifier_agrees_on_good_spoiled_and_expired_binders(under_node):
    bad = [text for texts in SPOILED.values() for text in texts] + [signed(altered(exp=1))]
    assert under_node(RING.rotated(), [FROZEN, *bad]) == [json.loads(PAYLOAD), *[None] * len(bad)]


def test_the_typescript_verifier_reads_the_binders_of_a_running_gate(gate, under_node):
    gate.engine.stream(*numbered(3))
    ids = [event.id for event in read_events(gate.send(headers=RESUMABLE))]
    found = [(binder["b"], binder["n"]) for binder in under_node(gate.ring, ids)]
    assert found == [(gate.digest("acme"), step) for step in (1, 2, 3)]
