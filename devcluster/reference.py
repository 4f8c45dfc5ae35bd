"""The resource reference, from the CRDs' schemas."""

import json
from collections.abc import Iterator

from kvseal_operator.api.crds import crds, schema_of
from kvseal_operator.api.names import API_VERSION, Object
from kvseal_operator.api.refused_fields import refusal_of
from kvseal_operator.api.schema import DEFAULT_IS

INTRODUCTION = f"""# Resource reference

<!-- Generated from kvseal_operator.api by `make generate`. Do not edit. -->

Both resources are namespaced, in `{API_VERSION}`. Whatever a field names is looked for in the \
resource's own namespace. A duration is written like `90s`, `15m` or `1h30m`. Status fields that \
are not listed here are the operator's own memory. [operations.md](operations.md) lists the \
annotations and the conditions' reasons, and [concepts.md](concepts.md) defines the words.
"""
OWN_MEMORY = ("stable.", "previous[].", "storeFiles[].")


def reference() -> str:
    lines = [INTRODUCTION]
    for crd in crds():
        schema = schema_of(crd)
        lines += [f"## {crd['spec']['names']['kind']}\n", f"{schema['description']}\n"]
        lines += ["| Spec field | Type | Default | Meaning |", "|---|---|---|---|"]
        refused: dict[str, list[str]] = {}
        for name, field, required in _fields(schema["properties"]["spec"]):
            if refusal := refusal_of(field):
                refused.setdefault(refusal.removeprefix("refused: "), []).append(f"`{name}`")
                continue
            default = "required" if required else _default(field)
            lines.append(f"| `{name}` | {_type(field)} | {default} | {_meaning(field)} |")
        if refused:
            lines += ["", "| Why it is refused | Field of a pod |", "|---|---|"]
            lines += [f"| {reason} | {', '.join(names)} |" for reason, names in refused.items()]
        lines += ["", "| Status field | Meaning |", "|---|---|"]
        for name, field, _ in _fields(schema["properties"]["status"]):
            if "description" in field and not name.startswith(OWN_MEMORY):
                lines.append(f"| `{name}` | {_meaning(field)} |")
        lines.append("")
    return "\n".join(lines)


def _fields(schema: Object, prefix: str = "") -> Iterator[tuple[str, Object, bool]]:
    for name, field in schema.get("properties", {}).items():
        yield prefix + name, field, name in schema.get("required", ())
        step = "[]." if "items" in field else ".NAME." if "additionalProperties" in field else "."
        inner = field.get("items") or field.get("additionalProperties") or field
        yield from _fields(inner, prefix + name + step)


def _default(field: Object) -> str:
    if described := field.get("description", "").partition(DEFAULT_IS)[2]:
        return str(described.removesuffix("."))
    value = field.get("default", {})
    return "" if value == {} else f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _type(field: Object) -> str:
    if "enum" in field:
        return ", ".join(f"`{choice}`" for choice in field["enum"])
    if "items" in field:
        return f"list of {_type(field['items'])}"
    return "map" if "additionalProperties" in field else str(field.get("type", "integer or string"))


def _meaning(field: Object) -> str:
    rules = [rule.get("message", "") for rule in field.get("x-kubernetes-validations", ())]
    choices = [f"S{rule[1:]}." for rule in rules if rule.startswith("set ")]
    words = field.get("description", "").partition(DEFAULT_IS)[0].split()
    return " ".join([*words, *choices]).replace("|", "\\|")
