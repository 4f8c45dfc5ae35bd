"""The keyring's life, as the operator sees to it. No pod may restart, and no request fail."""

import secrets
from datetime import timedelta

import pytest

from kvseal.core.boundary import tenant_label


@pytest.fixture
def space(simulated):
    simulated.deploy(replicas=2)
    before = simulated.lifetimes()
    with simulated.traffic():
        yield simulated
    assert simulated.lifetimes() == before


def test_a_key_that_is_old_enough_rotates_by_itself(space):
    key, prompt = space.status["keyId"], space.warmed()
    space.now += timedelta(hours=23)
    space.run(10)
    assert space.status["keyId"] == key
    space.now += timedelta(hours=1)
    space.until(lambda: space.status["keyId"] != key)
    assert space.audit("KeyRotated")[-1]["details"]["why"] == "scheduled"
    assert space.ask(prompt=prompt)["hit"]


@pytest.mark.parametrize("mishap", ["deleted", "damaged"])
def test_a_lost_keyring_is_replaced_and_what_it_sealed_is_purged(space, mishap):
    space.warmed()
    old = space.ring()
    if mishap == "deleted":
        space.delete("Secret", "chat-keyring")
    else:
        space.put_secret("chat-keyring", {"keyring.json": "{"})
    assert space.until(lambda: space.status.get("lastPurge"))["outcome"] == "Verified"
    assert space.ring().identity != old.identity
    assert {entry.label for entry in space.entries()} == {tenant_label(space.ring(), "zephyr")}
    assert space.caches()


def test_keys_follow_a_secret_managers_secret(space):
    prompt, seen = space.warmed(), {space.status["keyId"]}
    space.put_secret("vault", {"key": "short"})
    space.edit(keys={"secretName": "vault"})
    assert "under 32 bytes" in space.reaches("Stalled", "KeyTooShort")
    for _ in range(2):
        space.put_secret("vault", {"key": secrets.token_hex(32)})
        seen.add(space.until(lambda: (key := space.status["keyId"]) not in seen and key))
    assert space.ask(prompt=prompt)["hit"]
