"""`kvseal serve`."""

import argparse
import asyncio
import logging
import os
import re
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import uvloop

from kvseal.cli import gate
from kvseal.core.errors import ConfigError, KvsealError
from kvseal.core.pod import Pod
from kvseal.engines.launch import nodes
from kvseal.engines.launch.inject import inject
from kvseal.engines.supported import BY_PACKAGE
from kvseal.gate.server import serve
from kvseal.provenance.fingerprint import fingerprint
from kvseal.provenance.source import Source
from kvseal.standalone import engine
from kvseal.standalone.state import State, make_first_keys, usual_folder

MODEL_FORMS = "a folder, OWNER/REPO[@REVISION] on Hugging Face, or s3://BUCKET/PATH"

log = logging.getLogger(__name__)


def arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    parser.usage = "%(prog)s MODEL [options] [-- ENGINE_ARGS]"
    add("model", metavar="MODEL", type=gate.text, help=MODEL_FORMS)
    # With "*", argparse would take the lack of them after MODEL for all of them.
    add(
        "engine_args", metavar="ENGINE_ARGS", nargs="+", default=[], help="flags for the engine"
    ).required = False
    add("--name", type=gate.text, help="what clients call the model (default: MODEL)")
    add("--draft", metavar="MODEL", type=gate.text, help="a separate draft model, for speculation")
    add("--engine-python", metavar="PATH", help="the engine's Python (default: ours, or by PATH)")
    add(
        "--store", metavar="URL", help="a Redis for sealed KV (default: $KVSEAL_STORE_URL, or none)"
    )
    add("--nodes", default="1", metavar="N", help="machines that serve as one (default: 1)")
    add("--node-rank", default="", metavar="R", help="which this is; 0, the leader, has the gate")
    add("--leader", default="", metavar="HOST", help="the leader's name or address")
    add("--region", type=gate.text, default="none", help="(default: %(default)s)")
    add(
        "--state",
        type=Path,
        default=usual_folder(),
        metavar="DIR",
        help="where keys, the policy and downloads are kept (default: %(default)s)",
    )
    gate.shared_arguments(parser, identity_required=False)


def run(args: argparse.Namespace) -> None:
    if reason := BY_PACKAGE[args.engine].refusal(args.engine_args, list(os.environ)):
        raise ConfigError(reason)
    place = {nodes.COUNT: args.nodes, nodes.RANK: args.node_rank, nodes.LEADER: args.leader}
    args.nodes = _nodes(place)
    flags = (option.flag for option in BY_PACKAGE[args.engine].options(args.engine_args))
    if "--allowed-origins" in flags:
        log.warning("the engine's --allowed-origins has no effect; give --allowed-origin before --")
    args.engine_python = args.engine_python or engine.find_python(args.engine)
    version = engine.version(args.engine_python, args.engine)
    state = State(args.state.absolute())
    try:
        state.prepare()
        if not (args.jwt_issuer or args.tenant_header or args.identity_file):
            args.api_keys = args.api_keys or state.api_keys
            make_first_keys(args.api_keys)
        folder, name = _model(args.model, state)
        args.draft = args.draft and _model(args.draft, state)[0]
        stamps = _stamps(args, state, folder, args.name or name, version)
    except OSError as error:
        raise ConfigError(f"cannot use {error.filename}: {error.strerror}") from None
    # Only its owner can enter this folder, and so reach the engine's socket.
    with tempfile.TemporaryDirectory(prefix="kvseal-") as private:
        inject(Path(private))
        uvloop.run(_serve(args, folder, Path(private), stamps | place))


def _nodes(place: dict[str, str]) -> nodes.Nodes | None:
    try:
        return nodes.from_env(place)
    except ConfigError as error:
        flags = {nodes.COUNT: "--nodes", nodes.RANK: "--node-rank", nodes.LEADER: "--leader"}
        raise ConfigError(re.sub(r"KVSEAL_\w+", lambda name: flags[name[0]], str(error))) from None


def _model(given: str, state: State) -> tuple[Path, str]:
    if Path(given).is_dir():
        return Path(given).absolute(), given
    try:
        source = Source.parse(given if "://" in given else f"hf://{given}")
    except ConfigError:
        source = None
    if source is None or source.claim:
        raise ConfigError(f"there is no folder {given}; MODEL is {MODEL_FORMS}")
    return state.download(source), source.served_name


def _stamps(
    args: argparse.Namespace, state: State, folder: Path, name: str, version: str
) -> dict[str, str]:
    measured = fingerprint(folder, progress=sys.stderr.isatty())
    draft = fingerprint(args.draft, progress=sys.stderr.isatty()).weights if args.draft else ""
    prefix = f"{args.engine.upper()}_"
    tuning = {name: value for name, value in os.environ.items() if name.startswith(prefix)}
    # Under another identity, the same tenant's name may be a stranger's.
    inputs = [
        vars(measured),
        args.engine,
        version,
        args.engine_args,
        tuning,
        args.region,
        gate.identity_of(args),
        *filter(None, [draft, args.nodes and args.nodes.count]),
    ]
    return {
        "KVSEAL_MODEL": name,
        "KVSEAL_WEIGHTS_SHA256": measured.weights,
        "KVSEAL_TOKENIZER_SHA256": measured.tokenizer,
        "KVSEAL_DRAFT": draft,
        "KVSEAL_REVISION": state.revision(name, inputs),
        "KVSEAL_REGION": args.region,
        "KVSEAL_KEYRING": str(state.keyring),
        "KVSEAL_POLICY": str(state.policy),
        "KVSEAL_STORE_PREFIX": os.environ.get("KVSEAL_STORE_PREFIX") or "serve",
        "KVSEAL_STORE_URL": args.store or os.environ.get("KVSEAL_STORE_URL", ""),
    }


async def _serve(
    args: argparse.Namespace, folder: Path, private: Path, stamps: Mapping[str, str]
) -> None:
    path = os.pathsep.join(filter(None, [str(private), os.environ.get("PYTHONPATH")]))
    env, socket = {**os.environ, **stamps, "PYTHONPATH": path}, private / "engine.sock"
    pod, settings = Pod.from_env(env), gate.settings_of(args, socket, admin_host="127.0.0.1")
    authenticator = gate.authenticator_of(args, pod)
    command = [args.engine_python, "-P", "-m", BY_PACKAGE[args.engine].launcher]
    command += [f"--draft={args.draft}"] if args.draft else []
    command += [f"--model-dir={folder}", f"--socket={socket}", "--", *args.engine_args]

    def announce() -> None:
        host = f"[{args.host}]" if ":" in args.host else args.host
        url = f"{'https' if args.tls else 'http'}://{host}:{args.port}/v1"
        keys = f"; each tenant's API keys are in {args.api_keys}" if args.api_keys else ""
        print(f"kvseal: serving {pod.provenance.model} at {url}{keys}", flush=True)

    async with engine.running(command, env) as process:
        if args.nodes and args.nodes.rank:
            if await process.wait():
                raise KvsealError(f"the engine stopped with status {process.returncode}; see above")
            return
        serving = asyncio.create_task(serve(settings, pod, authenticator, when_healthy=announce))
        ended = asyncio.create_task(process.wait())
        try:
            await asyncio.wait([serving, ended], return_when=asyncio.FIRST_COMPLETED)
        finally:
            serving.cancel()
            await asyncio.wait([serving])
        if serving.cancelled():
            raise KvsealError(f"the engine stopped with status {process.returncode}; see above")
        serving.result()
