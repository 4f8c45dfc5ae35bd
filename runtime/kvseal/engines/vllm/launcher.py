"""`python3 -m kvseal.engines.vllm`: the flags and the env with which vLLM is started."""

import json
from collections.abc import Mapping
from pathlib import Path

from kvseal.core.pod import Pod
from kvseal.engines.launch import adapters, launcher, nodes
from kvseal.engines.launch.launcher import Launch, Start
from kvseal.engines.vllm import resolved
from kvseal.engines.vllm.environment import ENV
from kvseal.engines.vllm.settings import VLLM

# The values that --max-lora-rank takes.
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


def main() -> int:
    return launcher.main(VLLM, ENV, _serve)


def command_line(launch: Launch) -> list[str]:
    # Before the user's flags, which may raise the rank.
    lora = _lora_args(launch.adapters) if launch.adapters else []
    own = _own_args(launch.pod, launch.socket_path)
    own += [f"--spec-model={launch.draft}"] if launch.draft else []
    return [str(launch.model_dir), *lora, *launch.engine_args, *own]


def _serve(start: Start) -> None:
    command_line(start)  # what is wrong with it shows before the slow import
    with VLLM.hooking("API server"):
        from kvseal.engines.vllm import server, side_caches, trials

        trials.install()
        side_caches.forget_tools()
    from kvseal.engines.launch import replica

    own = replica.meet(start, "VLLM_HOST_IP")
    if isinstance(own, replica.Worker):
        with own.running():
            server.run_ranks(command_line(start), start.pod)
    else:
        server.serve(command_line(start), start.pod, start.verification, own)


def _lora_args(folders: Mapping[str, Path]) -> list[str]:
    largest = adapters.largest_rank(folders)
    rank = next((rank for rank in LORA_RANKS if rank >= largest), largest)
    modules = [json.dumps({"name": name, "path": str(path)}) for name, path in folders.items()]
    return ["--lora-modules", *modules, "--enable-lora", f"--max-lora-rank={rank}"]


def _own_args(pod: Pod, socket_path: Path) -> list[str]:
    several = nodes.from_env()
    args = [
        f"--served-model-name={pod.provenance.model}",
        f"--uds={socket_path}",
        "--headless" if several and several.rank else "--api-server-count=1",
        f"--scheduler-cls={resolved.SCHEDULER}",
        f"--worker-extension-cls={resolved.WORKER}",
        "--mm-processor-cache-gb=0",
        # The last is the outermost.
        "--middleware=kvseal.engines.vllm.trials.GrammarTrials",
        "--middleware=kvseal.engines.vllm.admission.Admission",
        "--middleware=kvseal.engines.api.usage.Metering",
        "--enable-prompt-tokens-details",
        "--no-enable-log-requests",
        "--disable-access-log-for-endpoints=/health,/metrics,/kvseal/status,/kvseal/usage",
    ]
    if pod.store_url:
        args.append(f"--kv-transfer-config={json.dumps(resolved.CONNECTOR)}")
    if several:
        args += [f"--nnodes={several.count}", f"--node-rank={several.rank}"]
        args += [f"--master-addr={several.leader}", f"--master-port={nodes.ENGINE_PORT}"]
    return args
