"""`python3 -m kvseal.engines.sglang.dry_run`: SGLang's steps from its flags to its settings."""

import sys
from typing import Any

from kvseal.engines.launch import dry_run
from kvseal.engines.launch.dry_run import refusing
from kvseal.engines.launch.launcher import Launch
from kvseal.engines.sglang import launcher, patches, resolved
from kvseal.engines.sglang.environment import ENV
from kvseal.engines.sglang.settings import SGLANG


def judge(launch: Launch) -> None:
    from sglang.srt.arg_groups.model_override_base import resolving_view
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args
    from sglang.srt.utils import is_cpu

    from kvseal.engines.sglang import fitting

    load_plugins()
    settings = prepare_server_args(launcher.command_line(launch))
    resolved.check(resolving_view(settings), launch)
    dry_run.verify_hooks(
        patches.API_SERVER,
        patches.CONTROLLER,
        patches.SCHEDULER,
        patches.SPECULATION,
        patches.HYBRID,
        patches.WINDOWED,
    )
    dry_run.require_config(launch.model_dir)
    _judge_model(settings, on_its_hardware=is_cpu())
    # SGLang works the rest of its settings out by asking the device.
    if is_cpu():
        with refusing(ValueError, AssertionError):
            settings = fitting.resolve(launcher.command_line(launch))
        resolved.check(resolving_view(settings), launch)


def _judge_model(settings: Any, *, on_its_hardware: bool) -> None:
    from sglang.srt.configs.model_config import ModelConfig

    if not on_its_hardware:
        # Which method loads a quantized model depends on the GPU.
        ModelConfig._verify_quantization = lambda _: None
    with refusing(ValueError):
        model = ModelConfig.from_server_args(settings)
    resolved.check_model(model)


if __name__ == "__main__":
    sys.exit(dry_run.main(SGLANG, ENV, judge))
