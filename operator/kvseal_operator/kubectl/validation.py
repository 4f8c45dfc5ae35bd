"""Judging a manifest as the API server and the operator would, without them."""

import re
from dataclasses import dataclass
from functools import cache

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from kvseal_operator.api import names, review
from kvseal_operator.api.crds import SERVICE_NAME, SERVICE_NAME_RULE, crds, schema_of
from kvseal_operator.api.names import Object
from kvseal_operator.api.refused_fields import refusal_of
from kvseal_operator.api.resources import CachePurge, SecureInferenceDeployment
from kvseal_operator.api.schema import field_path
from kvseal_operator.api.spelling import suggestion

KINDS: dict[str, type[SecureInferenceDeployment | CachePurge]] = {
    "SecureInferenceDeployment": SecureInferenceDeployment,
    "CachePurge": CachePurge,
}
METADATA = (
    *("name", "generateName", "namespace", "labels", "annotations", "finalizers", "uid"),
    *("ownerReferences", "resourceVersion", "generation", "managedFields", "selfLink"),
    *("creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds"),
)


@dataclass(frozen=True)
class Verdict:
    problems: list[str]
    warnings: list[str]


def is_ours(found: Object) -> bool:
    return found["kind"] in KINDS or str(found.get("apiVersion")).startswith(f"{names.GROUP}/")


def judge(found: Object) -> Verdict:
    loaded = load(found)
    if not isinstance(loaded, SecureInferenceDeployment):
        return Verdict(loaded if isinstance(loaded, list) else [], [])
    spec = loaded.spec
    return Verdict([*review.refusals(spec), *review.mistakes(spec)], review.warnings(spec))


def load(
    found: Object, *, stored: bool = False
) -> SecureInferenceDeployment | CachePurge | list[str]:
    """The resource, or each thing that is wrong with it. A `stored` one may predate a rule."""
    if not (model := KINDS.get(found["kind"])):
        return [f"kind: unknown{suggestion(found['kind'], KINDS)}"]
    metadata = found["metadata"] if isinstance(found.get("metadata"), dict) else {}
    if "generateName" in metadata:
        metadata = {"name": f"{metadata['generateName']}x"} | metadata
    wrong = [
        f"metadata.{key}: unknown field{suggestion(key, METADATA)}"
        for key in metadata
        if key not in METADATA
    ]
    name = metadata.get("name")
    if (
        model is SecureInferenceDeployment
        and isinstance(name, str)
        and not re.fullmatch(SERVICE_NAME, name)
    ):
        wrong.append(f"metadata.name: {SERVICE_NAME_RULE}")
    given = {"apiVersion": ""} | found | {"metadata": metadata, "status": {}}
    try:
        resource = model.model_validate(given, by_name=False)
    except ValidationError as error:
        schema = _schema(found["kind"])
        return wrong + list(dict.fromkeys(_explain(problem, schema) for problem in error.errors()))
    if isinstance(resource, SecureInferenceDeployment) and not stored:
        wrong += resource.spec.model.missing_tenants()
    return wrong or resource


@cache
def _schema(kind: str) -> Object:
    return next(schema_of(crd) for crd in crds() if crd["spec"]["names"]["kind"] == kind)


def why_not_taken(path: str, name: str) -> str | None:
    """Why a section of a SecureInferenceDeployment's spec does not take a field, or None."""
    section = _schema("SecureInferenceDeployment")
    for step in ("spec", *path.split(".")):
        section = section["properties"][step]
        section = section.get("items", section)
    return _why_not_in(section, name)


def _why_not_in(section: Object, name: str) -> str | None:
    refusals = {known: refusal_of(field) for known, field in section.get("properties", {}).items()}
    taken = [known for known, refusal in refusals.items() if not refusal]
    return refusals.get(name, f"unknown field{suggestion(name, taken)}")


def _explain(problem: ErrorDetails, schema: Object) -> str:
    for depth, step in enumerate(problem["loc"]):
        if schema.get("x-kubernetes-int-or-string"):
            form = f"a whole number, or text that matches {schema['pattern']}"
            return f"{field_path(problem['loc'][:depth])}: must be {form}"
        fields = schema.get("properties", {})
        if problem["type"] == "extra_forbidden" and depth == len(problem["loc"]) - 1:
            return f"{field_path(problem['loc'])}: {_why_not_in(schema, str(step))}"
        schema = fields.get(step) or schema.get("items") or schema.get("additionalProperties", {})
    advice = (
        "; put it in quotes"
        if problem["type"] == "string_type" and isinstance(problem["input"], int | float)
        else ""
    )
    return f"{field_path(problem['loc'])}: {problem['msg']}{advice}"
