"""A node, and what it can reach: a registry, the models' sources and the stores.

It plays each container from the command and the env that the operator gave it.
"""

import base64
import json
from collections import Counter, defaultdict
from dataclasses import asdict
from datetime import timedelta

from kvseal.core.errors import KvsealError
from kvseal.engines.launch import last_scrub
from kvseal.provenance.fingerprint import fingerprint
from kvseal_operator.api import names
from kvseal_operator.cluster.api import ApiError
from kvseal_operator.manifests.replica import worker_names
from kvseal_operator.manifests.volumes import mounted_by
from kvseal_operator.plan.observed import is_ready, label, name_of, owners
from tests.operator.simulated.deployments import is_stopping, keep_ordinals, make_pod, roll, stop
from tests.operator.simulated.replica import Replica
from tests.operator.space import ENGINE, merged

NAME = "dev"
# As with a kubelet, mounts are refreshed this often, and at once when a pod's annotations change.
REFRESH = timedelta(minutes=1)
STEPS_TO_STOP = 3


class Failure(Exception):
    """A container's last words."""


class Node:
    def __init__(self, server, models):
        self._server, self._models = server, models
        self._mounted, self._stopping, self._answered = {}, Counter(), set()
        self.registry = {ENGINE: f"localhost/stand-in@sha256:{'1' * 64}"}
        """By tag, the id that the node reports for the image."""
        self.other_digests = set()
        """What it can pull by digest, besides those ids."""
        self.branch = None
        """The commit that a hub's branch stands for. Each commit is a folder of models."""
        self.stores, self.stores_down = defaultdict(set), set()
        self.replicas = {}
        self.workers = {}
        """The further pods of replicas, which only mount files."""
        self.worker_trouble = None
        """The status that a worker gets in place of starting."""
        self.room = 100
        """For how many serving pods."""
        self.jobs_run = []
        self.watch = lambda pod: None
        """It is given the last state of each serving pod."""
        self._zeroed = Counter()
        self.dry_run = _dry_run
        """From an engine's command to its report."""
        server.create(
            {"kind": "Node", "metadata": {"name": NAME, "labels": {names.REGION: "local"}}}
        )

    def step(self, now):
        server = self._server
        makers = {
            one["metadata"]["uid"]: one
            for kind in ("Deployment", "StatefulSet", "Job")
            for one in server.all(kind)
        }
        for pod in server.all("Pod"):
            if is_stopping(pod):
                self._drain(pod)
            elif not owners(pod) & makers.keys():
                stop(server, pod, now)
            elif pod["spec"].get("schedulingGates"):
                continue
            elif label(pod, names.WORKER_OF):
                self._run_worker(pod, now)
            elif pod["status"]["phase"] == "Pending":
                self._start(pod, now)
            elif name_of(pod) in self.replicas:
                self.replicas[name_of(pod)].scrub()
                self._refresh(pod, now)
        for maker in makers.values():
            if maker["kind"] == "Deployment":
                roll(server, maker, now)
            elif maker["kind"] == "StatefulSet":
                if name_of(maker) in server.objects["StatefulSet"]:
                    keep_ordinals(server, maker)
            elif not server.owned_by(maker, "Pod"):
                make_pod(server, maker)

    def serving(self):
        pods = (pod for pod in self._server.all("Pod") if is_ready(pod) and not is_stopping(pod))
        return [self.replicas[name_of(pod)] for pod in pods if label(pod, names.NAME)]

    def admin_port(self, pod, query):
        token = self._env(pod["spec"]["containers"][1]).get("KVSEAL_ADMIN_TOKEN")
        if name_of(pod) not in self.replicas or query.get("token") != token:
            raise ApiError(403, "the gate does not answer")
        status = self.replicas[name_of(pod)].status() | {"store": self._store_state(pod)}
        if workers := [self.workers[name] for name in worker_names(pod) if name in self.workers]:
            status["engine"]["workers"] = [worker.as_worker() for worker in workers]
        return status

    def _run_worker(self, pod, now):
        if (name := name_of(pod)) in self.workers:
            return self._refresh(pod, now)
        if not (status := self.worker_trouble):
            self.workers[name] = Replica(name, label(pod, names.REVISION), None, None, "")
            self._refresh(pod, now)
            status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        return self._server.replace(pod | {"status": status})

    def _store_state(self, pod):
        if not (url := self._env(pod["spec"]["containers"][0]).get("KVSEAL_STORE_URL")):
            return None
        if "--runner=pooling" in pod["spec"]["containers"][0]["command"]:
            return {"answered": False, "error": None, "unused": "this is a pooling model"}
        if url in self.stores_down:
            return {"answered": name_of(pod) in self._answered, "error": "connection refused"}
        self._answered.add(name_of(pod))
        return {"answered": True, "error": None}

    def _drain(self, pod):
        name = name_of(pod)
        self._stopping[name] += 1
        replica = self.replicas.get(name)
        replica = replica or self.workers.get(name)
        if not replica or (self._stopping[name] >= STEPS_TO_STOP and not replica.in_flight):
            if replica:
                self._stop_engine(pod, replica)
            self.workers.pop(name, None)
            self.replicas.pop(name, None)
            self._server.delete(pod)

    def _stop_engine(self, pod, replica):
        """A worker has a part of each of its leader's blocks."""
        self._zeroed[replica.name] = len(replica.cached)
        blocks = self._zeroed[label(pod, names.WORKER_OF) or replica.name]
        ended = {"exitCode": 0, "message": last_scrub.WORDS.format(blocks)}
        state = {"terminated": ended if replica.scrubbing else {"exitCode": 137}}
        self.watch(pod | {"status": {"containerStatuses": [{"name": "engine", "state": state}]}})

    def _start(self, pod, now):
        if pod["spec"].get("restartPolicy") == "Never":
            status = self._run_job(pod["spec"], now)
        elif not self.workers.keys() >= set(worker_names(pod)):
            return
        elif len(self.replicas) >= self.room:
            refusal = {"type": "PodScheduled", "status": "False", "message": "Insufficient gpu."}
            status = {"phase": "Pending", "conditions": [refusal]}
        else:
            status = self._serve(pod, now)
        self._server.replace(merged(pod, {"spec": {"nodeName": NAME}}) | {"status": status})

    def _serve(self, pod, now):
        engine, running = pod["spec"]["containers"][0], {"state": {"running": {}}}
        statuses = [running | {"name": name, "restartCount": 0} for name in ("engine", "gate")]
        env, ready = self._env(engine), "True"
        try:
            model = self._load(pod["spec"], env)
        except Failure as failure:
            crash = {"terminated": {"exitCode": 1, "message": str(failure)}}
            statuses[0] |= {"state": {"waiting": {}}, "lastState": crash, "restartCount": 2}
            ready = "False"
        else:
            store = self.stores[url] if (url := env.get("KVSEAL_STORE_URL")) else set()
            name, revision = name_of(pod), env["KVSEAL_REVISION"]
            adapters = _flag(pod["spec"]["containers"][1], "--adapter-tenants") or ""
            self.replicas[name] = Replica(name, revision, model, store, adapters.rpartition("/")[2])
            self.replicas[name].mounted = self._config_files(pod["spec"])
            self._refresh(pod, now)
        conditions = [{"type": "Ready", "status": ready}]
        return {"phase": "Running", "conditions": conditions, "containerStatuses": statuses}

    def _config_files(self, spec):
        """What the engine reads from the user's ConfigMaps as it starts, by path."""
        files, mounts = {}, spec["containers"][0]["volumeMounts"]
        for volume in mounted_by(mounts, spec["volumes"]):
            for part in volume.get("projected", {}).get("sources", [volume]):
                if (source := part.get("configMap")) and not volume["name"].startswith("kvseal-"):
                    found = self._server.objects["ConfigMap"][source["name"]]
                    data = found["data"] | found.get("binaryData", {})
                    items = source.get("items") or [{"key": key, "path": key} for key in data]
                    files |= {item["path"]: data[item["key"]] for item in items}
        return files

    def _load(self, spec, env):
        fetches = [
            one["command"][2] for one in spec["initContainers"] if one["name"] == "fetch-model"
        ]
        mounted = _flag(spec["containers"][0], "--model-dir").rpartition("/")[2]
        folder = self._folder(fetches[0]) if fetches else self._models / mounted
        if fingerprint(folder).weights != env["KVSEAL_WEIGHTS_SHA256"]:
            raise Failure("this is not the model that was measured")
        if (model := (folder / "model.safetensors").read_text()) == "unloadable":
            raise Failure("the model does not load")
        return model

    def _refresh(self, pod, now):
        name, annotations = name_of(pod), pod["metadata"]["annotations"]
        seen, at = self._mounted.get(name, (None, now))
        keys = self._server.objects["Secret"].get("chat-keyring")
        files = self._server.objects["ConfigMap"].get("chat-policy")
        replica = self.replicas.get(name) or self.workers[name]
        if keys and files and not replica.stuck and (annotations != seen or now >= at + REFRESH):
            self._mounted[name] = annotations, now
            replica.mount(keys["data"], files["data"])

    def _run_job(self, spec, now):
        statuses = []
        for container in (*spec.get("initContainers", ()), *spec["containers"]):
            status = {"name": container["name"], "restartCount": 0, "containerID": "containerd://"}
            statuses.append(status)
            if container["command"][0] != "kvseal":
                if not (image_id := self._pull(container["image"])):
                    words = f"the registry has no image {container['image']}"
                    status["state"] = {"waiting": {"reason": "ErrImagePull", "message": words}}
                    return {"phase": "Pending", "containerStatuses": statuses}
                status["imageID"] = image_id
            report = self._run(container)
            ended = {"exitCode": int("error" in report), "finishedAt": now.isoformat()}
            status["state"] = {"terminated": ended | {"message": json.dumps(report)}}
        # It never ends, as beside a mesh's sidecar. The operator must go by its own containers.
        return {"phase": "Running", "containerStatuses": statuses}

    def _pull(self, image):
        tag, _, digest = image.partition("@")
        if not digest:
            return self.registry.get(tag)
        image_id = f"{tag.rpartition(':')[0]}@{digest}"
        return image_id if image_id in {*self.registry.values(), *self.other_digests} else None

    def _run(self, container):
        self.jobs_run.append(container["name"])
        try:
            match container["command"]:
                case [_, "-m", module, *_] if module.endswith(".dry_run"):
                    return self.dry_run(container["command"])
                case ["kvseal", "measure", uri, *_]:
                    folder = self._folder(uri)
                    commit = {"commit": folder.name} if uri.startswith("hf://") else {}
                    size = sum(file.stat().st_size for file in folder.glob("*"))
                    kept = uri.startswith("pvc://")
                    return asdict(fingerprint(folder)) | commit | ({} if kept else {"size": size})
                case ["kvseal", "store", "purge", *_]:
                    return {"deleted": self._purge(container)}
        except (Failure, KvsealError) as failure:
            return {"error": str(failure)}
        return {}

    def _folder(self, uri):
        if uri.startswith("hf://"):
            return self._models / (uri.partition("@")[2] or self.branch)
        return self._models / uri.rpartition("/")[2]

    def _purge(self, container):
        if (url := self._env(container)["KVSEAL_STORE_URL"]) in self.stores_down:
            raise Failure("could not reach the store")
        before = _flag(container, "--before-generation")
        doomed = {
            entry
            for entry in self.stores[url]
            if _flag(container, "--revision") in (None, entry.revision)
            and _flag(container, "--tenant-label") in (None, entry.label)
            and (not before or entry.generation < int(before))
        }
        self.stores[url] -= doomed
        return len(doomed)

    def _env(self, container):
        def value(entry):
            if source := entry.get("valueFrom", {}).get("secretKeyRef"):
                data = self._server.objects["Secret"][source["name"]]["data"]
                return base64.b64decode(data[source["key"]]).decode()
            return entry.get("value")

        return {entry["name"]: value(entry) for entry in container["env"]}


def _dry_run(command):
    """A model that is unloadable passes: its config is sound."""
    if "--nonsense" in command:
        return {"error": "unrecognized arguments: --nonsense"}
    return {"passed": True}


def _flag(container, name):
    command = container["command"]
    return command[command.index(name) + 1] if name in command else None
