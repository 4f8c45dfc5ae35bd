"""`gate.routing`, and gates that find one another by the headless Service."""

import math
import re
import secrets
from collections import Counter

import pytest

from kvseal_operator.manifests.common import Installation
from kvseal_operator.plan.preview import children, effect
from tests.operator.space import merged, until
from tests.operator.test_gate_fields import gate_args, resource

NONE = {"gate": {"routing": "None"}}


def services(**spec):
    made = children(resource(**spec), Installation("kvseal"))
    return {one["metadata"]["name"]: one["spec"] for one in made if one["kind"] == "Service"}


def test_gates_are_given_the_name_of_a_headless_service_of_their_ready_pods():
    [(name, port)] = gate_args().siblings
    headless = services()[name]
    assert (headless["clusterIP"], port) == ("None", None)
    assert headless["selector"] == services()["chat"]["selector"]
    assert "publishNotReadyAddresses" not in headless


def test_with_routing_none_gates_have_no_siblings_and_keep_their_revision():
    assert (gate_args(**NONE).siblings, list(services(**NONE))) == ([], ["chat"])
    changed = effect(resource(), resource(**NONE), Installation("kvseal"))
    assert (changed.restarts_pods, changed.new_revision) == (True, False)


def test_a_service_of_that_name_that_is_not_ours_is_left_alone(simulated):
    theirs = simulated.create("Service", "chat-replicas", spec={"ports": [{"port": 80}]})
    simulated.apply()
    assert "Service chat-replicas" in simulated.reaches("Stalled", "NameTaken")
    simulated.edit(**NONE)
    simulated.ready()
    assert simulated.get("Service", "chat-replicas") == theirs


def siblings(space):
    """How many siblings each pod that is staying has, or None if it does not route."""
    pods = [pod for pod in space.pods() if "deletionTimestamp" not in pod["metadata"]]
    pages = (space.admin(pod, "/metrics") for pod in pods)
    counts = sorted(float(re.search(r"(?m)^kvseal_gate_siblings (.+)", page)[1]) for page in pages)
    return [None if math.isnan(count) else count for count in counts]


def homes(space, prompts):
    """The one pod that serves each prompt, however often the Service is asked."""
    found = [{space.ask(prompt=prompt)["pod"] for _ in range(3)} for prompt in prompts]
    assert all(len(pods) == 1 for pods in found)
    return [pods.pop() for pods in found]


def test_each_conversation_has_one_pod_behind_the_service(live):
    until(lambda: siblings(live) == [1, 1])
    assert len(set(homes(live, [secrets.token_hex(8) for _ in range(24)]))) == 2


@pytest.mark.wide
def test_a_fleet_scales_holds_a_canary_and_stops_routing_with_no_failed_request(space):
    prompts = [f"conversation {number}" for number in range(30)]
    space.deploy(replicas=2, **merged(space.pins(), {"cache": {"store": None}}))
    until(lambda: siblings(space) == [1, 1])
    of_two = homes(space, prompts)
    with space.traffic():
        space.edit(replicas=3)
        space.ready()
        until(lambda: siblings(space) == [2, 2, 2])
        pairs = zip(of_two, homes(space, prompts), strict=True)
        [new] = {now for then, now in pairs if now != then}
        assert new not in of_two

        space.edit(replicas=2)
        space.ready()
        until(lambda: siblings(space) == [1, 1])
        homes(space, prompts)

        green = merged(space.pins("green"), {"model": {"uri": "pvc://models/green"}})
        space.edit(**merged(green, {"rollout": {"canary": True}}))
        space.reaches("Reconciling", "CanaryHeld")
        until(lambda: siblings(space) == [0, 1, 1])
        served = Counter(space.ask(prompt="one conversation")["model"] for _ in range(150))
        assert 20 < served["green"] < 80  # a third is 50

        space.edit(rollout={"canary": False}, **NONE)
        space.ready()
        until(lambda: len({space.ask(prompt="one conversation")["pod"] for _ in range(8)}) == 2)
        assert siblings(space) == [None, None]
