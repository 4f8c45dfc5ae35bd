"""The API server and `kubectl kvseal validate` give one verdict on every manifest."""

import json

import pytest
import yaml

from devcluster.client import CommandFailed
from devcluster.generate import generated
from devcluster.setup.cache import CHECKOUT
from kvseal.engines.supported import BY_NAME
from kvseal_operator.cluster.api import Api, ApiError, path
from kvseal_operator.kubectl import main
from tests.operator.space import manifest, merged
from tests.operator.test_pod_fields import GPU_POD

JWT = {"issuer": "https://id.example.com", "audience": "chat"}
HEADER = {"tenantHeader": "X-Team", "secretName": "gateway"}
ADAPTER = {"name": "legal", "uri": "hf://acme/legal", "tenants": ["acme"]}


def identity(**kind):
    return {"apiKeys": None, **kind}


def purge(**spec):
    usual = {"target": "chat", "reason": "why"}
    return manifest() | {"kind": "CachePurge", "spec": merged(usual, spec)}


def volume(**source):
    return {"spec": {"volumes": [{"name": "data", **source}]}}


def security(**context):
    return {"securityContext": context}


def value_from(**source):
    return {"env": [{"name": "A", "valueFrom": source}]}


GOOD = [
    manifest(**GPU_POD),
    manifest(),
    manifest(replicas=0, cache=None),
    manifest(model={"uri": "hf://gpt2@refs/pr/1", "adapters": [ADAPTER]}),
    manifest(model={"uri": "s3://my.bucket/a/b/", "weightsSha256": "0" * 64}),
    manifest(identity=identity(jwt=JWT | {"jwksSecretName": "k"}), cache={"scope": "User"}),
    manifest(identity=identity(header=HEADER | {"userHeader": "X-U"}), cache={"scope": "User"}),
    manifest(cache={"ttl": "1h30m", "store": {"maxWriteRate": "200Mi"}}),
    manifest(rollout={"maxSurge": 0, "maxUnavailable": "25%"}),
    manifest(engine={"resources": {"limits": {"nvidia.com/gpu": 1, "memory": "1.5Gi"}}}),
    # Each engine has its own refusals.
    manifest(engine={"type": "SGLang", "args": ["--uds"], "env": [{"name": "VLLM_API_KEY"}]}),
    manifest(engine={"args": ["--warmups"], "env": [{"name": "EXA_API_KEY"}]}),
    manifest(gate={"allowedOrigins": ["*", "https://App.example.com/", "http://[::1]:3000"]}),
    manifest(gate={"maxTenantRequests": 64}, tenants={"acme": {"maxRequests": 1}}),
    manifest(gate={"passFields": ["messages.weight"]}, model={"aliases": ["/models/a", "gpt-4o"]}),
    manifest(tenants={"Any name: at all": {"scope": "Session"}}),
    manifest(podTemplate=volume(emptyDir={})),
    purge(all=True),
    purge(tenant="acme"),
]
# Each with the field that a refusal must name, and part of the cause if the words are ours.
BAD = [
    (manifest(name="1chat"), "metadata.name", "must suit a Service"),
    (manifest(model=None), "spec.model", ""),
    (manifest(replicas=-1), "spec.replicas", ""),
    (manifest(tenants={"": {"blocked": True}}), "spec.tenants", "must not be empty"),
    (manifest(replicas="2"), "spec.replicas", ""),
    (manifest(replica=2), "spec.replica", "unknown field"),
    (manifest(model={"uri": "https://x/y"}), "spec.model.uri", "must be hf://"),
    (manifest(model={"uri": "pvc://models/../x"}), "spec.model.uri", "must be hf://"),
    (manifest(model={"uri": "pvc://other-namespace/a b"}), "spec.model.uri", "must be hf://"),
    (manifest(model={"uri": "hf://a/b\n"}), "spec.model.uri", "must be hf://"),
    (manifest(model={"weightsSha256": "ABC"}), "spec.model.weightsSha256", "64 lower-case"),
    (manifest(model={"adapters": [ADAPTER] * 2}), "spec.model.adapters", "the same name"),
    (manifest(model={"adapters": [{"name": "a", "uri": "hf://a/b"}]}), "[0].tenants", "equired"),
    (manifest(model={"adapters": [ADAPTER | {"tenants": [""]}]}), "[0].tenants[0]", "at least 1"),
    (manifest(engine={"type": "TGI"}), "spec.engine.type", "vLLM"),
    (manifest(engine={"image": "two words"}), "spec.engine.image", "must be an image"),
    (manifest(engine={"args": ["--scheduler-cls=x"]}), "engine.args", "--scheduler-cls is refused"),
    (manifest(engine={"args": ["-q", "--port", "1"]}), "spec.engine.args", "--port is refused"),
    (manifest(engine={"env": [{"name": "KVSEAL_REGION"}]}), "env[0].name", "sets KVSEAL_*"),
    (manifest(engine={"env": [{"name": "VLLM_API_KEY"}]}), "spec.engine.env", "KEY is refused"),
    (manifest(engine={"env": [{"name": "A", "value": 1}]}), "env[0].value", "string"),
    (
        manifest(engine={"volumeMounts": [{"name": "data", "mountPath": "/kvseal/keys"}]}),
        "volumeMounts[0].mountPath",
        "refused",
    ),
    (
        manifest(engine={"volumeMounts": [{"name": "data", "mountPath": "/x/../kvseal"}]}),
        "volumeMounts[0].mountPath",
        "no . or ..",
    ),
    (manifest(identity=identity()), "spec.identity", "exactly one of"),
    (manifest(identity={"header": HEADER}), "spec.identity", "exactly one of"),
    (manifest(identity=identity(jwt=JWT)), "spec.identity.jwt", "exactly one of"),
    (manifest(identity=identity(jwt=JWT | {"jwksUrl": "http://x"})), "jwksUrl", "an https URL"),
    (manifest(identity={"apiKeys": {"secretName": "other/keys"}}), "secretName", "object's name"),
    (manifest(cache={"scope": "User"}), "spec", "the identity names no user"),
    (manifest(cache={"scope": "tenant"}), "spec.cache.scope", "Tenant"),
    (manifest(cache={"enabled": "false"}), "spec.cache.enabled", "boolean"),
    (manifest(cache={"ttl": "10"}), "spec.cache.ttl", "such as 90s"),
    (manifest(cache={"ttl": "0s"}), "spec.cache.ttl", "at least 1s"),
    (manifest(cache={"store": {"url": "redis://u:p@x"}}), "spec.cache.store.url", "holds a login"),
    (manifest(cache={"store": {"secretName": "s"}}), "spec.cache.store", "exactly one of"),
    (manifest(keys={"rotateEvery": "1d"}), "spec.keys.rotateEvery", "such as 90s"),
    (manifest(rollout={"maxSurge": "0%"}), "spec.rollout", "both 0"),
    (manifest(rollout={"maxSurge": "some"}), "spec.rollout.maxSurge", ""),
    (manifest(gate={"allowedOrigins": ["app.example.com"]}), "allowedOrigins[0]", "like https://"),
    (manifest(gate={"allowedOrigins": ["https://a.b/chat"]}), "allowedOrigins[0]", "with no path"),
    (manifest(gate={"maxTenantRequests": 0}), "maxTenantRequests", "greater than or equal to 1"),
    (manifest(gate={"passFields": ["a b"]}), "passFields[0]", "such as new_knob"),
    (manifest(model={"aliases": ["a b"]}), "aliases[0]", "must be letters"),
    (manifest(tenants={"acme": {"weight": 0}}), "weight", "greater than or equal to 1"),
    (manifest(region="eu west"), "spec.region", "a label can have"),
    (
        manifest(podTemplate={"spec": {"hostNetwork": True}}),
        "hostNetwork",
        "refused: it would open",
    ),
    (manifest(podTemplate=volume(hostPath={"path": "/"})), "hostPath", "refused: it would open"),
    (manifest(podTemplate={"spec": {"hostNetwerk": True}}), "hostNetwerk", "unknown field"),
    (manifest(podTemplate={"spec": {"initContainers": [{"name": "a"}]}}), "initC", "read the keys"),
    (manifest(podTemplate=volume(image={"reference": "a/b:1"})), "reference", "must end in @sha"),
    (manifest(podTemplate={"spec": {"securityContext": {"runAsUser": 0}}}), "runAsUser", "root"),
    (manifest(engine={"command": ["vllm", "serve"]}), "spec.engine.command", "kvseal's launcher"),
    (manifest(engine=security(privileged=True)), "privileged", "refused: it would open"),
    (manifest(engine=security(capabilities={"add": ["SYS_ADMIN"]})), "add[0]", "but IPC_LOCK"),
    (manifest(engine=value_from()), "env[0].valueFrom", "exactly one of"),
    (manifest(engine=value_from(configMapKeyRef={"name": "a"})), "configMapKeyRef", "a revision"),
    (manifest(podTemplate={"metadata": {"labels": {"kvseal.io/name": "x"}}}), "labels", "refused"),
    (manifest(networkPolicy={"clients": []}), "spec.networkPolicy.clients", "at least 1"),
    (manifest(disruptionBudget={}), "spec.disruptionBudget", "exactly one of"),
    (purge(), "spec", "exactly one of"),
    (purge(all=True, tenant="acme"), "spec", "exactly one of"),
    (purge(all=False), "spec.all", "must be true"),
    (purge(revision="*"), "spec.revision", "a revision's id"),
    (purge(all=True, reason=None), "spec.reason", ""),
]


