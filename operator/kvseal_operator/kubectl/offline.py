"""`validate`, `render` and `crds`, which need no cluster."""

import argparse
import json
import sys

import yaml

from kvseal.core.errors import ConfigError
from kvseal_operator.api.crds import as_yaml, crds
from kvseal_operator.api.names import Object
from kvseal_operator.api.resources import SecureInferenceDeployment
from kvseal_operator.kubectl.command import Commands, command, printable, show
from kvseal_operator.kubectl.files import expand, read_objects
from kvseal_operator.kubectl.validation import is_ours, judge, load
from kvseal_operator.manifests.common import Installation
from kvseal_operator.plan.preview import children, effect


def add_commands(commands: Commands) -> None:
    validate = command(commands, "validate", "check manifests, without a cluster", _validate)
    validate.add_argument(
        "files", metavar="FILE", nargs="+", help="a file, a folder, or - for stdin"
    )
    render = command(commands, "render", "show what the operator would make of a manifest", _render)
    render.add_argument("file", metavar="FILE")
    render.add_argument("--from", dest="old", metavar="OLD", help="say what the edit from OLD does")
    render.add_argument("--runtime-image", metavar="IMAGE", default="kvseal", help="kvseal's image")
    for parser in (validate, render):
        parser.add_argument("-o", "--output", choices=["json"])
    command(
        commands,
        "crds",
        "print the CRDs",
        lambda _: print("---\n".join(map(as_yaml, crds())), end=""),
    )


def _validate(args: argparse.Namespace) -> None:
    results = [result for given in args.files for name in expand(given) for result in _check(name)]
    lines = []
    for result in results:
        notes = [*result["problems"], *(f"warning: {text}" for text in result["warnings"])]
        lines += [f"{result['where']}: {note}" for note in notes or ["valid"]]
    if not results:
        raise ConfigError("found no SecureInferenceDeployment or CachePurge")
    show(args, lambda: results, "\n".join(map(printable, lines)))
    if any(result["problems"] for result in results):
        sys.exit(1)


def _check(name: str) -> list[Object]:
    try:
        objects = read_objects(name)
    except ConfigError as error:
        return [{"where": name, "problems": [str(error).removeprefix(f"{name}: ")], "warnings": []}]
    results = []
    for found in filter(is_ours, objects):
        title = found["metadata"].get("name", "") if isinstance(found.get("metadata"), dict) else ""
        results.append({"where": f"{name}: {found['kind']} {title}".strip(), **vars(judge(found))})
    return results


def _deployments(
    name: str, *, stored: bool = False
) -> dict[tuple[str, str], SecureInferenceDeployment]:
    found = {}
    for manifest in filter(is_ours, read_objects(name)):
        loaded = load(manifest, stored=stored)
        if isinstance(loaded, list):
            raise ConfigError(f"{name}: {'; '.join(loaded)}")
        if isinstance(loaded, SecureInferenceDeployment):
            found[loaded.metadata.namespace, loaded.metadata.name] = loaded
    if not found:
        raise ConfigError(f"{name} holds no SecureInferenceDeployment")
    return found


def _render(args: argparse.Namespace) -> None:
    new, installation = _deployments(args.file), Installation(args.runtime_image)
    if not args.old:
        # Through JSON, or YAML would turn the parts that objects share into anchors.
        items = json.loads(
            json.dumps([c for sid in new.values() for c in children(sid, installation)])
        )
        note = (
            "# Hashes of zeros stand for what a Job will measure. Keys and tokens are left out.\n"
        )
        listed = {"apiVersion": "v1", "kind": "List", "items": items}
        show(args, lambda: listed, note + yaml.safe_dump_all(items, sort_keys=False))
        return
    old = _deployments(args.old, stored=True)
    effects = {key[1]: effect(old.get(key), sid, installation) for key, sid in new.items()}
    text = "\n".join(f"{name}: {found.summary}" for name, found in effects.items())
    show(args, lambda: [{"name": name, **found.dump()} for name, found in effects.items()], text)
