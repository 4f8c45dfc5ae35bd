"""Runs SGLang's HTTP server in this process, with our checks before and after its engine loads."""

import contextlib
import os
import signal
import socket
import tempfile
from collections.abc import AsyncIterator, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any

import sglang
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.entrypoints import engine, http_server
from sglang.srt.managers.tokenizer_manager import ServerStatus, TokenizerManager
from sglang.srt.plugins import load_plugins
from sglang.srt.utils import kill_process_tree

from kvseal.core.errors import KvsealError
from kvseal.engines.api import admission
from kvseal.engines.api.admission import Message, Receive, Send
from kvseal.engines.api.usage import Metering
from kvseal.engines.api.watch import Watch
from kvseal.engines.grammars.middleware import GrammarTrials
from kvseal.engines.launch import fatal, nodes
from kvseal.engines.launch.launcher import Start
from kvseal.engines.launch.replica import STOP_SECONDS, Leader, Worker
from kvseal.engines.patches import nothing
from kvseal.engines.sglang import (
    data_parallel,
    fitting,
    intake,
    process,
    redaction,
    resolved,
    trials,
    usage,
)
from kvseal.engines.sglang.control import Control
from kvseal.engines.sglang.environment import RENDEZVOUS
from kvseal.engines.sglang.patches import API_SERVER
from kvseal.engines.sglang.settings import SGLANG

ROUTES = {
    *("/health", "/metrics", "/kvseal/status", "/v1/models", "/openapi.json"),
    *("/tokenize", "/v1/tokenize", "/detokenize", "/v1/detokenize"),
    *("/generate", "/v1/completions", "/v1/chat/completions", "/v1/responses"),
    *("/v1/messages", "/v1/messages/count_tokens"),
}


class Admission(admission.Admission):
    """Closes each route that is not listed: SGLang flushes its cache, and more, for a mere GET."""

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] not in ROUTES:
            return await admission.refuse(send, HTTPStatus.NOT_FOUND, "this route is refused")
        return await super().__call__(scope, receive, send)


def serve(
    args: Sequence[str], start: Start, store_unused: str | None, leader: Leader | None = None
) -> None:
    settings = _checked(args, start)
    with SGLANG.hooking("API server"):
        _listen_on(start.socket_path)
        data_parallel.install_in_server(engine)
        _guard(start, store_unused, leader)
        intake.install(start.adapters)
        trials.install()
        API_SERVER.wrap(TokenizerManager, "_init_req_state", usage.init_metered)
    _launch(settings)


def run_ranks(args: Sequence[str], start: Start, worker: Worker) -> None:
    """On a further node, which has only schedulers. They stop when the leader's tells them to."""

    def stop_with_leader(*_: object) -> None:
        fatal.leave_within(STOP_SECONDS)
        worker.leave()

    def once_loaded(*_: object) -> None:
        signal.signal(signal.SIGTERM, stop_with_leader)

    settings = _checked(args, start)
    with SGLANG.hooking("API server"):
        API_SERVER.replace(http_server, "_reserve_http_socket", nothing)
        API_SERVER.replace(engine, "launch_dummy_health_check_server", once_loaded)
        API_SERVER.wrap(engine, "_set_envs_and_config", _configure_to_report_failures)
    _launch(settings)


def _configure_to_report_failures(configure: Any, *args: Any) -> None:
    configure(*args)
    signal.signal(signal.SIGQUIT, _rank_failed)


def _rank_failed(*_: object) -> None:
    raise KvsealError("a rank of this node has stopped; see above")


def _checked(args: Sequence[str], start: Start) -> Any:
    SGLANG.warn_if_untested(sglang.__version__)
    load_plugins()
    with SGLANG.hooking("API server"):
        API_SERVER.verify()
        settings = fitting.resolve(args)
        resolved.check(resolving_view(settings), start)
        API_SERVER.replace(engine, "set_prometheus_multiproc_dir", nothing)
    return settings


def _launch(settings: Any) -> None:
    # Or the ranks would meet at a TCP port on every address, which takes no key.
    meeting = tempfile.TemporaryDirectory(prefix="kvseal-ranks-")
    if not nodes.from_env():
        os.environ[RENDEZVOUS] = f"file://{meeting.name}/group"
    try:
        http_server.launch_server(
            settings,
            init_tokenizer_manager_func=_tokenizer_manager,
            run_scheduler_process_func=process.run,
        )
    finally:
        kill_process_tree(os.getpid(), include_parent=False)
        meeting.cleanup()


def _tokenizer_manager(*args: Any) -> Any:
    # SGLang's own answer to a scheduler that fails to load is SIGKILL, which leaves no last line.
    signal.signal(signal.SIGQUIT, _scheduler_failed)
    return engine.init_tokenizer_manager(*args)


def _scheduler_failed(*_: object) -> None:
    fatal.interrupt(KvsealError("a process of SGLang's failed to start; see above"))


def _listen_on(path: Path) -> None:
    def bind(*_: object) -> list[socket.socket]:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(os.fspath(path))
        # As uvicorn leaves a socket of its own. The folder says who can reach it.
        path.chmod(0o666)
        return [listener]

    API_SERVER.replace(http_server, "_reserve_http_socket", nothing)
    API_SERVER.replace(http_server, "_reserved_sockets", bind)
    API_SERVER.replace(http_server, "_wait_and_warmup", nothing)


def _manager() -> Any:
    return http_server.get_global_state().tokenizer_manager


def _guard(start: Start, store_unused: str | None, leader: Leader | None) -> None:
    app = http_server.app
    app.state.kvseal = None
    # The last is the outermost.
    app.add_middleware(GrammarTrials, compiler_of=lambda _: trials.Compiler(_manager()))
    app.add_middleware(Admission, watch_of=lambda _: app.state.kvseal)
    app.add_middleware(Metering)

    @contextlib.asynccontextmanager
    async def watched(lifespan: Any, *args: Any) -> AsyncIterator[None]:
        async with lifespan(*args):
            manager = _manager()
            with fatal.recording(), SGLANG.hooking("API server"):
                start.verification.finish()
                control, checks = Control(manager, start.pod), start.verification
                app.state.kvseal = Watch(
                    control, start.pod, checks, store_unused=store_unused, leader=leader
                )
                API_SERVER.replace(manager, "server_status", ServerStatus.Up)
                await manager.freeze_gc()
            # Not before, or it would hide why a start failed.
            redaction.install()
            app.state.kvseal.start()
            yield

    API_SERVER.wrap(app.router, "lifespan_context", watched)
