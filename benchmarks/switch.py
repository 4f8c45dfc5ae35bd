"""How soon the kill switch is in force on a real engine, and a Secret's change in its pod.

With `KUBECONFIG` and `KVSEAL_IMAGE` set, it measures that cluster.

In force: the gate has the policy, so no new request can hit. Confirmed: the resource's status says
that the engine has zeroed its blocks too. Both are timed from the start of the command.
"""

import contextlib
import os
import random
import secrets
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

from devcluster import images
from devcluster.client import Client
from devcluster.cluster import dev_cluster
from devcluster.demo.asking import long_prompt
from devcluster.demo.steps import Steps
from kvseal_operator.cluster.api import Api
from kvseal_operator.cluster.gates import ask_gates
from tests.support.processes import eventually

ROUNDS = 20
SLOW_ROUNDS = 3
LIMIT = 2
SID = ("SecureInferenceDeployment", "default", "chat")


def seconds_until(check, started):
    while not check():
        time.sleep(0.02)
    return time.monotonic() - started


def report(api, pod):
    """On a busy machine, a gate may miss a turn."""
    (found,) = eventually(lambda: ask_gates(api, [pod]), timeout=60).values()
    return found


def one_round(steps, api, turn_off):
    def policy():
        return report(api, pod).policy

    def cache():
        return api.get(*SID)["status"]["cache"]

    acme, prompt, pod = steps.tenants()[0], long_prompt(300), steps.pod()
    while not acme.ask(prompt).cached_tokens:
        pass
    # A kubelet works in beats of a second. Each round meets it at another point.
    time.sleep(random.random())
    before, started = policy(), time.monotonic()
    with ThreadPoolExecutor() as pool:
        pool.submit(turn_off)
        in_force = seconds_until(lambda: policy() != before, started)
        confirmed = seconds_until(lambda: (now := cache())["confirmed"] > now["enabled"], started)
    assert not acme.ask(prompt).cached_tokens
    on = {"metadata": {"annotations": {"kvseal.io/cache-disabled": None}}}
    api.patch(*SID, on | {"spec": {"cache": {"enabled": True}}})
    seconds_until(lambda: (now := cache())["confirmed"] and now["enabled"], started)
    return in_force, confirmed


def new_keyring(steps, api):
    def key():
        return report(api, pod).current_key

    pod = steps.pod()
    time.sleep(random.random())
    before, started = key(), time.monotonic()
    api.patch(*SID, {"metadata": {"annotations": {"kvseal.io/replace-keys": str(started)}}})
    seconds = seconds_until(lambda: key() != before, started)
    steps.ready()
    return seconds


def new_api_key(steps, api):
    """Nothing prompts the kubelet for this Secret, so it shows the kubelet's own pace."""

    def admitted():
        with contextlib.suppress(openai.AuthenticationError):
            return client.models.list()
        time.sleep(0.5)
        return False

    steps.keys["acme"] = secrets.token_hex(24)
    with steps.tenants()[0].client() as client:
        api.patch("Secret", "default", "chat-tenants", {"stringData": steps.keys})
        return seconds_until(admitted, time.monotonic())


def spread(seconds):
    return f"{statistics.median(seconds):.2f} s, {max(seconds):.2f} s"


def measure(cluster, image):
    cluster.install_operator(image)
    steps, api = Steps(cluster, image, lambda _: None), Api.connect(str(cluster.kubeconfig))
    steps.apply_examples()
    steps.ready()
    spec = '{"spec": {"cache": {"enabled": false}}}'
    ways = {
        "The spec": lambda: cluster.kubectl("patch", "sid/chat", "--type=merge", "-p", spec),
        "The annotation": lambda: cluster.kubectl(
            "annotate", "sid/chat", "kvseal.io/cache-disabled=x"
        ),
        "The plugin": lambda: cluster.kvseal("cache", "off", "chat", "--reason=x"),
    }
    print(f"| By | In force: median, worst | Worst, of the {LIMIT} s limit | Confirmed: median |")
    print("|---|---|---|---|")
    for name, turn_off in ways.items():
        rounds = [one_round(steps, api, turn_off) for _ in range(ROUNDS)]
        in_force, confirmed = zip(*rounds, strict=True)
        cells = [
            spread(in_force),
            f"{max(in_force) / LIMIT:.0%}",
            f"{statistics.median(confirmed):.2f} s",
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)

    print("\n| Secret | In the gate: median, worst |\n|---|---|")
    for name, change, rounds in (
        ("The keyring, replaced", new_keyring, ROUNDS),
        ("A tenant's API key", new_api_key, SLOW_ROUNDS),
    ):
        print(f"| {name} | {spread([change(steps, api) for _ in range(rounds)])} |", flush=True)


def main():
    if image := os.environ.get("KVSEAL_IMAGE"):
        measure(Client(Path(os.environ["KUBECONFIG"])), image)
    else:
        with dev_cluster() as cluster:
            measure(cluster, images.KVSEAL)


if __name__ == "__main__":
    main()