@pytest.fixture(scope="module")
def server(cluster):
    api = Api.connect(str(cluster.kubeconfig))

    def refusal(found):
        strictly = {"dryRun": "All", "fieldValidation": "Strict"}
        try:
            api.call("POST", path(found["kind"], "default"), found, strictly)
        except ApiError as error:
            return str(error)
        return None

    return refusal


@pytest.fixture
def plugin(tmp_path, capsys):
    def refusal(found):
        (tmp_path / "manifest").write_text(json.dumps(found))
        try:
            assert main(["validate", str(tmp_path / "manifest")]) == 0
        except SystemExit:
            return capsys.readouterr().out
        return None

    return refusal


def examples():
    whole = [
        yaml.safe_load(file.read_text())
        for file in CHECKOUT.glob("examples/**/chat.yaml")
        if "kind: SecureInferenceDeployment" in file.read_text() and "production" not in file.parts
    ]
    assert len(whole) >= 3
    return whole


def check_refused_settings(refusal_of, kind):
    cases = {flag: {"args": ["-q", f"{flag}=hunter2"]} for flag in kind.refused_flags}
    cases |= {name: {"env": [{"name": name, "value": "hunter2"}]} for name in kind.refused_env}
    reasons = {**kind.refused_flags, **kind.refused_env}
    for name, engine in cases.items():
        refusal = refusal_of(manifest(engine={"type": kind.name, **engine}))
        assert f" {name} is refused: {reasons[name]}" in refusal
        assert "hunter2" not in refusal


