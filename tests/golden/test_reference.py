"""The formats' docstrings are enough to implement from: a second implementation agrees."""

import itertools
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvseal import Boundary, Keyring, SealedCache
from kvseal.core import encoding, envelope, keyring, salt
from kvseal.core.envelope import OVERHEAD
from kvseal.core.policy import Policy
from kvseal.core.salt import Salt
from kvseal.store.memory import MemoryBackend
from tests.core.strategies import BOUNDARIES, NAMES, NUMBERS, TOKEN_IDS, steady
from tests.golden import reference
from tests.golden.samples import ENTRIES, GIVEN, KEYRING, POLICY, RING, STEPS, VECTORS
from tests.store.rig import Clock, Raw

PAGE = (Path(__file__).parents[2] / "docs/library.md").read_text()


def frozen(*form):
    extra = reference.encode(*form, VECTORS["extra"])
    return reference.Entry(KEYRING, VECTORS["boundary"], extra=extra, **GIVEN)


@pytest.mark.parametrize("step", STEPS)
def test_the_reference_gives_each_frozen_value(step):
    value = getattr(frozen("buffer"), step)
    assert (value.hex() if isinstance(value, bytes) else value) == STEPS[step]


def test_the_reference_opens_each_frozen_entry():
    assert frozen("buffer").open(ENTRIES["buffer"][1]) == b"keys and values"
    assert frozen("block", 2).open(ENTRIES["block"][1]) == b"second block"
    tensor = reference.tensor(frozen("tensor").open(ENTRIES["tensor"][1]))
    assert tensor == ("bfloat16", [1, 1, 3], bytes.fromhex("803f 00c0 003f"))


@steady
@given(BOUNDARIES, NAMES, NUMBERS, TOKEN_IDS, NUMBERS, NAMES | st.binary(), st.binary())
def test_each_implementation_opens_what_the_other_seals(
    fields, prefix, generation, tokens, step, extra, payload
):
    boundary, raw, now = Boundary(**fields), Raw(MemoryBackend()), GIVEN["now"]
    settings = {"prefix": prefix, "epoch": 77, "generation": generation}
    cache = SealedCache(raw.backend, RING, clock=Clock(now), **settings)
    wrapped = reference.encode("buffer", extra)
    entry = reference.Entry(
        KEYRING, fields, now=now, tokens=tokens, step=step, extra=wrapped, **settings
    )
    cache.put(boundary, tokens, payload, step=step, extra=extra)
    assert entry.open(raw.get(entry.store_key)) == payload
    raw.set(entry.store_key, entry.seal(b"theirs", seed=bytes(32)))
    assert cache.get(boundary, tokens, step=step, extra=extra) == b"theirs"
    assert Salt.verify(entry.salt, RING, boundary.revision).bucket == entry.bucket


def test_the_examples_are_valid():
    [policy] = re.findall(r"```json\n(.*?)```", PAGE, re.DOTALL)
    example = re.search(r"\{.*\}", keyring.__doc__, re.DOTALL)[0]
    assert Keyring.loads(example.encode()).current == RING.current
    wordy = '{"version": 1, "enabled": true, "tenants": {"a": {"cache": true}}}'
    for text in (POLICY, policy.encode(), wordy.encode()):
        assert Policy.loads(text).digest == reference.policy_digest(text)
    encoded = re.search(r'encode\("é", 12, absent\) += (.*)', encoding.__doc__)[1]
    assert bytes.fromhex(encoded) == reference.encode("é", 12, None)
    assert f"{len(STEPS['salt'])} hex digits" in salt.__doc__


def test_the_envelopes_offsets_add_up():
    rows = re.findall(r"^ +(\d+) +(\d+) ", envelope.__doc__, re.MULTILINE)
    offsets, sizes = ([int(cell) for cell in column] for column in zip(*rows, strict=True))
    assert offsets == [0, *itertools.accumulate(sizes[:-1])]
    assert sum(sizes) + 16 == OVERHEAD
    assert f"{OVERHEAD} bytes longer" in envelope.__doc__
