"""The commands and manifests of the manual's start and task pages, run as they stand there.

The stand-in takes the place of the engine and its model. tests/upgrade runs the upgrade, and the
bill, which needs a real engine's counts.
"""

import base64
import json

import pytest
import yaml

from tests.operator.space import ENGINE, SID, manifest, merged, until
from tests.support.manual import blocks, scripts, shell

pytestmark = pytest.mark.wide

PAGES = ("models.md", "tenants.md", "scaling.md", "operations.md")
PARTS = [code for page in PAGES for codes in blocks(page, "yaml").values() for code in codes]
HERE = {
    "hf://HuggingFaceTB/SmolLM2-135M-Instruct": "pvc://models/red\n    name: chat",
    "vllm/vllm-openai:v0.35.0": ENGINE,
    "{limits: {nvidia.com/gpu: 1}}": "{}",
}


def here(script):
    for theirs, ours in HERE.items():
        script = script.replace(theirs, ours)
    return script


@pytest.fixture(scope="module")
def run(module_space, tmp_path_factory):
    return shell(
        module_space.cluster, tmp_path_factory.mktemp("shell"), NAMESPACE=module_space.name
    )


@pytest.fixture(scope="module")
def chat(module_space, run):
    _, first_resource = blocks("install.md")["On a cluster"]
    assert "Ready" in run(here(first_resource))
    return module_space


@pytest.fixture
def acme(chat):
    key = base64.b64decode(chat.get("Secret", "chat-tenants")["data"]["acme"]).decode()
    return {"Authorization": f"Bearer {key}"}


def test_the_first_resource_serves_the_keys_that_the_page_made(chat, acme):
    assert [chat.ask(headers=acme)["hit"] for _ in "ab"] == [False, True]
    assert chat.refusal("acme") == 401


def test_usage_is_shown_by_the_tenants_name(chat, acme, run):
    chat.ask(headers=acme)
    top, _ = blocks("tenants.md")["What each tenant uses"]
    assert "acme" in run(top)


def test_the_metrics_and_the_access_log_can_be_read(chat, acme, run):
    pod, monitoring = chat.pods()[0]["metadata"]["name"], scripts("operations.md")
    assert "kvseal_gate_requests_total" in run(monitoring["Who may read them"], POD=pod)
    assert chat.refusal("zephyr") == 401
    refusals = monitoring["The access log"].replace("429", "401")
    assert "invalid_api_key" in until(lambda: run(refusals, POD=pod))


def test_the_clusters_own_keys_make_a_secret_for_tokens(chat, run):
    run(scripts("tenants.md")["JWT"])
    assert json.loads(base64.b64decode(chat.get("Secret", "chat-jwks")["data"]["jwks.json"]))[
        "keys"
    ]


def test_the_day_to_day_commands_each_take_effect(chat, run):
    key, revision = chat.status["keyId"], chat.revision
    run(scripts("operations.md")["Operations"])
    assert chat.ended_purge(reason="ticket 4127")["outcome"] in ("Verified", "NothingMatched")
    until(lambda: chat.status["keyId"] != key and chat.revision != revision)
    assert not chat.ready()["cache"]["enabled"]


def test_scaling_gives_as_many_replicas(chat, run):
    run(scripts("scaling.md")["Scaling"])
    until(lambda: chat.status["readyReplicas"] == 3)


@pytest.mark.parametrize("code", PARTS, ids=range(len(PARTS)))
def test_the_api_server_takes_each_manifest_whole(code, module_space):
    part = yaml.safe_load(code)
    if "kind" not in part:
        base = manifest("tried", cache=None)
        base["spec"] |= {key: part["spec"][key] for key in part["spec"].keys() & {"identity"}}
        part = merged(base, part)
    tried = ("apply", "--dry-run=server", "--validate=strict", "--filename=-", "--output=json")
    taken = json.loads(module_space.cluster.kubectl(*tried, stdin=json.dumps(part)))
    assert taken["kind"] in (SID, "CachePurge")
    assert taken["spec"].keys() >= part["spec"].keys()
