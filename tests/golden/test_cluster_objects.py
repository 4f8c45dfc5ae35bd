"""What an earlier operator left in a cluster must be taken over whole, with no restart."""

import json
from datetime import timedelta
from pathlib import Path

from kvseal import Keyring
from kvseal_operator.api.crds import crds, schema_of
from kvseal_operator.api.resources import CachePurge, SecureInferenceDeployment
from kvseal_operator.manifests.common import Installation
from kvseal_operator.plan.decide import decide
from kvseal_operator.plan.observed import Observed

OBJECTS = json.loads(Path(__file__).with_name("cluster.json").read_text())
STORED, *CHILDREN = (found for found in OBJECTS if found["kind"] != "CachePurge")
PURGES = [found for found in OBJECTS if found["kind"] == "CachePurge"]


def holds(whole, part):
    """A later release may add fields."""
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_stored_resources_open_whole():
    assert PURGES
    for model, stored in ((SecureInferenceDeployment, STORED), *((CachePurge, p) for p in PURGES)):
        opened = model.model_validate(stored).dump()
        assert holds(opened, {"spec": stored["spec"], "status": stored["status"]})


def defaulted(value, schema):
    """As the API server reads it from storage."""
    if isinstance(value, list):
        return [defaulted(one, schema["items"]) for one in value]
    if not isinstance(value, dict):
        return value
    fields, others = schema.get("properties", {}), schema.get("additionalProperties", {})
    given = {name: one["default"] for name, one in fields.items() if "default" in one} | value
    return {name: defaulted(one, fields.get(name, others)) for name, one in given.items()}


def test_the_new_definition_adds_no_field_that_the_earlier_operator_would_refuse():
    tenant = {"blocked": False, "cache": True}
    spec = STORED["spec"] | {"tenants": {"acme": tenant}}
    assert defaulted(spec, schema_of(crds()[0])["properties"]["spec"]) == spec


def test_a_later_operator_keeps_the_revision_the_pods_the_keys_and_the_policy():
    sid = SecureInferenceDeployment.model_validate(STORED)
    named = {(child["kind"], child["metadata"]["name"]): child for child in CHILDREN}
    observed = Observed(sid, named, purges=[CachePurge.model_validate(p) for p in PURGES])
    now = sid.status.cache.changed_at + timedelta(seconds=30)
    plan = decide(observed, Installation("a/later/kvseal"), now, Keyring.generate())

    assert (plan.records, plan.deletions) == ([], [])
    for kept in ("revision", "pod_template", "key_id", "keyring_id", "generation", "owed_purges"):
        assert getattr(plan.status, kept) == getattr(sid.status, kept)
    wanted = {(child["kind"], child["metadata"]["name"]): child for child in plan.children}
    assert wanted.keys() - {("Service", "chat-replicas")} == named.keys() - {
        ("Secret", "tenants"),
        ("PersistentVolumeClaim", "models"),
    }
    for key in (("Secret", "chat-keyring"), ("ConfigMap", "chat-policy")):
        assert wanted[key]["data"] == named[key]["data"]
    for part in ("selector", "replicas"):
        assert (
            wanted["Deployment", "chat"]["spec"][part] == named["Deployment", "chat"]["spec"][part]
        )
