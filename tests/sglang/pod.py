"""How SGLang is started for the tests, and where its answers differ from vLLM's."""

import contextlib
import json
import socket
from dataclasses import dataclass
from pathlib import Path

from devcluster.setup.models import tiny_model
from devcluster.setup.sglang import (
    CPU_ARGS,
    SGLANG_ENV,
    chosen_sglang,
    few_models_env,
    sglang_prefix,
)
from tests.conformance.flavour import Flavour, install_plugins
from tests.support.processes import eventually, free_port, running
from tests.vllm import pod
from tests.vllm.pod import BLOCK, NAME

# SGLang keeps two pages back from a prompt, so that it takes ten to do what vLLM does with eight.
BLOCKS = 10
ENGINE_ARGS = [*([] if chosen_sglang() else CPU_ARGS), f"--page-size={BLOCK}"]
ENGINE_ARGS += [f"--max-total-tokens={BLOCKS * BLOCK}", f"--context-length={8 * BLOCK}"]
ENGINE_ARGS += ["--hicache-ratio=3", f"--chunked-prefill-size={4 * BLOCK}"]


def python():
    return sglang_prefix() / "bin" / "python3"


def source():
    return next(sglang_prefix().glob("lib/python3*/site-packages")) / "sglang"


def engine_env(home, **more):
    return pod.bare_env(home) | ({} if chosen_sglang() else SGLANG_ENV) | few_models_env() | more


def inspectable(folder, socket_path, runtime=None):
    return install_plugins(
        Path(__file__).parent, "sglang.srt.plugins", folder, socket_path, runtime
    )


def launcher(socket_path, *args, model=None, adapters=(), draft=None):
    own = ["--model-dir", model or tiny_model(), "--socket", socket_path]
    own += [f"--adapter={adapter}" for adapter in adapters]
    own += ["--draft", draft] if draft else []
    return [python(), "-m", "kvseal.engines.sglang", *own, "--", *ENGINE_ARGS, *args]


@dataclass(frozen=True)
class Engine(pod.Engine):
    port: int | None = None
    """A stock SGLang cannot listen on a Unix socket."""

    def connect(self):
        if self.port is None:
            return super().connect()
        return socket.create_connection(("127.0.0.1", self.port), timeout=120)

    def response(self, path, body=None, name=None):
        return super().response(path, body | {"rid": name} if name else body)

    def complete(self, prompt, salt, max_tokens=4, name=None, **more):
        sampling = {"max_new_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        body = {"input_ids": prompt, "cache_salt": salt, "sampling_params": sampling, **more}
        status, text = self.request("/generate", body | {"return_logprob": True}, name)
        assert status == 200, text
        facts = json.loads(text)["meta_info"]
        output = tuple((token, logprob) for logprob, token, _ in facts["output_token_logprobs"])
        return pod.Completion(facts["cached_tokens"], output)


def serving(command, socket_path, log, env):
    return pod.serving(command, socket_path, log, env, client=Engine)


@contextlib.contextmanager
def stock(socket_path, log, env, *args):
    port = free_port()
    command = [python(), "-m", "sglang.launch_server", "--model-path", tiny_model()]
    command += ["--host=127.0.0.1", f"--port={port}", f"--served-model-name={NAME}", *ENGINE_ARGS]
    command += ["--tool-call-parser=hermes"]
    env = env | {"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"}
    with running([*command, "--skip-server-warmup", *args], log, env) as process:
        engine = Engine(socket_path, log, process, port)
        eventually(engine.healthy, timeout=600, interval=0.2)
        yield engine


SGLANG = Flavour(
    blocks=BLOCKS,
    env=engine_env,
    inspectable=inspectable,
    first=lambda path, log, env: serving(launcher(path), path, log, env),
    second=lambda path, log, env: serving(
        launcher(path, "--disable-overlap-schedule"), path, log, env
    ),
    stock=stock,
    flush="/flush_cache",
    stop_field="matched_stop",
    trusts_past_saves=True,
)
