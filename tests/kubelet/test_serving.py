"""The example on a real kubelet, container runtime and kube-proxy, in order."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from devcluster import images
from devcluster.client import OPERATOR_NAMESPACE
from devcluster.demo.asking import long_prompt
from tests.kubelet.pods import name_of, plain_pod, python, serving_pods, statuses, until
from tests.support.cluster import RESTRICTED, admin_token

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1500)]

STREAM_SECONDS = 30
CONFINEMENT = """
import os
status = dict(line.split(":\\t", 1) for line in open("/proc/1/status").read().splitlines())
result = {name: status[name].split()[0] for name in ("Uid", "CapBnd", "NoNewPrivs", "Seccomp")}
result["readOnly"] = bool(os.statvfs("/").f_flag & os.ST_RDONLY)
"""
CONFINED = {"Uid": "65532", "CapBnd": "0" * 16, "NoNewPrivs": "1", "Seccomp": "2", "readOnly": True}
RUNTIME = """
import importlib.util, sys
found = importlib.util.find_spec("kvseal")
result = {"from": found and found.origin, "prefix": sys.base_prefix}
"""


@pytest.fixture(scope="module")
def foreign(cluster):
    """The engine's image as its makers would run it."""
    yield plain_pod(cluster, "foreign", images.VLLM)
    cluster.kubectl("delete", "pod", "foreign")


def served_by(steps, pod):
    """How many requests a pod's gate has relayed."""
    log = steps.cluster.kubectl("logs", name_of(pod), "--container=gate")
    return log.count('"relayed"')


def test_the_stamped_digest_is_the_runtimes_and_the_pod_runs_by_it(cluster, steps, foreign):
    digest = cluster.get("pod", foreign)["status"]["containerStatuses"][0]["imageID"].split("@")[1]
    assert steps.stamps()["KVSEAL_IMAGE_DIGEST"] == digest
    assert steps.pod()["spec"]["containers"][0]["image"] == f"{images.VLLM}@{digest}"
    assert statuses(steps.pod())["engine"]["imageID"].endswith(f"@{digest}")


def test_the_runtime_is_injected_into_an_image_that_has_none(cluster, steps, foreign):
    engine, gate = (
        python(steps.cluster, name_of(steps.pod()), container, RUNTIME)
        for container in ("engine", "gate")
    )
    assert python(cluster, foreign, foreign, RUNTIME)["from"] is None
    assert engine["from"].startswith("/kvseal/runtime/")
    assert engine["prefix"] != gate["prefix"]
    (acme, zephyr), prompt = steps.tenants(), long_prompt(150)
    assert [bool(one.ask(prompt).cached_tokens) for one in (acme, acme, zephyr)] == [0, 1, 0]


def test_each_container_is_confined_though_the_engines_image_asks_for_root(cluster, steps, foreign):
    left_alone = python(cluster, foreign, foreign, CONFINEMENT)
    assert all(left_alone[name] != CONFINED[name] for name in CONFINED)
    for container in ("engine", "gate"):
        assert python(steps.cluster, name_of(steps.pod()), container, CONFINEMENT) == CONFINED
    system = cluster.within(OPERATOR_NAMESPACE)
    assert python(system, "deployment/kvseal-operator", "operator", CONFINEMENT) == CONFINED


def test_the_engine_cannot_change_its_runtime_its_model_or_its_policy(steps):
    script = """
import os
result = sorted(n for n in os.listdir("/kvseal") if os.access(f"/kvseal/{n}", os.W_OK))
"""
    assert python(steps.cluster, name_of(steps.pod()), "engine", script) == ["home", "socket"]


def test_a_pod_is_ready_only_after_its_injection_its_download_and_its_self_test(steps):
    pod = steps.pod()
    found = statuses(pod)
    inject, fetch = (found[name]["state"]["terminated"] for name in ("inject", "fetch-model"))
    started = min(found[name]["state"]["running"]["startedAt"] for name in ("engine", "gate"))
    log = steps.cluster.kubectl("logs", name_of(pod), "--container=engine", "--timestamps")
    tested = next(line for line in log.splitlines() if "self-test passed" in line)[:19] + "Z"
    (ready,) = (
        c["lastTransitionTime"] for c in pod["status"]["conditions"] if c["type"] == "Ready"
    )
    order = [inject["finishedAt"], fetch["finishedAt"], started, tested, ready]
    assert order == sorted(order)


def test_a_pod_gets_a_new_key_and_the_switch_before_its_kubelet_would_look(steps):
    """The control mounts the same things, and nobody prompts its kubelet."""
    sources = [{"secret": {"name": "chat-keyring"}}, {"configMap": {"name": "chat-policy"}}]
    plain_pod(steps.cluster, "control", images.VLLM, RESTRICTED, projected={"sources": sources})

    def control_has(name):
        return steps.cluster.kubectl("exec", "control", "--", "sha256sum", f"/mounted/{name}")

    def outruns_control(file, two_changes):
        """Unprompted, a kubelet would take two turns over them, and the control would have one."""
        before = control_has(file)
        two_changes()
        return control_has(file) == before

    def switch():
        steps.cluster.kvseal("cache", "off", "chat", "--reason=drill", "--wait")
        assert not any(steps.tenants()[0].ask(prompt).cached_tokens for _ in range(2))
        steps.cluster.kvseal("cache", "on", "chat", "--wait")

    def replace_keys():
        for _ in range(2):
            steps.cluster.kvseal("rotate", "chat", "--emergency", "--yes", "--wait")

    prompt, first = long_prompt(150), control_has("keyring.json")
    # The control's own turn, once a minute, may fall within a try.
    assert any(outruns_control("policy.json", switch) for _ in range(3))
    assert any(outruns_control("keyring.json", replace_keys) for _ in range(3))
    until(lambda: control_has("keyring.json") != first)
    steps.cluster.kubectl("delete", "pod", "control")


