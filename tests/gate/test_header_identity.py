import hashlib

import pytest

from tests.gate.rig import ACME, ZEPHYR

pytestmark = pytest.mark.engine

TEAM = [("X-Team", "acme")]


def test_the_gateways_header_names_the_tenant(gateway):
    assert gateway.salt(headers=TEAM).boundary_digest == gateway.digest("acme")


@pytest.mark.parametrize(("bearer", "key"), [(ACME, ZEPHYR), (ZEPHYR, ACME)])
def test_the_gateways_key_is_taken_beside_one_that_it_passed_on(gateway, bearer, key):
    assert gateway.ask(key=bearer, headers=[*TEAM, ("X-Api-Key", key)]).status == 200


@pytest.mark.parametrize("key", [None, ZEPHYR])
def test_a_header_without_the_gateways_proof_is_a_401(gateway, key):
    assert gateway.ask(key=key, headers=TEAM).status == 401


@pytest.mark.parametrize(
    "headers",
    [
        [],
        [("X-Team", "")],
        [("X-Team", "None")],
        [("X-Team", "acme, zephyr")],
        [("X-Team", "a" * 1025)],
        [*TEAM, ("x-team", "zephyr")],
        [*TEAM, ("X-User", "")],
        [*TEAM, ("X-User", "ada"), ("X-User", "bob")],
        [*TEAM, ("X-Bot", "")],
    ],
)
def test_a_missing_empty_or_repeated_name_is_a_401(gateway, headers):
    assert gateway.ask(headers=headers).status == 401
    assert not gateway.engine.received


def test_the_gateways_key_changes_with_no_restart(gateway):
    gateway.gateway_keys.write_text(f"sha256:{hashlib.sha256(ZEPHYR.encode()).hexdigest()}\n")
    assert [gateway.ask(key=key, headers=TEAM).status for key in (ACME, ZEPHYR)] == [401, 200]
