"""`python3 -m kvseal.engines.sglang`: the flags and the env with which SGLang is started."""

import json

from kvseal.engines import arguments
from kvseal.engines.launch import adapters, launcher, nodes
from kvseal.engines.launch.launcher import Launch, Start
from kvseal.engines.settings import over_one
from kvseal.engines.sglang.environment import BACKEND, ENV
from kvseal.engines.sglang.flags import ONE_POOL, PAGE_SIZE, STORE_ARGS
from kvseal.engines.sglang.settings import PLAIN_WINDOWS, SGLANG

# The user's flags come after these, and so may change them.
DEFAULTS = [
    PAGE_SIZE,
    # Host memory only stages transfers. SGLang would pin more of it than the GPU has.
    "--hicache-ratio=0.1",
]
UNCACHED = "--disable-radix-cache"


def main() -> int:
    return launcher.main(SGLANG, ENV, _serve)


def command_line(launch: Launch) -> list[str]:
    return [*DEFAULTS, *_lora_args(launch), *launch.engine_args, *_own_args(launch)]


def why_store_is_unused(launch: Launch) -> str | None:
    options = arguments.parse(launch.engine_args, SGLANG.spellings | {UNCACHED: UNCACHED})
    if arguments.value_of(options, UNCACHED) is not None:
        return "prefix caching is off"
    if over_one(arguments.value_of(options, "--pp-size") or ""):
        return "the stages of an SGLang pipeline cannot zero a page together before it is loaded"
    return None


def _serve(start: Start) -> None:
    command_line(start)  # what is wrong with it shows before the slow import
    with SGLANG.hooking("API server"):
        from kvseal.engines.sglang import server
    from kvseal.engines.launch import replica

    own = replica.meet(start, "SGLANG_HOST_IP")
    if isinstance(own, replica.Worker):
        with own.running(ends_with_leader=True):
            server.run_ranks(command_line(start), start, own)
    else:
        server.serve(command_line(start), start, why_store_is_unused(start), own)


def _may_have_a_window_pool(launch: Launch) -> bool:
    """A pipeline's stage may lack either kind of layer, and a whole draft model has its own."""
    options = arguments.parse(launch.engine_args, SGLANG.spellings)
    algorithm = arguments.value_of(options, "--speculative-algorithm") or ""
    if (
        over_one(arguments.value_of(options, "--pp-size") or "")
        or algorithm.lower() == "standalone"
    ):
        return False
    try:
        config = json.loads((launch.model_dir / "config.json").read_bytes())
        return config["architectures"][0] in PLAIN_WINDOWS
    except (OSError, ValueError, LookupError, TypeError):
        return False  # SGLang says what is wrong with it, if anything is


def _lora_args(launch: Launch) -> list[str]:
    if not launch.adapters:
        return []
    paths = [
        json.dumps({"lora_name": name, "lora_path": str(path)})
        for name, path in launch.adapters.items()
    ]
    rank = adapters.largest_rank(launch.adapters)
    return ["--lora-paths", *paths, "--enable-lora", f"--max-lora-rank={rank}"]


def _own_args(launch: Launch) -> list[str]:
    args = [
        f"--model-path={launch.model_dir}",
        f"--served-model-name={launch.pod.provenance.model}",
        f"--radix-cache-backend={BACKEND}",
        # That cache is keyed on content alone, and the other transports keep a pool on the GPU.
        "--mm-preprocess-cache-size-mb=0",
        "--mm-feature-transport=cpu",
        "--no-allow-local-media-files",
        "--enable-cache-report",
        "--enable-metrics",
        *("--uvicorn-access-log-exclude-prefixes", "/health", "/metrics", "/kvseal/"),
    ]
    if not _may_have_a_window_pool(launch):
        args.append(ONE_POOL)
    if several := nodes.from_env():
        host = f"[{several.leader}]" if ":" in several.leader else several.leader
        args += [f"--nnodes={several.count}", f"--node-rank={several.rank}"]
        args.append(f"--dist-init-addr={host}:{nodes.ENGINE_PORT}")
    if launch.draft:
        args.append(f"--speculative-draft-model-path={launch.draft}")
    if launch.pod.store_url and not why_store_is_unused(launch):
        args += STORE_ARGS
    return args
