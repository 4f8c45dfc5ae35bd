"""Which keys a scheduler takes a salt under. Each engine's own tests run such a request."""

import pytest

from kvseal import Keyring
from kvseal.core.salt import Salt
from kvseal.state.salts import GRACE_SECONDS, RESERVED_LABEL, Holder, SaltVerifier
from tests.state.rig import RING, Clock

REVISION = "0123456789abcdef"
SALT = Salt("ab" * 8, 0, 0, "cd" * 16)
SIGNED = SALT.sign(RING, REVISION)


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def verifier(clock):
    verifier = SaltVerifier(REVISION, clock)
    verifier.follow(RING)
    return verifier


def test_a_replaced_key_is_taken_under_its_own_name_until_its_grace_ends(verifier, clock):
    verifier.follow(Keyring.generate())
    clock.now = GRACE_SECONDS - 1
    verifier.follow(newest := Keyring.generate())
    assert verifier.verify(SIGNED) == Holder(SALT, RING.identity)
    clock.now = GRACE_SECONDS
    assert verifier.verify(SIGNED) is None
    assert verifier.verify(SALT.sign(newest, REVISION)) == Holder(SALT, newest.identity)


def test_a_key_that_was_never_in_force_has_no_grace(verifier):
    verifier.follow(Keyring.generate())
    assert verifier.verify(SALT.sign(Keyring.generate(), REVISION)) is None


def test_the_self_tests_tenant_has_no_grace(verifier):
    reserved = Salt(RESERVED_LABEL, 0, 0, SALT.boundary_digest).sign(RING, REVISION)
    assert verifier.verify(reserved)
    verifier.follow(Keyring.generate())
    assert verifier.verify(reserved) is None


def test_nothing_is_taken_while_the_keyring_does_not_load(verifier):
    verifier.follow(None)
    assert verifier.verify(SIGNED) is None
    verifier.follow(RING)
    assert verifier.verify(SIGNED) == Holder(SALT, RING.identity)
