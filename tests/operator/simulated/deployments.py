"""The Deployment controller: it replaces pods at the pace that the strategy allows."""

import math
from datetime import timedelta

from kvseal_operator.api.names import digest
from kvseal_operator.plan.observed import is_ready, label
from tests.operator.space import merged

HASH = "pod-template-hash"


def make_pod(server, owner, **labels):
    template, meta = owner["spec"]["template"], owner["metadata"]
    own = {"generateName": f"{meta['name']}-", "namespace": meta["namespace"], "labels": labels}
    own["ownerReferences"] = [{"uid": meta["uid"]}]
    pod = {"kind": "Pod", "metadata": own, "status": {"phase": "Pending"}}
    return server.create(merged(template, pod))


def keep_ordinals(server, stateful_set):
    """The StatefulSet controller, which makes a pod again once its name is free."""
    spec, meta = stateful_set["spec"], stateful_set["metadata"]
    for ordinal in range(spec["ordinals"]["start"], spec["ordinals"]["start"] + spec["replicas"]):
        if (name := f"{meta['name']}-{ordinal}") not in server.objects["Pod"]:
            make_pod(
                server, merged(stateful_set, {"spec": {"template": {"metadata": {"name": name}}}})
            )


def is_stopping(pod):
    return "deletionTimestamp" in pod["metadata"]


def stop(server, pod, now):
    end = now + timedelta(seconds=pod["spec"]["terminationGracePeriodSeconds"])
    return server.replace(merged(pod, {"metadata": {"deletionTimestamp": end.isoformat()}}))


def roll(server, deployment, now):
    spec, wanted = deployment["spec"], deployment["spec"]["replicas"]
    pace, newest = spec["strategy"]["rollingUpdate"], digest(spec["template"])

    def count(limit, rounded):
        return limit if isinstance(limit, int) else rounded(wanted * int(limit[:-1]) / 100)

    def pods():
        alive = [pod for pod in server.owned_by(deployment, "Pod") if not is_stopping(pod)]
        return sorted(alive, key=is_ready), [pod for pod in alive if label(pod, HASH) == newest]

    every, new = pods()
    spare = sum(map(is_ready, every)) - wanted + count(pace["maxUnavailable"], math.floor)
    for pod in every:
        if pod in new[wanted:] or (pod not in new and (spare > 0 or not is_ready(pod))):
            stop(server, pod, now)
            spare -= is_ready(pod)

    every, new = pods()
    room = wanted + count(pace["maxSurge"], math.ceil) - len(every)
    for _ in range(min(room, wanted - len(new))):
        make_pod(server, deployment, **{HASH: newest})

    every, new = pods()
    ready = sum(map(is_ready, every))
    status = {"replicas": len(every), "updatedReplicas": len(new)}
    status |= {"readyReplicas": ready, "availableReplicas": ready}
    status["observedGeneration"] = deployment["metadata"]["generation"]
    server.replace(deployment | {"status": status})
