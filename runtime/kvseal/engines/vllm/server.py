"""Runs `vllm serve` in this process, with our checks before and after its engine loads."""

import multiprocessing
import os
import sys
from collections.abc import Sequence
from typing import Any

import vllm
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.main import main as vllm_main
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.output_processor import OutputProcessor

from kvseal.core.pod import Pod
from kvseal.engines.api.watch import Watch
from kvseal.engines.launch import fatal
from kvseal.engines.launch.replica import Leader
from kvseal.engines.launch.verification import Verification
from kvseal.engines.vllm import admission, finish_reasons, resolved, usage
from kvseal.engines.vllm.control import Control
from kvseal.engines.vllm.patches import API_SERVER
from kvseal.engines.vllm.redaction import REDACTION
from kvseal.engines.vllm.settings import VLLM

SCRUB_SECONDS = 20


def serve(
    args: Sequence[str], pod: Pod, verification: Verification, leader: Leader | None = None
) -> None:
    VLLM.warn_if_untested(vllm.__version__)

    def load_checked(load: Any, engine: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        with VLLM.hooking("config"):
            resolved.check(vllm_config, pod)
        ranks = vllm_config.parallel_config.data_parallel_size
        os.environ[resolved.DATA_PARALLEL_RANKS] = str(ranks)
        load(engine, vllm_config, *args, **kwargs)
        try:
            verification.finish()
            unused = resolved.why_store_is_unused(vllm_config)
            watch = Watch(
                Control(engine), pod, verification, REDACTION, store_unused=unused, leader=leader
            )
            with VLLM.hooking("API server"):
                admission.guard(engine, watch)
                outputs = engine.output_processor
                API_SERVER.wrap(outputs, "process_outputs", finish_reasons.note_stop_strings)
                API_SERVER.wrap(engine, "shutdown", _shut_down_patiently)
            watch.start()
        except BaseException:
            engine.shutdown()
            raise

    # Should a later vLLM go round this, nothing opens, and the middleware answers 503.
    API_SERVER.wrap(AsyncLLM, "__init__", load_checked)
    API_SERVER.wrap(AsyncEngineArgs, "create_engine_config", _configure)
    API_SERVER.wrap(OutputProcessor, "add_request", usage.add_metered)
    _run(args)


def run_ranks(args: Sequence[str], pod: Pod) -> None:
    """On a further node, which has no API server. The leader's core gives each rank its guard."""

    def configure_checked(*args: Any, **kwargs: Any) -> Any:
        config = _configure(*args, **kwargs)
        with VLLM.hooking("config"):
            resolved.check(config, pod)
        return config

    API_SERVER.wrap(AsyncEngineArgs, "create_engine_config", configure_checked)
    try:
        _run(args)
    finally:
        # vLLM's own way of stopping never wakes a rank that waits on another node. It kills it.
        for rank in (ranks := multiprocessing.active_children()):
            rank.terminate()
        for rank in ranks:
            rank.join(SCRUB_SECONDS)


def _run(args: Sequence[str]) -> None:
    REDACTION.install_in_children()
    # The command line is the one interface that stays put from one release to the next.
    sys.argv = ["vllm", "serve", *args]
    vllm_main()


def _shut_down_patiently(shut_down: Any, timeout: float | None = None) -> None:
    shut_down(timeout=(timeout or 0) + SCRUB_SECONDS)


def _configure(configure: Any, *args: Any, **kwargs: Any) -> Any:
    fatal.interrupt_on_sigterm()  # vLLM has just installed a handler of its own
    return resolved.without_unused_store(configure(*args, **kwargs))
