"""Making children what the plan says, and writing nothing when they already are."""

import contextlib
import copy

from kvseal_operator.api import names
from kvseal_operator.api.names import Object
from kvseal_operator.cluster.api import Api, path_of
from kvseal_operator.plan.observed import Name, Observed, name_of

RESTARTED = "kubectl.kubernetes.io/restartedAt"


class Children:
    """One resource's children."""

    def __init__(self, api: Api) -> None:
        self._api = api
        # The server fills in defaults, so a child is compared with what our last write gave back.
        self._settled: dict[Name, str] = {}

    def ensure(self, wanted: Object, observed: Observed) -> None:
        """A create or a versioned replace, so that what changed since it was read is never lost.

        Unlike an apply, a replace also takes away what somebody has added to a spec.
        """
        name = (wanted["kind"], name_of(wanted))
        if wanted["kind"] in ("Job", "CachePurge"):
            if name not in {("Job", name_of(job)) for job in observed.jobs}:
                self._api.create(wanted)
        elif not (found := observed.named.get(name)):
            self._settled[name] = _state(wanted, self._api.create(wanted))
        elif self._settled.get(name) != _state(wanted, found):
            written = self._api.call("PUT", path_of(wanted), _replacement(wanted, found))
            self._settled[name] = _state(wanted, written)

    def forget_all_but(self, wanted: list[Object]) -> None:
        """A leader's children come and go with it."""
        kept = self._settled.keys() & {(child["kind"], name_of(child)) for child in wanted}
        self._settled = {name: self._settled[name] for name in kept}

    def delete(self, child: Object) -> None:
        only = {"uid": child["metadata"]["uid"]}
        options = {"propagationPolicy": "Background", "preconditions": only}
        self._api.unless_gone("DELETE", path_of(child), options)


def _state(wanted: Object, found: Object) -> str:
    meta = found["metadata"]
    ours = [
        meta.get("annotations", {}).get(key) for key in wanted["metadata"].get("annotations", ())
    ]
    return names.digest(wanted, meta.get("labels"), ours, found.get("spec"), found.get("data"))


def _replacement(wanted: Object, found: Object) -> Object:
    """Our content in full, under metadata that keeps what others have added."""
    body = copy.deepcopy(wanted)
    body["metadata"] = found["metadata"] | {
        section: found["metadata"].get(section, {}) | wanted["metadata"].get(section, {})
        for section in ("labels", "annotations")
    }
    # `kubectl rollout restart` is a request, not drift.
    with contextlib.suppress(KeyError):
        restarted = found["spec"]["template"]["metadata"]["annotations"][RESTARTED]
        body["spec"]["template"]["metadata"]["annotations"][RESTARTED] = restarted
    return body
