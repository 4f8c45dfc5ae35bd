"""Runs `vllm serve` in this process, with our checks before and after its engine loads."""

import functools
import os
import sys
from collections.abc import Sequence
from typing import Any

import vllm
from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.main import main as vllm_main
from vllm.v1.engine.async_llm import AsyncLLM

from kvseal.core.pod import Pod
from kvseal.engines.api.watch import Watch
from kvseal.engines.launch import fatal
from kvseal.engines.launch.verification import Verification
from kvseal.engines.vllm import admission, endings, resolved
from kvseal.engines.vllm.link import Link
from kvseal.engines.vllm.redaction import REDACTION
from kvseal.engines.vllm.settings import VLLM

SCRUB_SECONDS = 20


def _allow_time_to_scrub(engine: AsyncLLM) -> None:
    """By default vLLM kills its workers at once, in the middle of their last scrub."""
    shut_down = engine.shutdown

    def shut_down_patiently(timeout: float | None = None) -> None:
        shut_down(timeout=(timeout or 0) + SCRUB_SECONDS)

    engine.shutdown = shut_down_patiently


def _take_sigterm_back() -> None:
    """vLLM installs a handler of its own just before it works out its config."""
    configure = AsyncEngineArgs.create_engine_config

    def configure_interruptibly(*args: Any, **kwargs: Any) -> VllmConfig:
        fatal.interrupt_on_sigterm()
        return configure(*args, **kwargs)

    AsyncEngineArgs.create_engine_config = configure_interruptibly


def serve(args: Sequence[str], pod: Pod, verification: Verification) -> None:
    VLLM.warn_if_untested(vllm.__version__)
    load = AsyncLLM.__init__

    @functools.wraps(load)
    def load_checked(engine: AsyncLLM, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        with VLLM.hooking("config"):
            resolved.check(vllm_config, pod)
        ranks = vllm_config.parallel_config.data_parallel_size
        os.environ[resolved.DATA_PARALLEL_RANKS] = str(ranks)
        load(engine, vllm_config, *args, **kwargs)
        try:
            verification.finish()
            watch = Watch(Link(engine), pod, verification, REDACTION)
            with VLLM.hooking("API server"):
                admission.guard(engine, watch)
                endings.note_stop_strings(engine.output_processor)
                _allow_time_to_scrub(engine)
            watch.start()
        except BaseException:
            engine.shutdown()
            raise

    # Should a later vLLM go round this, nothing opens, and the middleware answers 503.
    AsyncLLM.__init__ = load_checked
    _take_sigterm_back()
    REDACTION.install_in_children()
    # The command line is the one interface that stays put from one release to the next.
    sys.argv = ["vllm", "serve", *args]
    vllm_main()
