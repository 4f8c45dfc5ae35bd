"""What comes before any engine: its command line, the checks that need no model, and its end."""

import argparse
import atexit
import importlib.util
import os
import shutil
import signal
import socket
import tempfile
import textwrap
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from kvseal.core.errors import ConfigError, KvsealError
from kvseal.core.pod import Pod
from kvseal.engines.launch import adapters, caches, compiled, draft, fatal, last_scrub, logs, nodes
from kvseal.engines.launch.verification import Verification
from kvseal.engines.settings import EngineType

ENV = {
    "DO_NOT_TRACK": "1",
    # A model's config can name code or a tokenizer elsewhere, which nobody has measured.
    "HF_HUB_OFFLINE": "1",
}
# The engine's processes talk to each other over TCP, and take no key for it.
ONE_POD_ENV = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
MAX_SOCKET_PATH = 107
VARIABLES = """\
KVSEAL_MODEL              what clients call the model
KVSEAL_WEIGHTS_SHA256     from `kvseal fingerprint DIR`
KVSEAL_TOKENIZER_SHA256   from the same command
KVSEAL_REVISION           a name for this image, these flags and these identity
                          settings; never use one twice
KVSEAL_REGION             where the pod runs, or `none`
KVSEAL_ZONE               optional: its zone
KVSEAL_KEYRING            the keyring's file
KVSEAL_POLICY             the policy's file
KVSEAL_STORE_PREFIX       a prefix that nothing else uses
KVSEAL_STORE_URL          optional: the store
KVSEAL_ADAPTERS           a JSON object with the weights hash of each --adapter
KVSEAL_DRAFT              the weights hash of the --draft
KVSEAL_POD_IP             with several replicas, the pod's address
KVSEAL_NODES              for a replica of several nodes, their number, up to 64
KVSEAL_NODE_RANK          this node's rank, from 0
KVSEAL_LEADER             the address of rank 0, which alone has a gate
KVSEAL_SELF_TEST_SECONDS  the time between self-tests (default: 600)
KVSEAL_LOG_LEVEL          (default: INFO)
"""


@dataclass(frozen=True)
class Launch:
    """What an engine's command line is made from."""

    pod: Pod
    model_dir: Path
    socket_path: Path
    engine_args: Sequence[str]
    adapters: Mapping[str, Path]
    draft: Path | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class Start(Launch):
    """A launch that will serve. Its adapters are verified copies."""

    verification: Verification


def argument_parser(kind: EngineType) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"python3 -m {kind.launcher}",
        description=f"{kind.name}'s stock server, on a Unix socket, with kvseal's hooks.",
        epilog=f"environment, which the gate must share:\n{textwrap.indent(VARIABLES, '  ')}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--model-dir", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--socket", type=Path, required=True, metavar="PATH")
    parser.add_argument("--adapter", action="append", default=[], metavar="NAME=FOLDER")
    parser.add_argument("--draft", type=Path, metavar="FOLDER")
    parser.add_argument("engine_args", nargs="*", metavar="-- ENGINE_ARGS")
    return parser


def main(kind: EngineType, env: Mapping[str, str], serve: Callable[[Start], None]) -> int:
    """`serve` imports the engine, which takes many seconds and reads `env` as it loads."""
    args = argument_parser(kind).parse_args()
    fatal.print_at_exit()
    try:
        fatal.interrupt_on_sigterm()
        serve(_prepare(kind, env, args))
    except KeyboardInterrupt:
        pass
    except SystemExit as leaving:
        if leaving.code:
            raise
    except Exception as error:
        if not isinstance(error, KvsealError):
            traceback.print_exc()
        fatal.record(error)
    # We are leaving already, and an interruption now could cost the last line.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if fatal.recorded():
        return 1
    last_scrub.report()
    return 0


def check_settings(kind: EngineType, engine_args: Sequence[str]) -> None:
    if reason := kind.refusal(engine_args, list(os.environ)):
        raise ConfigError(reason)
    if (several := nodes.from_env()) and (reason := kind.why_not_on(several.count, engine_args)):
        raise ConfigError(reason)
    if not importlib.util.find_spec(kind.package):
        raise ConfigError(f"{kind.name} is not installed here; check the engine's type and image")


def self_test_seconds() -> int:
    text = os.environ.get("KVSEAL_SELF_TEST_SECONDS") or "600"
    if not (text.isdecimal() and len(text) < 10 and int(text)):
        raise ConfigError("KVSEAL_SELF_TEST_SECONDS must be a whole number of seconds, 1 or more")
    return int(text)


def _prepare(kind: EngineType, env: Mapping[str, str], args: argparse.Namespace) -> Start:
    logs.configure()
    check_settings(kind, args.engine_args)
    pod, model_dir = Pod.from_env(), args.model_dir.absolute()
    _clear_stale_socket(args.socket)
    set_env(env)
    self_test_seconds()
    if pod.store_url:
        check_store(pod.store_url, pod)
    folders = adapters.parse(args.adapter, pod.provenance.model)
    drafts = draft.adopt(args.draft)
    # A wrong model stops the start at once: loading it to its end could take minutes.
    verification = Verification(model_dir, pod.provenance, fatal.interrupt, folders.items(), drafts)
    copies = adapters.copy_verified(folders, _adapters_folder(pod)) if folders else {}
    compiled.restore(pod)
    caches.cache_bytecode(kind.package)
    caches.mirror_cubins()
    return Start(pod, model_dir, args.socket, args.engine_args, copies, verification, draft=drafts)


def _scratch(purpose: str) -> Path:
    folder = tempfile.mkdtemp(prefix=f"kvseal-{purpose}-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _adapters_folder(pod: Pod) -> Path:
    if not nodes.from_env():
        return _scratch("adapters")
    # The leader tells every rank where an adapter is, so each pod has its copy at the same path.
    folder = Path(
        tempfile.gettempdir(), f"kvseal-adapters-{quote(pod.provenance.revision, safe='')}"
    )
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(mode=0o700)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def set_env(env: Mapping[str, str]) -> None:
    os.environ.update({**ENV, **({} if nodes.from_env() else ONE_POD_ENV), **env})
    # The scheduler and the workers do the counting. This brings their counts to /metrics.
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(_scratch("metrics"))
    os.environ[last_scrub.FOLDER] = str(_scratch("last-scrubs"))
    # Python's resource tracker outlives us, and its warning would follow our last line.
    os.environ["PYTHONWARNINGS"] = ",".join(
        filter(None, [os.environ.get("PYTHONWARNINGS"), "ignore:resource_tracker"])
    )


def check_store(url: str, pod: Pod) -> None:
    """The engine would find a bad URL too, but only after the model has loaded."""
    # Not at the top: prometheus_client reads its env when it is imported.
    from kvseal.store.entries import Entries

    Entries.connect(url, ring=pod.ring, policy=pod.policy, prefix=pod.store_prefix).close()


def _clear_stale_socket(path: Path) -> None:
    """The volume outlives a container, and an engine does not bind over a file."""
    if len(os.fsencode(path)) > MAX_SOCKET_PATH:
        raise ConfigError(f"the socket's path, {path}, is longer than {MAX_SOCKET_PATH} bytes")
    if not path.parent.is_dir():
        raise ConfigError(f"the socket's folder, {path.parent}, does not exist")
    if not path.exists():
        return
    if not path.is_socket():
        raise ConfigError(f"{path} exists and is not a socket")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        try:
            probe.connect(str(path))
        except ConnectionRefusedError:
            path.unlink()
        else:
            raise ConfigError(f"another server is listening on {path}")
