"""The ledger in SGLang's real scheduler, beside a stock one."""

import functools
import json

from benchmarks import ledger
from devcluster.setup.sglang import CPU_ARGS
from tests.sglang.pod import engine_env, python

# The stand-in for the model has no kernels.
GPU_ARGS = ["--dtype=float32", "--attention-backend=torch_native"]


def rows(_, device):
    args = CPU_ARGS if device == "cpu" else GPU_ARGS
    env = functools.partial(engine_env, DEVICE_ARGS=json.dumps(args))
    command = [python(), "-m", "benchmarks.sglang_steps", device]
    yield from ledger.beside("SGLang", command, env, device)
