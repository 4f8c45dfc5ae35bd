"""`python3 -m kvseal.engines.vllm.dry_run`: vLLM's steps from its flags to its config."""

import sys
from pathlib import Path
from typing import Any

from kvseal.engines.launch import dry_run
from kvseal.engines.launch.dry_run import Unjudged, refusing
from kvseal.engines.launch.launcher import Launch
from kvseal.engines.vllm import launcher, patches, resolved
from kvseal.engines.vllm.environment import ENV
from kvseal.engines.vllm.settings import VLLM

# vLLM imports a model's code to learn about it, and some of that needs a GPU's libraries.
NOT_INSPECTED = "failed to be inspected"
# It says these too if it cannot import the code that came with the model.
NOT_FOUND = ("are not supported for now", "Cannot find model module")
# Whether a model can be split in these ways does not depend on the GPUs.
SPLIT = ("tensor_parallel_size", "enable_expert_parallel")


def judge(launch: Launch) -> None:
    from vllm import platforms

    on_its_hardware = platforms.current_platform.is_cpu()
    if not on_its_hardware:
        _assume_any_gpu()
    engine_args = _parse(launcher.command_line(launch))
    dry_run.verify_hooks(patches.API_SERVER, patches.GRAMMARS, patches.SCHEDULER, patches.WORKER)
    dry_run.require_config(launch.model_dir)
    _judge_model(engine_args)
    # The rest has many rules for one GPU or another, which a stand-in may break.
    with refusing(*([ValueError, NotImplementedError] if on_its_hardware else [])):
        config = resolved.without_unused_store(engine_args.create_engine_config())
    resolved.check(config, launch.pod)


def _assume_any_gpu() -> None:
    """With no device, vLLM cannot even build its parser."""
    from vllm import platforms

    class AnyGpu(platforms.interface.UnspecifiedPlatform):  # type: ignore[misc]
        device_name = device_type = "cuda"

        def is_sleep_mode_available(self) -> bool:
            return True

        def is_cumem_allocator_available(self) -> bool:
            return True

    platforms.current_platform = AnyGpu()
    from vllm.config import ModelConfig

    # Which method loads a quantized model depends on the GPU.
    ModelConfig._verify_quantization = lambda _: None


def _parse(command_line: list[str]) -> Any:
    from vllm import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand, setup_server
    from vllm.exceptions import VLLMValidationError
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser, serve = FlexibleArgumentParser(), ServeSubcommand()
    serve.subparser_init(parser.add_subparsers(dest="subparser"))
    with refusing(ValueError, TypeError, VLLMValidationError):
        args = parser.parse_args(["serve", *command_line])
        serve.validate(args)
    args.model = args.model_tag
    # It loads the plugins of parsers, and then looks up the parsers' names.
    with refusing(KeyError):
        _, listener = setup_server(args, reuse_port=False)
    listener.close()
    return AsyncEngineArgs.from_cli_args(args)


def _judge_model(engine_args: Any) -> None:
    from vllm.config import ParallelConfig

    split = {name: getattr(engine_args, name) for name in SPLIT}
    with refusing(ValueError):
        try:
            model = engine_args.create_model_config()
        except ValueError as error:
            if NOT_INSPECTED in str(error):
                raise Unjudged(error) from None
            if any(words in str(error) for words in NOT_FOUND) and _runs_own_code(engine_args):
                raise Unjudged("the model's own code may need a GPU to be imported") from None
            raise
        model.verify_with_parallel_config(ParallelConfig(**split))
    resolved.check_model(model)


def _runs_own_code(engine_args: Any) -> bool:
    config = Path(engine_args.model, "config.json")
    return bool(
        engine_args.trust_remote_code and config.is_file() and b'"auto_map"' in config.read_bytes()
    )


if __name__ == "__main__":
    sys.exit(dry_run.main(VLLM, ENV, judge))
