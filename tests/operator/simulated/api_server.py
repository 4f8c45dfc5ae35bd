"""An API server in memory: versions, generations, finalizers, owners and selectors."""

import re
import threading

from pydantic_core import from_json, to_json

from kvseal_operator.cluster.api import GROUPS, Api, ApiError, plural
from kvseal_operator.plan.observed import owners
from tests.operator.simulated.deployments import stop
from tests.operator.space import SID, merged

CORE = ("ConfigMap", "Event", "Node", "PersistentVolumeClaim", "Pod", "Secret", "Service")
KINDS = {plural(kind): kind for kind in (*GROUPS, *CORE)}
URL = re.compile(
    r"/(?:api/v1|apis/[^/]+/[^/]+)(?:/namespaces/[^/]+)?"
    r"/(?P<plural>\w+)(?:/(?P<name>[^/:]+))?(?P<rest>.*)"
)


class Client(Api):
    """The operator's client, with a function in place of its connection."""

    def _send(self, method, url, body, query, timeout):
        body = from_json(to_json(body))
        return self.client(method, url, body, query or {})


class ApiServer:
    """One namespace. `clock` gives the time, and `proxy` answers for a pod's admin port."""

    def __init__(self, clock, proxy):
        self._clock, self._proxy = clock, proxy
        self._lock = threading.Lock()
        self.objects = {kind: {} for kind in KINDS.values()}
        self.version = 0
        self.refusals = {}
        """By kind, the words with which a write is refused."""

    def __call__(self, method, url, body, query):
        with self._lock:
            return to_json(self._answer(method, URL.fullmatch(url), body, query))

    def _answer(self, method, url, body, query):
        kind, name = KINDS[url["plural"]], url["name"]
        if method in ("POST", "PUT") and kind in self.refusals:
            raise ApiError(403, self.refusals[kind])
        if "%2F" in (name or ""):
            raise ApiError(403, "what follows the slash is a subresource that is forbidden")
        if method == "POST":
            return self.create(body | {"kind": kind})
        if len(query.get("labelSelector", "").partition("=")[2]) > 63:
            raise ApiError(400, "a label's value must be no more than 63 characters")
        if not name:
            return {"items": [one for one in self.all(kind) if _selected(one, query)]}
        if not (found := self.objects[kind].get(name)):
            raise ApiError(404, f"{kind} {name} not found")
        if method == "GET":
            return self._proxy(found, query) if url["rest"].endswith("/proxy/status") else found
        if method == "DELETE" and kind == "Pod":
            return stop(self, found, self._clock())
        if method == "DELETE":
            return self.delete(found)

        version = found["metadata"]["resourceVersion"]
        if body.get("metadata", {}).get("resourceVersion", version) != version:
            raise ApiError(409, f"{kind} {name} has been modified")
        if method == "PATCH":
            return self.replace(merged(found, body))
        if url["rest"] == "/status":
            return self.replace(found | {"status": body["status"]})
        return self.replace(body | {key: found[key] for key in found.keys() & {"status"}})

    def all(self, kind):
        return list(self.objects[kind].values())

    def owned_by(self, owner, kind):
        return [one for one in self.all(kind) if owner["metadata"]["uid"] in owners(one)]

    def create(self, new):
        meta = {key: value for key, value in new["metadata"].items() if value is not None}
        name = meta.get("name") or f"{meta['generateName']}{self.version:05}"
        if name in self.objects[new["kind"]]:
            raise ApiError(409, f"{new['kind']} {name} already exists")
        meta |= {"name": name, "uid": f"uid-{self.version}", "generation": 1}
        meta["creationTimestamp"] = self._clock().isoformat()
        status = (
            {"status": {"observedGeneration": -1}} if new["kind"] in (SID, "CachePurge") else {}
        )
        return self._write(new | status | {"metadata": meta})

    def replace(self, new):
        old = self.objects[new["kind"]][new["metadata"]["name"]]
        if new == old:
            return old
        meta = new["metadata"]
        generation = old["metadata"]["generation"] + (new.get("spec") != old.get("spec"))
        new = self._write(new | {"metadata": meta | {"generation": generation}})
        released = "deletionTimestamp" in meta and meta.get("finalizers") == []
        return self.delete(new) if released else new

    def delete(self, old):
        meta = old["metadata"]
        if meta.get("finalizers"):
            since = {"deletionTimestamp": self._clock().isoformat()}
            return self.replace(old | {"metadata": since | meta})
        del self.objects[old["kind"]][meta["name"]]
        self.version += 1
        # Pods take their time, so the node ends them.
        for kind in self.objects.keys() - {"Pod"}:
            for child in self.owned_by(old, kind):
                self.delete(child)
        return old

    def _write(self, new):
        self.version += 1
        new = new | {"metadata": new["metadata"] | {"resourceVersion": str(self.version)}}
        self.objects[new["kind"]][new["metadata"]["name"]] = new
        return new


def _selected(found, query):
    fields = {f"spec.{key}": value for key, value in found.get("spec", {}).items()}
    known = {"labelSelector": found["metadata"].get("labels", {}), "fieldSelector": fields}
    wanted = ((known[kind], *query[kind].split("=")) for kind in known.keys() & query.keys())
    return all(values.get(key) == value for values, key, value in wanted)
