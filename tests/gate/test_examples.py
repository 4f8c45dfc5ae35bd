"""The pods of examples/kserve and examples/leaderworkerset, against the commands that they run."""

from pathlib import Path

import pytest
import yaml

from devcluster.node.environment import expand
from kvseal.engines.launch import nodes
from kvseal.engines.vllm.settings import VLLM
from tests.gate.rig import unstarted
from tests.gate.stand_in import StandIn
from tests.support.processes import eventually, running

pytestmark = pytest.mark.engine

EXAMPLES = Path(__file__).parents[2] / "examples"


def documents(name):
    return yaml.safe_load_all((EXAMPLES / name / "chat.yaml").read_text())


@pytest.fixture(params=["kserve", "leaderworkerset"])
def example(request):
    """The policy, and the pod's two containers."""
    policy, *_, workload = documents(request.param)
    spec = workload["spec"]
    pod = spec.get("predictor") or spec["leaderWorkerTemplate"]["leaderTemplate"]["spec"]
    return policy["data"]["policy.json"], *pod["containers"]


def env_of(container):
    return {entry["name"]: entry.get("value", "127.0.0.1") for entry in container["env"]}


def test_a_leaderworkersets_pods_each_know_their_place_and_only_leaders_take_traffic():
    *_, gates, replicas, workload = documents("leaderworkerset")
    group = workload["spec"]["leaderWorkerTemplate"]
    for rank, role in enumerate(("leaderTemplate", "workerTemplate")):
        *gate, engine = group[role]["spec"]["containers"]
        given = {"LWS_GROUP_SIZE": str(group["size"]), "LWS_WORKER_INDEX": str(rank)}
        given["LWS_LEADER_ADDRESS"] = "chat-0.chat.default"
        env = {name: expand(value, given) for name, value in env_of(engine).items()}
        assert nodes.from_env(env) == nodes.Nodes(2, rank, "chat-0.chat.default")
        assert VLLM.why_not_on(2, engine["args"][engine["args"].index("--") + 1 :]) is None
        assert len(gate) == 1 - rank
    for service in (gates, replicas):
        assert service["spec"]["selector"]["leaderworkerset.sigs.k8s.io/worker-index"] == "0"


def test_the_gate_serves_with_only_what_its_container_is_given(example):
    policy, gate, _ = example
    with unstarted() as rig:

        def here(text):
            return text.replace("/kvseal/", f"{rig.folder}/pod/")

        mounts = {one["name"]: Path(here(one["mountPath"])) for one in gate["volumeMounts"]}
        for folder in mounts.values():
            folder.mkdir(parents=True)
        rig.keys.replace(mounts["tenants"])
        rig.ring.save(mounts["keys"] / "keyring.json")
        (mounts["policy"] / "policy.json").write_text(policy)
        engine = StandIn(mounts["socket"] / "engine.sock", env_of(gate)["KVSEAL_MODEL"])
        command = [rig.command[0], *gate["command"][1:], *map(here, gate["args"])]
        command += ["--host=127.0.0.1", f"--port={rig.port}", f"--admin-port={rig.admin_port}"]
        command += [f"--replica-port={rig.replica_port}"]
        env = {name: here(value) for name, value in env_of(gate).items()}
        try:
            with running(command, rig.log, env):
                eventually(
                    lambda: rig.admin(gate["readinessProbe"]["httpGet"]["path"]).status == 200
                )
                assert (rig.ask().status, rig.ask(key=None).status) == (200, 401)
        finally:
            engine.stop()
