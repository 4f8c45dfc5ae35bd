"""The pods of examples/kserve and examples/leaderworkerset, against the commands that they run."""

from pathlib import Path

import pytest
import yaml

from tests.gate.rig import unstarted
from tests.gate.stand_in import StandIn
from tests.support.processes import eventually, running

pytestmark = pytest.mark.engine

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(params=["kserve", "leaderworkerset"])
def example(request):
    """The policy, and the pod's two containers."""
    policy, *_, workload = yaml.safe_load_all((EXAMPLES / request.param / "chat.yaml").read_text())
    spec = workload["spec"]
    pod = spec.get("predictor") or spec["leaderWorkerTemplate"]["workerTemplate"]["spec"]
    return policy["data"]["policy.json"], *pod["containers"]


def env_of(container):
    return {entry["name"]: entry.get("value", "127.0.0.1") for entry in container["env"]}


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
