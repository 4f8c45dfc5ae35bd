"""The operator at 100 and 1,000 resources: `python -m benchmarks.scale [COUNT ...]`.

Each resource has every pin and no replica, so this measures the operator and not pods starting.
"""

import re
import secrets
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from devcluster import images
from devcluster.cluster import dev_cluster
from devcluster.setup.cache import CHECKOUT
from kvseal_operator.cluster.api import Api

SID = "SecureInferenceDeployment"
BROKEN = 20
WRITES = re.compile(
    r'apiserver_request_total\{.*resource="(secureinferencedeployments|cachepurges|deployments'
    r'|secrets|services|configmaps|events)".*verb="(POST|PUT|PATCH|DELETE)".*\} (\S+)'
)


def resource(name, **more):
    spec = {
        "replicas": 0,
        "region": "lon1",
        "model": {"uri": "s3://a/b", "weightsSha256": "a" * 64, "tokenizerSha256": "b" * 64},
        "engine": {"image": f"vllm/vllm-openai@sha256:{'1' * 64}"},
        "identity": {"apiKeys": {"secretName": "tenants"}},
    }
    metadata = {"name": name, "namespace": "default"}
    return {
        "apiVersion": "kvseal.io/v1alpha1",
        "kind": SID,
        "metadata": metadata,
        "spec": spec | more,
    }


def is_ready(found):
    return ("Ready", "True") in [
        (c["type"], c["status"]) for c in found["status"].get("conditions", ())
    ]


def seconds_to_ready(api, names):
    started, waiting = time.monotonic(), list(names)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(api.create, map(resource, names)))
    while waiting:
        if is_ready(api.get(SID, "default", waiting[-1])):
            waiting.pop()
        else:
            time.sleep(0.05 if len(waiting) == 1 else 0.5)
    return time.monotonic() - started


def one_more(api, prefix):
    return sorted(seconds_to_ready(api, [f"{prefix}-{n}"]) for n in range(7))[3]


def writes(cluster):
    metrics = cluster.kubectl("get", "--raw", "/metrics")
    return sum(float(count) for *_, count in WRITES.findall(metrics))


def measure(count):
    with dev_cluster() as cluster:
        cluster.kubectl("apply", "--filename", CHECKOUT / "crds")
        cluster.kubectl("wait", "crd", "--all", "--for=condition=Established")
        key = f"--from-literal=acme={secrets.token_hex(24)}"
        cluster.kubectl("create", "secret", "generic", "tenants", key)
        api = Api.connect(str(cluster.kubeconfig))
        command = [
            Path(sys.executable).with_name("kvseal-operator"),
            "--runtime-image",
            images.KVSEAL,
        ]
        with subprocess.Popen(
            [*command, "--kubeconfig", cluster.kubeconfig], stdout=subprocess.DEVNULL
        ) as operator:
            try:
                seconds_to_ready(api, ["first"])
                converged = seconds_to_ready(api, [f"r{n}" for n in range(count)])
                time.sleep(5)
                # Long enough for every resource to be looked at again.
                rest, before = max(30, count / 3) + 5, writes(cluster)
                time.sleep(rest)
                at_rest = writes(cluster) - before
                alone = one_more(api, "alone")
                for n in range(BROKEN):
                    faults = [
                        {"identity": {"apiKeys": {"secretName": "missing"}}},
                        {"podTemplate": {"spec": {"tolerations": [{"operator": "Sometimes"}]}}},
                    ]
                    api.create(resource(f"broken-{n}", **faults[n % 2]))
                time.sleep(10)
                beside = one_more(api, "beside")
                status = Path(f"/proc/{operator.pid}/status").read_text()
            finally:
                operator.kill()
    peak = int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024
    cells = [
        f"{count:,}",
        f"{converged:.0f} s ({converged / count * 1000:.0f} ms each)",
        f"{at_rest:.0f} in {rest:.0f} s",
        f"{peak:.0f} MiB",
        f"{alone:.2f} s, {beside:.2f} s",
    ]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    print(
        "| Resources | All Ready after | Writes at rest | Peak memory "
        f"| One more is Ready after: alone, beside {BROKEN} broken |\n|---|---|---|---|---|"
    )
    for count in sys.argv[1:] or (100, 1000):
        print(measure(int(count)), flush=True)
