"""Which keys a scheduler takes a salt under. Each engine's own tests run such a request."""

import pytest

from kvseal import Keyring
from kvseal.core.salt import Salt
from kvseal.state.salts import GRACE_SECONDS, SaltVerifier
from kvseal.state.snapshot import RESERVED_LABEL
from tests.state.rig import RING, Clock

REVISION = "0123456789abcdef"
SALT = Salt("ab" * 8, 0, 0, "cd" * 16)
SIGNED = SALT.sign(RING, REVISION)


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def signers(clock):
    signers = SaltVerifier(REVISION, clock)
    signers.follow(RING)
    return signers


def test_a_replaced_key_is_taken_under_its_own_name_until_its_grace_ends(signers, clock):
    signers.follow(Keyring.generate())
    clock.now = GRACE_SECONDS - 1
    signers.follow(newest := Keyring.generate())
    assert signers.verify(SIGNED) == (SALT, RING.identity)
    clock.now = GRACE_SECONDS
    assert signers.verify(SIGNED) is None
    assert signers.verify(SALT.sign(newest, REVISION)) == (SALT, newest.identity)


def test_a_key_that_was_never_in_force_has_no_grace(signers):
    signers.follow(Keyring.generate())
    assert signers.verify(SALT.sign(Keyring.generate(), REVISION)) is None


def test_the_self_tests_tenant_has_no_grace(signers):
    reserved = Salt(RESERVED_LABEL, 0, 0, SALT.boundary_digest).sign(RING, REVISION)
    assert signers.verify(reserved)
    signers.follow(Keyring.generate())
    assert signers.verify(reserved) is None


def test_nothing_is_taken_while_the_keyring_does_not_load(signers):
    signers.follow(None)
    assert signers.verify(SIGNED) is None
    signers.follow(RING)
    assert signers.verify(SIGNED) == (SALT, RING.identity)
