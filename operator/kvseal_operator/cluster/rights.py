"""Whether the operator has the rights that its own release's chart grants."""

from kvseal.core.errors import ConfigError
from kvseal_operator.cluster.api import GROUPS, Api, plural

REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
# Those that an earlier chart lacks.
NEWER = (("watch", "StatefulSet"), ("delete", "Pod"), ("delete", "ConfigMap"))


def require_rights(api: Api, namespace: str | None) -> None:
    """Refuse to start, so that a Deployment keeps the operator that it has."""

    def may(verb: str, kind: str) -> bool:
        group = GROUPS.get(kind, "").rpartition("/")[0]
        deed = {"verb": verb, "group": group, "resource": plural(kind), "namespace": namespace}
        review = api.call("POST", REVIEWS, {"spec": {"resourceAttributes": deed}})
        return bool(review["status"]["allowed"])

    if lacking := [f"{verb} {plural(kind)}" for verb, kind in NEWER if not may(verb, kind)]:
        raise ConfigError(
            f"the operator may not {', '.join(lacking)}; a new image needs its own release's "
            "rights and CRDs, so run `helm upgrade` with that release's chart"
        )
