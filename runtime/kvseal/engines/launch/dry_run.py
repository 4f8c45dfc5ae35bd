"""A dry run: an engine judges its flags and a model's config, and loads nothing.

It needs no GPU, weights or keyring. It refuses only what a start would refuse on any hardware. What
it cannot judge, it reports and lets pass, since the start judges everything again.
"""

import argparse
import contextlib
import importlib
import json
import logging
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NoReturn

from kvseal.core.errors import ConfigError, KvsealError
from kvseal.core.keyring import Keyring
from kvseal.core.pod import Pod
from kvseal.core.policy import Policy
from kvseal.engines.launch import adapters, draft, launcher, logs
from kvseal.engines.launch.launcher import Launch
from kvseal.engines.patches import PatchTable
from kvseal.engines.settings import EngineType

log = logging.getLogger(__name__)

CONFIG_FILES = ("config.json", "params.json")


class Unjudged(Exception):
    """The rest cannot be judged here."""


def main(kind: EngineType, env: Mapping[str, str], judge: Callable[[Launch], None]) -> int:
    """`judge` imports the engine. A KvsealError from it is a refusal, and no other error is."""
    parser = launcher.argument_parser(kind)
    parser.prog += ".dry_run"
    parser.description = f"Have {kind.name} judge its flags and the model's config, and stop."
    parser.add_argument("--report", type=Path, metavar="FILE", help="write the outcome as JSON")
    args = parser.parse_args()
    # An engine's parser would print its usage, which is many pages, and exit.
    argparse.ArgumentParser.error = _refuse_flags  # type: ignore[method-assign,assignment]
    outcome: dict[str, object] = {"passed": True}
    try:
        judge(_prepare(kind, env, args))
    except KvsealError as error:
        outcome = {"error": _words(error)}
    except Exception as error:
        traceback.print_exc()
        outcome["unjudged"] = _words(error)
    print(json.dumps(outcome), flush=True)
    if args.report:
        args.report.write_text(json.dumps(outcome))
    return int("error" in outcome)


@contextlib.contextmanager
def refusing(*kinds: type[Exception]) -> Iterator[None]:
    """In this block, these errors of the engine's do not depend on the hardware."""
    try:
        yield
    except kinds as error:
        raise ConfigError(_words(error)) from error


def verify_hooks(*tables: PatchTable) -> None:
    """Refuse a release that has moved a hook. A table whose modules need a GPU is passed over."""
    for table in tables:
        if all(_loads_or_is_gone(row.owner.partition(":")[0]) for row in table.rows):
            table.verify()


def _loads_or_is_gone(module: str) -> bool:
    try:
        importlib.import_module(module)
    except Exception as error:
        log.warning("cannot import %s: %s", module, _words(error))
        return isinstance(error, ModuleNotFoundError) and error.name == module
    return True


def require_config(folder: Path) -> None:
    """A GGUF file holds its config inside, and a dry run may have been given no weights."""
    if not any((folder / name).is_file() for name in CONFIG_FILES):
        raise Unjudged(f"the model has no {' or '.join(CONFIG_FILES)}")


def _prepare(kind: EngineType, env: Mapping[str, str], args: argparse.Namespace) -> Launch:
    logs.configure()
    launcher.check_settings(kind, args.engine_args)
    ring = Keyring.generate()
    pod = Pod.from_env(ring=lambda: ring, policy=Policy)
    launcher.set_env(env)
    if pod.store_url:
        launcher.check_store(pod.store_url, pod)
    folders = adapters.parse(args.adapter, pod.provenance.model)
    model, drafts = args.model_dir.absolute(), draft.adopt(args.draft)
    return Launch(pod, model, args.socket, args.engine_args, folders, draft=drafts)


def _refuse_flags(_: argparse.ArgumentParser, message: str) -> NoReturn:
    raise ConfigError(message)


def _words(error: Exception) -> str:
    """One line that fits a termination message. Pydantic wraps a cause, and adds its input."""
    text = " ".join(str(error).partition(" [type=")[0].split())
    return text.rpartition("Value error, ")[2][:600] or type(error).__name__
