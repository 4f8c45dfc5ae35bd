"""What the resources are made of. A rule is stated for the API server and for Python at once."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, Any

from pydantic import (
    AwareDatetime,
    BaseModel,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    ValidationError,
)
from pydantic.alias_generators import to_camel
from pydantic_core import CoreSchema, PydanticCustomError, core_schema

from kvseal_operator.api.names import Object


class Model(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        hide_input_in_errors=True,
    )

    def dump(self) -> Object:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)

    def chosen(self) -> Object:
        """What the user set, so that a field added in a later release changes no digest."""
        return self.model_dump(mode="json", by_alias=True, exclude_defaults=True)


class Metadata(Model):
    model_config = ConfigDict(extra="ignore")

    name: str
    namespace: str = "default"
    uid: str = ""
    generation: int = 0
    resource_version: str = ""
    creation_timestamp: AwareDatetime | None = None
    deletion_timestamp: AwareDatetime | None = None
    finalizers: list[str] = Field(default_factory=list)
    labels: dict[str, str] = Field(default_factory=dict)
    annotations: dict[str, str] = Field(default_factory=dict)


@dataclass(frozen=True)
class Rule:
    message: str
    cel: str
    holds: Callable[[Any], object]

    def __get_pydantic_core_schema__(
        self, source: Any, handler: GetCoreSchemaHandler
    ) -> CoreSchema:
        def check(value: object) -> object:
            if not self.holds(value):
                raise PydanticCustomError("rule", "{message}", {"message": self.message})
            return value

        return core_schema.no_info_after_validator_function(check, handler(source))

    def __get_pydantic_json_schema__(
        self, schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> Object:
        result = handler(schema)
        rules = result.get("x-kubernetes-validations", [])
        rule = {"rule": self.cel, "message": self.message}
        return result | {"x-kubernetes-validations": [*rules, rule]}


def matching(pattern: str, message: str) -> Rule:
    """A rule that text match a pattern. Unlike a schema's `pattern`, it refuses in words."""
    return Rule(message, f"self.matches(r'^({pattern})$')", re.compile(pattern).fullmatch)


def exactly_one(*fields: str) -> Rule:
    names = [to_camel(field) for field in fields]
    return Rule(
        f"set exactly one of {', '.join(names)}",
        f"[{', '.join(f'has(self.{name})' for name in names)}].exists_one(x, x)",
        lambda model: sum(getattr(model, field) is not None for field in fields) == 1,
    )


UNIQUE_NAMES = Rule(
    "two entries have the same name",
    "self.all(a, self.exists_one(b, a.name == b.name))",
    lambda items: len({item.name for item in items}) == len(items),
)
_DURATION = "([0-9]{1,5}h)?([0-9]{1,6}m)?([0-9]{1,8}s)?"


def seconds(duration: str) -> int:
    units = {"h": 3600, "m": 60, "s": 1}
    return sum(int(count) * units[unit] for count, unit in re.findall(r"(\d+)(\w)", duration))


def span(duration: str) -> timedelta:
    return timedelta(seconds=seconds(duration))


def at_least(least: str) -> Rule:
    return Rule(
        f"must be a duration such as 90s, 15m or 24h, and at least {least}",
        f"self != '' && self.matches('^{_DURATION}$') && duration(self) >= duration('{least}')",
        lambda text: re.fullmatch(_DURATION, text) and seconds(text) >= seconds(least),
    )


def field_path(steps: Sequence[int | str]) -> str:
    return "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in steps).removeprefix(".")


def problems(error: ValidationError) -> list[str]:
    """Each as `field: cause`, without the value, which could be a secret."""
    return [f"{field_path(problem['loc'])}: {problem['msg']}" for problem in error.errors()]


def _describe_default(schema: Object) -> None:
    default = schema.pop("default")
    shown = default if isinstance(default, str) else json.dumps(default)
    schema["description"] += f"{DEFAULT_IS}`{shown}`."


DEFAULT_IS = " The default is "
# For a field with a default that a released operator lacks. During an upgrade the API server would
# add it to every resource, and that operator would refuse them all. So only the operator fills it.
ADDED = Field(json_schema_extra=_describe_default)
Duration = Annotated[str, Field(max_length=24)]
Count = Annotated[int, Field(strict=True, ge=0, le=2**31 - 1)]
CountOrShare = Count | Annotated[str, Field(pattern="^[0-9]{1,3}%$", max_length=4)]
Flag = Annotated[bool, Field(strict=True)]
Text = Annotated[str, Field(min_length=1, max_length=512)]
# Kubernetes's own types, passed on as they are. The API server judges them in the child.
Passed = dict[str, Any]
ObjectName = Annotated[
    str,
    Field(max_length=253),
    matching(
        "[a-z0-9]([a-z0-9.-]*[a-z0-9])?",
        "must be an object's name: lower-case letters, digits, '-' and '.'",
    ),
]
Sha256 = Annotated[
    str,
    Field(max_length=128),
    matching("[0-9a-f]{64}", "must be 64 lower-case hex digits, as `kvseal fingerprint` prints"),
]
