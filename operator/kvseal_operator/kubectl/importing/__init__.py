"""`kubectl kvseal import`: the resource for a stock engine's Deployment or command line."""

import argparse
import json
import re
import shlex
import sys

import yaml

from kvseal.core.errors import ConfigError
from kvseal_operator.api.names import API_VERSION, Object
from kvseal_operator.api.spec import Spec
from kvseal_operator.kubectl import files
from kvseal_operator.kubectl.command import KIND, Commands, command, printable
from kvseal_operator.kubectl.importing import engine, pod
from kvseal_operator.kubectl.importing.draft import Draft
from kvseal_operator.kubectl.importing.stock import WORKLOADS, Stock, in_script, in_workload
from kvseal_operator.kubectl.validation import judge

IMAGES = {"vLLM": "vllm/vllm-openai", "SGLang": "lmsysorg/sglang"}
_COMMAND = re.compile(r"(vllm|sglang)\S*\s+(serve\s|-)")
_MANIFEST = re.compile(r"""^[\s{-]*["']?(kind|apiVersion|spec)["']?:""", re.MULTILINE)


def add_commands(commands: Commands) -> None:
    summary = "print the resource for a stock engine's Deployment or command line"
    parser = command(commands, "import", summary, _import)
    parser.usage = "%(prog)s [FLAG ...] FILE\n       %(prog)s [FLAG ...] vllm serve MODEL ..."
    parser.set_defaults(parser=parser)
    add = parser.add_argument
    add("source", metavar="FILE", nargs=argparse.REMAINDER, help="a manifest, a script, or -")
    add("--name", help="the resource's (default: the Deployment's with -sealed, or the model's)")
    add("--replicas", type=int, metavar="N", help="(default: the Deployment's)")
    add("--image", help="the engine's (default: the Deployment's, or the latest that is tested)")


def _import(args: argparse.Namespace) -> None:
    source = args.source[1:] if args.source[:1] == ["--"] else args.source
    if not source:
        args.parser.error("give a file, or the engine's command")
    if source[1:] and source[1].startswith("--"):
        # What follows a file is our own flags, where what follows a command is the engine's.
        source = args.parser.parse_args([*source[1:], source[0]], args).source
    stocks = _read(source)
    if args.name and len(stocks) > 1:
        raise ConfigError(f"found {len(stocks)} engines, and --name can name only one")
    resources, failed = [], False
    for stock in stocks:
        draft = convert(stock, name=args.name, replicas=args.replicas, image=args.image)
        resources.append(resource := _resource(draft, stock))
        verdict = judge(resource)
        problems = [*draft.problems, *verdict.problems]
        lines = [
            *sorted(dict.fromkeys(draft.notes), key=lambda note: note.startswith("to do")),
            *(f"warning: {warning}" for warning in verdict.warnings),
            *(f"cannot serve: {problem}" for problem in problems),
        ]
        print(*(printable(f"{draft.name}: {line}") for line in lines), sep="\n", file=sys.stderr)
        failed |= bool(problems)
    print(yaml.safe_dump_all(resources, sort_keys=False, width=1000), end="")
    if failed:
        sys.exit(1)


def _read(source: list[str]) -> list[Stock]:
    if len(source) > 1:
        found = [in_script(shlex.join(source), {})]
    elif _COMMAND.search(source[0]):
        found = [in_script(source[0], {})]
    else:
        found = _in_file(source[0])
    if not any(found):
        raise ConfigError("found no Deployment or command that starts vLLM or SGLang")
    return [stock for stock in found if stock]


def _in_file(name: str) -> list[Stock | None]:
    data = files.read_bytes(name)
    try:
        objects = files.objects_in(name, data)
    except ConfigError:
        if _MANIFEST.search(text := files.text_in(name, data)):
            raise
        return [in_script(text, {})]
    return [stock for one in objects if one["kind"] in WORKLOADS for stock in in_workload(one)]


def convert(stock: Stock, *, name: str | None, replicas: int | None, image: str | None) -> Draft:
    draft, left, workload = Draft(name or _name(stock)), engine.Settings(stock), stock.workload
    draft.put("replicas", workload.spec.replicas if workload and replicas is None else replicas)
    image = _image(draft, stock, image)
    engine.move_model(draft, stock, left)
    engine.move_credentials(draft, left)
    engine.move_gate(draft, left)
    engine.move_tls(draft, stock, left)
    nodes = engine.move_nodes(draft, left)
    engine.leave_out_refused(draft, stock, left)
    for program in stock.other_commands:
        draft.leave_out(f"the command {program}", "only the engine runs, from its image as it is")
    if workload and stock.container:
        pod.move_workload(draft, workload, stock.container)
        pod.move_volumes(draft, stock, left)
    else:
        engine.leave_the_machine(draft, left)
        _ask_for_gpus(draft, image, max(stock.kind.gpus(left.args) // nodes, 1))
    draft.put("engine.args", left.args)
    draft.put("engine.env", engine.env_entries(left))
    unknown = re.findall(r"\$\((\w+)", json.dumps([draft.spec["model"], draft.spec["engine"]]))
    draft.problems += [f"${one} has no known value; write one in" for one in dict.fromkeys(unknown)]
    return draft


def _ask_for_gpus(draft: Draft, image: str, count: int) -> None:
    if not re.search("cpu|xeon", image):
        device = "amd.com/gpu" if "rocm" in image else "nvidia.com/gpu"
        draft.put("engine.resources.limits", {device: count})
        draft.ask(f"check spec.engine.image and resources, which assume {device}; add memory")


def _name(stock: Stock) -> str:
    """Not the Deployment's own, since the operator makes a Deployment of the resource's name."""
    if stock.workload:
        return f"{stock.workload.metadata.name[:56].replace('.', '-')}-sealed"
    left = engine.Settings(stock)
    flag = left.take("--served-model-name") or left.take("--model", "--model-path")
    model = (flag.value if flag else "".join(left.positional[:1])).rstrip("/").rpartition("/")[2]
    return re.sub("[^a-z0-9]+", "-", model.lower()).lstrip("0123456789-")[:63].strip("-") or "model"


def _image(draft: Draft, stock: Stock, chosen: str | None) -> str:
    kind = stock.kind
    tested = f"{IMAGES[kind.name]}:v{kind.tested_versions[-1]}"
    image = chosen or stock.image or tested
    if not any(version in image for version in kind.tested_versions):
        versions = " and ".join(kind.tested_versions)
        draft.ask(f"check the image's version; kvseal is tested with {kind.name} {versions}")
    draft.put("engine.type", kind.name)
    draft.put("engine.image", image)
    return image


def _resource(draft: Draft, stock: Stock) -> Object:
    metadata = {"name": draft.name}
    if stock.workload and (namespace := stock.workload.metadata.others.get("namespace")):
        metadata["namespace"] = namespace
    order = [field.alias for field in Spec.model_fields.values()]
    spec = {name: draft.spec[name] for name in order if name in draft.spec}
    return {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": spec}