def test_the_plugin_accepts_good_manifests_and_every_example(plugin):
    assert list(filter(None, map(plugin, [*GOOD, *examples()]))) == []


@pytest.mark.parametrize(("found", "field", "cause"), BAD, ids=[bad[1] for bad in BAD])
def test_the_plugin_refuses_a_bad_manifest_with_the_field_and_the_cause(
    plugin, found, field, cause
):
    refusal = plugin(found)
    assert field in refusal
    assert cause in refusal


@pytest.mark.parametrize("kind", BY_NAME.values(), ids=BY_NAME)
def test_the_plugin_names_each_setting_that_an_engine_is_refused_and_not_its_value(plugin, kind):
    check_refused_settings(plugin, kind)


def test_the_api_server_gives_the_same_verdicts(server):
    assert list(filter(None, map(server, [*GOOD, *examples()]))) == []
    for found, field, cause in BAD:
        refusal = server(found) or ""
        assert (field in refusal, cause in refusal) == (True, True), (field, refusal)
    for kind in BY_NAME.values():
        check_refused_settings(server, kind)


@pytest.mark.parametrize("engine", BY_NAME)
def test_the_largest_engine_section_is_within_the_api_servers_budget(server, engine):
    args, env = ["x" * 4096] * 128, [{"name": "X" * 128}] * 128
    assert server(manifest(engine={"type": engine, "args": args, "env": env})) is None
    last = manifest(engine={"type": engine, "args": [*args[1:], "--port"], "env": env})
    assert "--port is refused" in server(last)


def test_kubectl_apply_shows_the_refusal(cluster):
    with pytest.raises(CommandFailed, match=r"spec\.cache\.ttl.*must be a duration"):
        cluster.apply(manifest(cache={"ttl": "soon"}))


def test_a_purge_cannot_be_edited(space):
    space.purge(tenant="acme")
    with pytest.raises(ApiError, match="cannot be changed"):
        space.patch("CachePurge", "asked", {"spec": {"tenant": "zephyr"}})


def test_the_generated_files_are_up_to_date():
    stale = [file.name for file, text in generated().items() if file.read_text() != text]
    assert not stale, "run `make generate`"
