from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvseal import ConfigError, Keyring
from kvseal.core.boundary import tenant_label
from kvseal.core.policy import Policy, TenantPolicy
from tests.core.strategies import NAMES, NUMBERS, steady
from tests.golden.samples import RING

SCOPES = ["Tenant", "User", "Session", "Request"]
SHARED = {"scope": st.sampled_from(SCOPES), "generation": NUMBERS}
COUNTS = st.integers(1, 2**63 - 1)
TENANTS = st.builds(
    TenantPolicy,
    blocked=st.booleans(),
    cache=st.booleans(),
    weight=COUNTS,
    max_requests=st.none() | COUNTS,
    **SHARED,
)
POLICIES = st.builds(
    Policy,
    enabled=st.booleans(),
    max_tenant_requests=st.none() | COUNTS,
    tenants=st.dictionaries(NAMES, TENANTS, max_size=3),
    **SHARED,
)


@steady
@given(POLICIES, POLICIES)
def test_a_policy_comes_back_and_its_digest_tells_it_from_others(policy, other):
    assert Policy.loads(policy.dumps()) == policy
    assert (policy.digest == other.digest) == (policy == other)


@steady
@given(POLICIES, TENANTS)
def test_a_tenants_cache_settings_only_tighten_everyones(policy, own):
    assert replace(policy, tenants={"acme": own}).for_tenant("acme") == TenantPolicy(
        blocked=own.blocked,
        cache=policy.enabled and own.cache,
        scope=SCOPES[max(SCOPES.index(policy.scope), SCOPES.index(own.scope))],
        generation=max(policy.generation, own.generation),
        weight=own.weight,
        max_requests=own.max_requests or policy.max_tenant_requests,
    )


def test_a_tenants_own_cap_may_be_above_or_below_that_of_the_others():
    own = {"big": TenantPolicy(max_requests=99), "small": TenantPolicy(max_requests=1)}
    policy = Policy(max_tenant_requests=8, tenants=own)
    assert [policy.for_tenant(name).max_requests for name in (*own, "other")] == [99, 1, 8]


@steady
@given(POLICIES)
def test_a_label_gets_what_its_name_gets_under_any_identity_key(policy):
    for ring in (RING, Keyring.generate()):
        for name in (*policy.tenants, "a stranger"):
            assert policy.for_label(ring, tenant_label(ring, name)) == policy.for_tenant(name)


def test_defaults_are_left_out_so_that_an_older_pod_can_read_the_policy():
    assert Policy().dumps() == b'{"epoch": 900, "generation": 0, "ttl": 600, "version": 1}'


def test_a_repr_names_no_tenant():
    assert "acme" not in repr(Policy(tenants={"acme": TenantPolicy()}))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ('"ttl": 0', "ttl must be a whole number, 1 or more"),
        ('"epoch": "15m"', "epoch must be"),
        ('"generation": true', "generation must be"),
        ('"generation": 9223372036854775808', "generation must be"),
        ('"max_write_rate": 0', "max_write_rate must be"),
        ('"max_tenant_requests": 0', "max_tenant_requests must be"),
        ('"tenants": {"acme": {"weight": 0}}', "weight must be a whole number, 1 or more"),
        ('"tenants": {"acme": {"weight": 0.5}}', "weight must be a whole number"),
        ('"tenants": {"acme": {"max_requests": "8"}}', "max_requests must be"),
        ('"enabled": "false"', "enabled must be one of"),
        ('"enabled": 0', "enabled must be one of"),
        ('"scope": "user"', "scope must be one of"),
        ('"scrub": []', "scrub must be one of"),
        ('"batching": null', "batching must be one of"),
        ('"enabeld": false', "lacks: .'enabeld'"),
        ('"_by_label": {}', "lacks: .'_by_label'"),
        ('"enabled": false, "enabled": true', "appears twice"),
        ('"tenants": []', "tenants must be an object"),
        ('"tenants": {"": {}}', "must have a name"),
        ('"tenants": {"acme": true}', "tenants must be an object"),
        ('"tenants": {"acme": {"block": true}}', "lacks: .'block'"),
        ('"tenants": {"acme": {"blocked": "no"}}', "blocked must be one of"),
        ('"tenants": {"acme": {"cache": "no"}}', "cache must be one of"),
        ('"tenants": {"acme": {"scope": "All"}}', "scope must be one of"),
        ('"tenants": {"acme": {"generation": -1}}', "generation must be"),
        ('"tenants": {"acme": {"blocked": true}, "acme": {}}', "appears twice"),
        ("", "not JSON at line 1, column 16"),
    ],
)
def test_a_wrong_setting_is_named_and_its_tenant_is_not(fields, message):
    with pytest.raises(ConfigError, match=message) as refusal:
        Policy.loads(f'{{"version": 1, {fields}}}'.encode())
    assert "acme" not in str(refusal.value)


@pytest.mark.parametrize("data", [b"[]", b"{}", b'{"version": 2}', b'{"version": true}'])
def test_another_version_is_refused(data):
    with pytest.raises(ConfigError, match="version 1"):
        Policy.loads(data)
