"""The whole product on two nodes, beside stock vLLM on the same two, with tensor parallelism."""

import contextlib
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import serving
from benchmarks.vllm import BLOCK, SETUPS
from devcluster.own_network import in_own_network
from devcluster.setup.models import OTHER_MODEL, model_folder
from kvseal.standalone.state import State
from tests.vllm import pod

ARGS = [f"--block-size={BLOCK}", "--max-model-len=512", "--tensor-parallel-size=2"]
ARGS += SETUPS["cpu"].args.split()


def rows(seconds):
    """The ranks' ports are open to all, so the servers get a network of their own."""
    model_folder()  # the driver's tokenizer
    with tempfile.TemporaryDirectory(prefix="kvseal-") as folder:
        # The usual model's heads cannot be shared by two ranks.
        words = (folder, str(model_folder(OTHER_MODEL)), str(seconds))
        subprocess.run(in_own_network(sys.executable, "-m", __name__, *words), check=True)
        turns = pickle.loads(Path(folder, "turns").read_bytes())
    yield serving.throughput("throughput on two nodes", turns, at_least=0.98)


def _turns(folder, model, seconds):
    env = pod.engine_env(folder, TMPDIR=str(folder), OMP_NUM_THREADS="1")
    stock = [pod.python(), "-m", "vllm.entrypoints.cli.main", "serve", model, *ARGS, "--nnodes=2"]
    stock += [f"--served-model-name={serving.NAME}", "--master-addr=127.0.0.1"]
    flags = [f"--engine-python={pod.python()}", "--nodes=2", "--leader=127.0.0.1"]
    (state := State(folder / "state")).prepare()

    def sealed(rank):
        own = [*flags, f"--node-rank={rank}"]
        return serving.sealed(folder, model, own, ARGS, env, state.folder)

    with contextlib.ExitStack() as stack:
        driver = stack.enter_context(serving.driving(folder))
        stack.enter_context(serving.stock(folder, [*stock, "--node-rank=1", "--headless"], env))
        stack.enter_context(sealed(1))
        pair = [stack.enter_context(one) for one in (sealed(0), serving.stock(folder, stock, env))]
        for server in pair:
            server.wait()
        driver.turns(*pair, SETUPS["cpu"].new, 0, fewest=1)
        return driver.turns(*pair, SETUPS["cpu"].new, 90 * seconds)


if __name__ == "__main__":
    _, place, path, duration = sys.argv
    Path(place, "turns").write_bytes(pickle.dumps(_turns(Path(place), path, float(duration))))