@pytest.mark.parametrize("container", ["gate", "engine"])
def test_a_container_that_ends_comes_back_beside_the_other(steps, container):
    def answer():
        with contextlib.suppress(openai.APIConnectionError, openai.InternalServerError):
            return acme.ask("Hello").text

    name, acme = name_of(steps.pod()), steps.tenants()[0]
    before = acme.ask("Hello").text
    steps.cluster.kubectl("exec", name, f"--container={container}", "--", "sh", "-c", "kill 1")
    until(lambda: statuses(steps.pod())[container]["restartCount"] == 1)
    assert until(answer) == before
    assert name_of(steps.pod()) == name
    assert not acme.ask(prompt := long_prompt(150)).cached_tokens
    assert acme.ask(prompt).cached_tokens


def test_the_service_spreads_a_clients_requests_over_the_ready_pods_alone(cluster, steps, foreign):
    acme = steps.tenants()[0]
    steps.cluster.kubectl("scale", "sid/chat", "--replicas=2")
    until(lambda: len(serving_pods(steps.cluster)) == 2)
    while steps.cluster.get("sid", "chat")["status"]["readyReplicas"] < 2:
        acme.complete("Hello", max_tokens=1)
        time.sleep(1)
    script = f"""
import urllib.request
direct = urllib.request.build_opener(urllib.request.ProxyHandler({{}}))
body = b'{{"model": "chat", "prompt": "Hello %d", "max_tokens": 1}}'
headers = {{"Authorization": "Bearer {acme.key}", "Content-Type": "application/json"}}
url = "{steps.ready()["endpoint"]}/completions"
result = [direct.open(urllib.request.Request(url, body % n, headers)).status for n in range(30)]
"""
    pods = serving_pods(steps.cluster)
    before = [served_by(steps, pod) for pod in pods]
    assert python(cluster, foreign, foreign, script) == [200] * 30
    assert all(served_by(steps, pod) > count for pod, count in zip(pods, before, strict=True))


@contextlib.contextmanager
def draining(steps):
    """A pod is deleted in the middle of a stream, which must go on to its end."""
    ask = {"model": "chat", "prompt": "Once", "extra_body": {"ignore_eos": True}}
    assert steps.ready()["readyReplicas"] == 2
    with steps.tenants()[0].client() as client, ThreadPoolExecutor(1) as beside:
        arrivals = [
            time.monotonic() for _ in client.completions.create(**ask, max_tokens=30, stream=True)
        ]
        tokens = int(STREAM_SECONDS * len(arrivals) / (arrivals[-1] - arrivals[0]))
        stream = client.completions.create(**ask, max_tokens=min(tokens, 4000), stream=True)
        (busy,) = (
            name for name in map(name_of, serving_pods(steps.cluster)) if serves(steps, name)
        )
        steps.cluster.kubectl("delete", "pod", busy, "--wait=false")
        reading = beside.submit(list, stream)
        until(lambda: "draining" in steps.cluster.kubectl("logs", busy, "--container=gate"))
        assert not reading.done()
        yield busy, reading
        assert reading.result()[-1].choices[0].finish_reason == "length"
    # Well within its grace period, so nothing had to be killed.
    steps.cluster.kubectl("wait", f"pod/{busy}", "--for=delete", "--timeout=120s")


def serves(steps, name):
    path = f"/api/v1/namespaces/{steps.cluster.namespace}/pods/{name}:8001/proxy/metrics"
    path += f"?token={admin_token(steps.cluster.get('pod', name))}"
    return "kvseal_gate_requests_in_flight 1" in steps.cluster.kubectl("get", "--raw", path)


def test_a_deleted_pod_finishes_its_stream_and_the_other_takes_the_new_requests(steps):
    acme = steps.tenants()[0]
    with draining(steps) as (_, reading):
        while not reading.done():
            acme.complete("Hello", max_tokens=1)
            time.sleep(1)


def test_status_names_a_draining_pod_which_no_kubelet_brings_the_switch(steps):
    def cache():
        return steps.cluster.get("sid", "chat")["status"]["cache"]

    with draining(steps) as (busy, _):
        steps.cluster.kvseal("cache", "off", "chat", "--reason=drill")
        until(lambda: cache()["unconfirmedPods"] == [busy])
    until(lambda: cache()["confirmed"])


def test_helm_test_passes(cluster):
    system = cluster.within(OPERATOR_NAMESPACE)
    assert "ok: it has recorded the purge" in system.helm("test", "kvseal", "--logs")
