"""Who may list and use each LoRA adapter. To all others, it is a name that was never there."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from kvseal.core.encoding import unambiguous
from kvseal.core.errors import ConfigError
from kvseal.gate.refusal import Refusal

EVERYONE = "*"
FORM = 'a JSON object of adapters and their tenants, such as {"legal": ["acme"], "terse": ["*"]}'


@dataclass(frozen=True)
class AdapterTenants:
    """Each adapter's tenants. An adapter that is not named here is nobody's."""

    by_adapter: Mapping[str, frozenset[str]] = field(default_factory=dict, repr=False)
    digest: str | None = None
    """What a pod reports, so that the operator can tell which file is in force."""

    @classmethod
    def loads(cls, data: bytes) -> Self:
        try:
            document = json.loads(data, object_pairs_hook=unambiguous)
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}, column {error.colno}"
            raise ConfigError(f"it is not JSON at {where}; write {FORM}") from None
        except (ValueError, RecursionError):
            document = None
        if not isinstance(document, dict) or not all(map(_is_names, document.values())):
            raise ConfigError(f"it is not {FORM}")
        by_adapter = {adapter: frozenset(tenants) for adapter, tenants in document.items()}
        return cls(by_adapter, digest_of(data))

    def allows(self, tenant: str, adapter: str) -> bool:
        return not self.by_adapter.get(adapter, frozenset()).isdisjoint((tenant, EVERYONE))

    def require(self, tenant: str, asked: Iterable[str]) -> None:
        """Refuse another's adapter just as an unknown name, so that no reply or delay shows it."""
        if not all(self.allows(tenant, name) for name in asked):
            message = "this model does not exist; GET /v1/models lists those that do"
            raise Refusal(404, "model_not_found", message, param="model")

    def listing(self, tenant: str, base: str, aliases: Sequence[str], everyones: bytes) -> bytes:
        """The engine's list of models as one tenant may see it, with the base model's aliases."""
        document, own = json.loads(everyones), []
        for model in document["data"]:
            if model["id"] == base:
                own += [model | {"id": name} for name in dict.fromkeys([base, *aliases])]
            elif model["id"] not in aliases and self.allows(tenant, model["id"]):
                # An adapter's folder is numbered, and so would tell how many others there are.
                own.append(model | {"root": model["id"]})
        document["data"] = own
        return json.dumps(document).encode()


def digest_of(file: bytes) -> str:
    return hashlib.sha256(file).hexdigest()[:16]


def _is_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) and name for name in value)
