"""The tokens that keep tenants out of the gates' admin ports and the operator's metrics."""

import asyncio
import json
import logging

import pytest
from aiohttp import TCPConnector
from aiohttp.test_utils import TestClient, TestServer

from devcluster.client import OPERATOR_NAMESPACE
from kvseal.core.boundary import tenant_label
from kvseal_operator.cluster.api import ApiError
from kvseal_operator.main import JsonLines
from kvseal_operator.reconcile import health
from tests.operator.space import ENGINE, until
from tests.operator.world import World
from tests.support.cluster import RESTRICTED

ANNOTATION = "kvseal.io/admin-token"
# Prints the status and the body that each URL gives.
VISIT = """
import json, sys, urllib.request
opener = urllib.request.OpenerDirector()
opener.add_handler(urllib.request.HTTPHandler())
replies = map(opener.open, sys.argv[1:])
print(json.dumps([[reply.status, reply.read().decode()] for reply in replies]))
"""


def template_of(world):
    return json.loads(world.sid.status.pod_template.text)


def token_of(world):
    return template_of(world)["metadata"]["annotations"][ANNOTATION]


def test_a_pods_annotation_and_its_gate_have_the_token_and_nothing_else_does():
    world = World()
    token, (_, gate) = token_of(world), template_of(world)["spec"]["containers"]
    assert len(token) >= 32
    assert {"name": "KVSEAL_ADMIN_TOKEN", "value": token} in gate["env"]
    assert world.sid.status.pod_template.text.count(token) == 2
    assert token not in str([world.records, world.sid.status.conditions, world.objects])


def test_a_token_takes_the_keyring_to_make_and_is_one_revisions():
    first, second = World(), World()
    assert first.sid.status.revision.id == second.sid.status.revision.id
    assert token_of(first) != token_of(second)
    before = token_of(first)
    first.edit(engine={"args": ["--dtype=half"]})
    assert token_of(first.after()) != before


@pytest.mark.parametrize("request_", ["kvseal.io/rotate-keys", "kvseal.io/replace-keys"])
def test_new_keys_restart_no_pod(request_):
    world = World()
    before, key = template_of(world), world.ring.current
    world.describe(annotations={request_: "now"})
    assert world.after().ring.current != key
    assert template_of(world) == before


def test_no_error_or_log_line_quotes_a_token():
    quoted = f"Max retries exceeded with url: /proxy/status?token={token_of(World())} (refused)"
    line = JsonLines().format(logging.makeLogRecord({"msg": quoted}))
    for text in (str(ApiError(0, quoted)), line):
        assert "token=REDACTED (refused)" in text


def test_only_the_resources_own_pods_may_reach_the_replicas_port():
    world = World(networkPolicy={"clients": [{"namespaceSelector": {}}]})
    _, gate = template_of(world)["spec"]["containers"]
    assert {"name": "replicas", "containerPort": 8002} in gate["ports"]
    rules = world.objects["NetworkPolicy", "chat"]["spec"]["ingress"]
    (peers,) = (rule["from"] for rule in rules if {"port": 8002} in rule["ports"])
    assert peers == [{"podSelector": {"matchLabels": {"kvseal.io/name": "chat"}}}]


def test_a_pod_leaves_the_service_at_its_first_failed_probe():
    probe = template_of(World())["spec"]["containers"][1]["readinessProbe"]
    assert (probe["periodSeconds"], probe["failureThreshold"]) == (1, 1)


def status_of(url, token, caller="127.0.0.1"):
    async def visit():
        connector = TCPConnector(local_addr=(caller, 0))
        async with TestClient(TestServer(health.application(token)), connector=connector) as client:
            return (await client.get(url)).status

    return asyncio.run(visit())


def test_the_operators_metrics_take_its_token():
    urls = ["/healthz", "/metrics?token=secret", "/metrics", "/metrics?token=s%C3%A9cret"]
    assert [status_of(url, "secret") for url in urls] == [200, 200, 403, 403]


def test_an_operator_with_no_token_shows_its_metrics_only_to_localhost():
    assert [status_of("/metrics", None, ip) for ip in ("127.0.0.1", "127.0.0.2")] == [200, 403]


@pytest.mark.cluster
def test_a_pod_of_another_namespace_learns_nothing_from_an_admin_port(shared_space, space):
    pod = shared_space.get("Pod", shared_space.ask("acme", "a new prompt")["pod"])
    label = tenant_label(shared_space.ring(), "acme")
    operator = next(
        found
        for found in space.api.list("Pod", OPERATOR_NAMESPACE)
        if found["status"]["phase"] == "Running" and "deletionTimestamp" not in found["metadata"]
    )
    gate, own = (f"http://{found['status']['podIP']}" for found in (pod, operator))
    closed = [f"{gate}:8001/metrics", f"{gate}:8001/status", f"{own}:8080/metrics"]
    # The control: with what only a reader of the pods has, the same pod does get the counters.
    tokens = [pod["metadata"]["annotations"][ANNOTATION]] * 2 + [operator["metadata"]["uid"]]
    opened = [f"{url}?token={token}" for url, token in zip(closed, tokens, strict=True)]

    command = ["python", "-c", VISIT, *closed, *opened]
    visitor = {"name": "visit", "image": ENGINE, "command": command, "securityContext": RESTRICTED}
    until(lambda: space.get("ServiceAccount", "default"))
    space.create("Pod", "visit", spec={"containers": [visitor], "restartPolicy": "Never"})
    until(lambda: space.get("Pod", "visit")["status"]["phase"] in ("Succeeded", "Failed"))
    statuses, bodies = zip(*json.loads(space.cluster.kubectl("logs", "visit")), strict=True)

    assert statuses == (403, 403, 403, 200, 200, 200)
    assert [label in body for body in bodies[:4]] == [False, False, False, True]
    # The operator asks directly, and the plugin through the API server.
    shared_space.poke()
    until(lambda: shared_space.status["tenantsSeen"])
    made = shared_space.cluster.kvseal("report", "chat", "--no-scan", "-o=json")
    assert len(json.loads(made)["rejects"]) == len(shared_space.pods())
    events = json.dumps(shared_space.list("Event"))
    assert tokens[0] not in made + events + shared_space.operator_log()
