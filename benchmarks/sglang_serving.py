"""The whole product, beside stock SGLang, with the model, pool and traffic that vLLM gets."""

import tempfile
from pathlib import Path

from benchmarks import serving
from benchmarks.serving import throughput
from benchmarks.vllm import BLOCK, SETUPS
from devcluster.setup.models import model_folder
from devcluster.setup.sglang import CPU_ARGS
from tests.sglang import pod

ARGS = {
    "cpu": [*CPU_ARGS, f"--max-total-tokens={67 * BLOCK}"],
    "cuda": ["--max-total-tokens=180000", "--max-running-requests=128"],
}


def rows(seconds, device):
    model, traffic = model_folder(), SETUPS[device].new
    args = [f"--page-size={BLOCK}", "--context-length=2112", *ARGS[device]]
    flags = ["--engine=sglang", f"--engine-python={pod.python()}"]
    command = [pod.python(), "-m", "sglang.launch_server", f"--model-path={model}", *args]
    command += [f"--served-model-name={serving.NAME}", "--skip-server-warmup"]
    command += ["--enable-metrics"]  # as they are under kvseal, and on a stock vLLM
    with tempfile.TemporaryDirectory(prefix="kvseal-") as name:
        folder = Path(name)
        env = pod.engine_env(folder, TMPDIR=name, SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION="0")
        with (
            serving.driving(folder) as driver,
            serving.sealed(folder, model, flags, args, env) as ours,
            serving.stock(folder, command, env) as stock,
        ):
            for server in (ours, stock):
                server.wait()
            driver.turns(ours, stock, traffic, 0, fewest=1)
            turns = driver.turns(ours, stock, traffic, 90 * seconds)
            yield throughput("throughput, SGLang", turns, at_least=0.98)
