"""The settings that each engine is refused, stated for the API server and for Python at once."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationInfo
from pydantic_core import PydanticCustomError

from kvseal.engines.settings import EngineType
from kvseal.engines.supported import BY_NAME
from kvseal_operator.api.names import Object


@dataclass(frozen=True)
class Refusals:
    """The refused items of one list in `spec.engine`. They depend on its `type`."""

    field: str
    reasons_of: Callable[[EngineType], Mapping[str, str]]
    name_of: Callable[[Any], str]
    cel_name: str
    """The name of the item `x`."""

    def check(self, item: object, engine: ValidationInfo) -> object:
        # A wrong type has an error of its own.
        if kind := BY_NAME.get(engine.data.get("type", "")):
            name = self.name_of(item)
            if reason := self.reasons_of(kind).get(name):
                message = f"{name} is refused: {reason}"
                raise PydanticCustomError("rule", "{message}", {"message": message})
        return item

    def rules(self) -> Iterator[Object]:
        """The API server's rules. They go on the engine, since an item cannot see the type."""
        for kind in BY_NAME.values():
            reasons = self.reasons_of(kind)
            for reason in dict.fromkeys(reasons.values()):
                yield self._rule(
                    kind, [name for name in reasons if reasons[name] == reason], reason
                )

    def _rule(self, kind: EngineType, names: list[str], reason: str) -> Object:
        items, refused = f"self.{self.field}", f"{self.cel_name} in {names}"
        message = f"%s is refused: {reason}"
        first = f"{items}.map(x, {refused}, {self.cel_name})[0]"
        return {
            "rule": f"self.type != '{kind.name}' || !has({items}) || !{items}.exists(x, {refused})",
            "fieldPath": f".{self.field}",
            "messageExpression": f"{message!r}.format([{first}])",
        }


# The API server knows a flag by its full name. The operator also knows its other spellings.
FLAGS = Refusals(
    "args", lambda kind: kind.refused_flags, lambda arg: arg.partition("=")[0], "x.split('=', 2)[0]"
)
VARIABLES = Refusals("env", lambda kind: kind.refused_env, lambda entry: entry.name, "x.name")
