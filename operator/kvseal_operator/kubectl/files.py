"""Reading manifests as people save them, and as kubectl would read them."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from kvseal.core.errors import ConfigError
from kvseal_operator.api.names import Object

SUFFIXES = (".yaml", ".yml", ".json")
MAX_BYTES = 16 << 20
MAX_VALUES = 1_000_000
SAVE = "save the file as plain text in UTF-8"


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value} is set twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# To Kubernetes a date is text.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def read_bytes(name: str) -> bytes:
    try:
        with sys.stdin.buffer if name == "-" else Path(name).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{name}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{name}: larger than {MAX_BYTES >> 20} MiB")
    return data


def read_text(name: str) -> str:
    return text_in(name, read_bytes(name))


def text_in(name: str, data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ConfigError(f"{name}: is in another encoding; {SAVE}") from None


def expand(name: str) -> list[str]:
    """A folder stands for the manifests directly in it."""
    if name == "-" or not Path(name).is_dir():
        return [name]
    return [str(path) for path in sorted(Path(name).iterdir()) if path.suffix in SUFFIXES]


def read_objects(name: str) -> list[Object]:
    return objects_in(name, read_bytes(name))


def objects_in(name: str, data: bytes) -> list[Object]:
    try:
        try:
            # JSON may be indented with tabs, which YAML forbids.
            documents = [json.loads(data)]
        except ValueError:
            documents = list(yaml.load_all(data, _Loader))
        budget = iter(range(MAX_VALUES))
        return [found for one in documents for found in _objects(name, _as_json(one, budget))]
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise ConfigError(f"{name}: {line}{error.problem}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{name}: {error.reason} at offset {error.position}; {SAVE}") from None
    except RecursionError:
        raise ConfigError(f"{name}: is nested too deeply, or repeats too much") from None


def _objects(name: str, document: object) -> Iterator[Object]:
    if document is None:
        return
    if not isinstance(document, dict) or not isinstance(document.get("kind"), str):
        raise ConfigError(f"{name}: holds a document that is no Kubernetes object: it has no kind")
    if document["kind"].endswith("List") and isinstance(document.get("items"), list):
        for item in document["items"]:
            yield from _objects(name, item)
    else:
        yield document


def _as_json(value: object, budget: Iterator[int]) -> object:
    """As the API server gets it: keys are text, 2.0 is 2, and a null field is one left out."""
    if next(budget, None) is None:
        raise RecursionError
    if isinstance(value, dict):
        return {
            key if isinstance(key, str) else json.dumps(key): _as_json(item, budget)
            for key, item in value.items()
            if item is not None
        }
    if isinstance(value, list):
        return [_as_json(item, budget) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
