"""A request's body, once the gate has read it."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from kvseal.core.encoding import encode
from kvseal.gate import limits
from kvseal.gate.names import joined, narrowing_name
from kvseal.gate.refusal import invalid
from kvseal.gate.screening.document import Document, dumps, loads
from kvseal.gate.screening.routes import RESPONSES, Route
from kvseal.gate.screening.rules import Options, Walk, object_of

NARROWING = ("cache_salt", "prompt_cache_key")
AFTER_SALT = b'"}'
NO_OPTIONS = Options()


@dataclass(frozen=True, repr=False)
class Screened:
    """The body that the engine gets, but for its salt, and what the gate noted from it."""

    before_salt: bytes = b""
    narrowing: str | None = None
    opening: str = ""
    """A digest of the conversation's opening."""
    items_end: int = 0
    """In a request for a response, which starts with its input: where the last item ends."""
    previous: str | None = None
    store: bool = False
    model: str | None = None
    lora_paths: Sequence[str] = ()
    dropped: int = 0
    """How many unknown fields and hosted tools were left out."""
    variable_bytes: int = 0
    """The size of the chat template's variables."""

    def adapters(self, base: str) -> list[str]:
        """Each name that the engine would look for among its adapters."""
        return [*self.lora_paths, *([self.model] if self.model and self.model != base else [])]

    def salted(self, salt: str) -> bytes:
        return b"".join((self.before_salt, salt.encode(), AFTER_SALT)) if self.before_salt else b""


def screen(route: Route, data: bytes | bytearray, options: Options = NO_OPTIONS) -> Screened:
    """Apply a route's rules to a body. Raises a Refusal if it may not pass."""
    given = loads(data)
    narrowing = joined(*(narrowing_name(given.get(name), name) for name in NARROWING))
    walk = Walk(options, given, len(data))
    document = object_of(route.rules or {})(given, walk)
    opening = hashlib.sha256(encode(*route.opening(document))).hexdigest()
    route.check(document)
    # Last, so that a salt can be put in, and replaced, without writing the rest out again.
    document["cache_salt"] = ""
    model, lora_paths = _names(document)
    if model and model in options.aliases:
        model = document["model"] = options.aliases[model]
    noted = partial(
        Screened,
        narrowing=narrowing,
        opening=opening,
        model=model,
        dropped=walk.dropped,
        variable_bytes=walk.variable_bytes,
    )
    if route.path == RESPONSES:
        return _turn(document, noted)
    data = dumps(document).removesuffix(AFTER_SALT)
    return noted(data, lora_paths=lora_paths)


def _names(document: Document) -> tuple[str | None, list[str]]:
    """The model, and the adapters that SGLang's own route names apart, one for each prompt."""
    given = document.get("lora_path")
    names = {_name("lora_path", one) for one in (given if isinstance(given, list) else [given])}
    if len(names) > limits.ADAPTERS_A_REQUEST:
        raise invalid("lora_path", f"must name at most {limits.ADAPTERS_A_REQUEST} adapters")
    # To an engine, an empty model is the usual one. An empty adapter is an unknown one.
    return _name("model", document.get("model")) or None, [one for one in names if one is not None]


def _name(field: str, value: object) -> str | None:
    if value is None or (isinstance(value, str) and len(value) <= limits.NAME_CHARACTERS):
        return value
    raise invalid(field, f"must be a name of at most {limits.NAME_CHARACTERS} characters")


def _turn(document: Document, noted: Callable[..., Screened]) -> Screened:
    """A request for a response. Its input goes first, so that earlier turns can be put in."""
    store = document.pop("store", None)
    previous = narrowing_name(document.pop("previous_response_id", None), "previous_response_id")
    if not isinstance(store, bool | None):
        raise invalid("store", "must be true or false")
    if isinstance(items := document.pop("input", []), str):
        items = [{"role": "user", "content": items}]
    head = dumps({"input": items}).removesuffix(b"]}")
    data = b"%s],%s" % (head, dumps(document)[1:].removesuffix(AFTER_SALT))
    return noted(data, items_end=len(head), previous=previous, store=store is not False)
