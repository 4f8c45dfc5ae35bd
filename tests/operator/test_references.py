"""What a spec names and the namespace lacks is said by name, before any pod is touched."""

import pytest


def mounting(**source):
    return {
        "podTemplate": {"spec": {"volumes": [{"name": "extras", **source}]}},
        "engine": {"volumeMounts": [{"name": "extras", "mountPath": "/extras"}]},
    }


def from_secret(name, key):
    value = {"secretKeyRef": {"name": name, "key": key}}
    return {"engine": {"env": [{"name": "NOTE", "valueFrom": value}]}}


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (mounting(configMap={"name": "templats"}), "[extras] names the ConfigMap templats"),
        (mounting(configMap={"name": "../Templates"}), "the ConfigMap ../Templates, which does"),
        (mounting(secret={"secretName": "certs"}), "the Secret certs, which does not exist"),
        (mounting(persistentVolumeClaim={"claimName": "data"}), "PersistentVolumeClaim data"),
        (mounting(projected={"sources": [{"secret": {"name": "certs"}}]}), "the Secret certs"),
        (
            mounting(configMap={"name": "templates", "items": [{"key": "caht", "path": "a"}]}),
            "the ConfigMap templates, which has no entry caht",
        ),
        (from_secret("notes", "a"), "engine.env[NOTE] names the Secret notes"),
        (from_secret("tenants", "nobody"), "which has no entry nobody"),
    ],
)
def test_a_misspelt_name_is_not_found_and_costs_no_pod(simulated, spec, words):
    simulated.create("ConfigMap", "templates", data={"chat": "x"})
    simulated.deploy(rollout={"maxSurge": 0, "maxUnavailable": 1})
    before = simulated.lifetimes()
    simulated.edit(**spec)
    assert words in simulated.reaches("Stalled", "NotFound")
    simulated.run(10)
    assert simulated.lifetimes() == before


def test_the_rollout_goes_on_once_the_object_is_there_though_its_entry_is_empty(simulated):
    simulated.apply(**mounting(configMap={"name": "late", "items": [{"key": "a", "path": "a"}]}))
    simulated.reaches("Stalled", "NotFound")
    simulated.create("ConfigMap", "late", binaryData={"a": ""})
    assert simulated.ready()["readyReplicas"] == 1


@pytest.mark.parametrize(
    "spec",
    [
        mounting(secret={"secretName": "absent", "optional": True}),
        mounting(configMap={"name": "absent", "optional": True}),
        mounting(configMap={"name": "absent"}) | {"engine": {}},
    ],
)
def test_what_no_pod_would_wait_for_need_not_exist(simulated, spec):
    assert simulated.deploy(**spec)["readyReplicas"] == 1


@pytest.mark.parametrize(
    "source",
    [
        {"configMap": {"name": 5}},
        {"configMap": {"name": "a", "items": "b"}},
        {"projected": {"sources": "a"}},
        {"projected": {"sources": ["a", None, {"configMap": []}]}},
    ],
)
def test_a_malformed_volume_does_not_stop_the_switch(simulated, source):
    simulated.deploy()
    simulated.server.refusals = dict.fromkeys(["Deployment", "Job"], "the volume is malformed")
    simulated.edit(**mounting(**source), cache={"enabled": False})
    simulated.confirmed(enabled=False)
