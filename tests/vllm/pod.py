"""The engine's side of a pod, without Kubernetes, and a client for its socket."""

import contextlib
import errno
import http.client
import json
import os
import random
import shutil
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from devcluster.images import MODEL_INFOS
from devcluster.setup.engine import ENGINE_ENV, engine_prefix
from devcluster.setup.models import tiny_model
from devcluster.setup.tiny import VOCABULARY
from tests.conformance.flavour import Flavour, install_plugins
from tests.support.processes import eventually, running
from tests.vllm.mounts import NAME, mount, salt_of, set_policy, signed

__all__ = ["NAME", "mount", "salt_of", "set_policy", "signed"]

BLOCK = 32
# Eight blocks and the null one: a prompt of the full length pushes all else out of the pool.
# Few CPUs compute in bfloat16, and the rest are several times faster in float32.
ENGINE_ARGS = f"--enforce-eager --dtype float32 --block-size {BLOCK} --max-model-len {8 * BLOCK}"
ENGINE_ARGS += " --num-gpu-blocks-override 9"
# A stock engine takes any of these keys. A sealed one leaves keys to the gate.
KEYS = ("tenant-a", "tenant-b")

_chance = random.Random(0)


def python():
    return engine_prefix() / "bin" / "python3"


def bare_env(home):
    inherited = {"PATH", "CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH"} & os.environ.keys()
    return {name: os.environ[name] for name in inherited} | {"HOME": str(home)}


def engine_env(home, model_infos=MODEL_INFOS, **more):
    notes = Path(home, ".cache", "vllm", "modelinfos")
    shutil.copytree(model_infos.ensure() / notes.name, notes, dirs_exist_ok=True)
    # Or the first request for log probabilities waits half a minute for a compiler.
    return bare_env(home) | ENGINE_ENV | {"TORCHDYNAMO_DISABLE": "1"} | more


def inspectable(folder, socket_path, runtime=None):
    return install_plugins(
        Path(__file__).parent, "vllm.general_plugins", folder, socket_path, runtime
    )


def tokens(count):
    """A prompt that no test has sent before."""
    return _chance.choices(range(2, VOCABULARY), k=count)


def launcher(socket_path, *args, model=None, adapters=(), draft=None):
    own = ["--model-dir", model or tiny_model(), "--socket", socket_path]
    own += [f"--adapter={adapter}" for adapter in adapters]
    own += [f"--draft={draft}"] if draft else []
    return [python(), "-m", "kvseal.engines.vllm", *own, "--", *ENGINE_ARGS.split(), *args]


def stock(socket_path, *args, model=None):
    command = [python(), "-m", "vllm.entrypoints.cli.main", "serve", model or tiny_model()]
    command += ["--uds", socket_path, "--served-model-name", NAME, "--enable-prompt-tokens-details"]
    return [*command, "--api-key", *KEYS, *ENGINE_ARGS.split(), *args]


@dataclass(frozen=True)
class Completion:
    cached: int
    output: tuple  # each token with its log probability, which shows far more than the text


class Inspected:
    """An engine with the plugin `inspector`, whose sockets' names begin with `socket_path`."""

    def inspect(self, *call, rank=0):
        """Call a method of the inspector in one of the workers."""
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(120)
            connection.connect(f"{self.socket_path}.{rank}")
            connection.sendall(json.dumps(call).encode() + b"\n")
            return json.loads(connection.makefile().read())

    @contextlib.contextmanager
    def slowly(self):
        """Meanwhile it makes four tokens a second, so a request for 100 stays in flight."""
        self.inspect("slow_down")
        try:
            yield
        finally:
            self.inspect("speed_up")


@dataclass(frozen=True)
class Engine(Inspected):
    socket_path: Path
    log: Path
    process: subprocess.Popen

    def connect(self):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(120)
            connection.connect(str(self.socket_path))
            return connection.dup()

    @contextlib.contextmanager
    def response(self, path, body=None, name=None):
        """To leave early is to hang up. `name` becomes part of the request's id."""
        with contextlib.closing(http.client.HTTPConnection("engine")) as connection:
            connection.sock = self.connect()
            if body is None:
                connection.request("GET", path)
            else:
                data = body if isinstance(body, bytes) else json.dumps({"model": NAME, **body})
                headers = {"Content-Type": "application/json", "Authorization": f"Bearer {KEYS[0]}"}
                connection.request(
                    "POST", path, data, headers | ({"X-Request-Id": name} if name else {})
                )
            with connection.getresponse() as response:
                yield response

    def request(self, path, body=None, name=None):
        with self.response(path, body, name) as response:
            return response.status, response.read().decode()

    def status(self):
        return json.loads(self.request("/kvseal/status")[1])

    def metric(self, name, **labels):
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.request("/metrics")[1])
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def pool(self, rank=0):
        """The blocks that are not all zero, each with a hash of its content."""
        return {int(block): seen for block, seen in self.inspect("pool", rank=rank).items()}

    def complete(self, prompt, salt, max_tokens=4, name=None, **more):
        body = {"prompt": prompt, "cache_salt": salt, "max_tokens": max_tokens, **more}
        greedy = {"temperature": 0, "logprobs": 0, "ignore_eos": True}
        status, text = self.request(
            "/v1/completions", {**body, **greedy, "return_tokens_as_token_ids": True}, name
        )
        assert status == 200, text
        answer = json.loads(text)
        logprobs = answer["choices"][0]["logprobs"]
        ids = [int(token.removeprefix("token_id:")) for token in logprobs["tokens"]]
        return Completion(
            answer["usage"]["prompt_tokens_details"]["cached_tokens"],
            tuple(zip(ids, logprobs["token_logprobs"], strict=True)),
        )

    @contextlib.contextmanager
    def generating(self, prompt, salt, max_tokens):
        """A stream that has begun. To leave is to hang up."""
        body = {"prompt": prompt, "cache_salt": salt, "max_tokens": max_tokens, "stream": True}
        with self.response("/v1/completions", body | {"ignore_eos": True}) as response:
            assert response.readline().startswith(b"data:")
            yield response

    def healthy(self):
        if self.process.poll() is not None:
            raise RuntimeError(f"the engine has stopped:\n{self.log.read_text()[-8000:]}")
        return self.request("/health")[0] == 200


def _is_listening(socket_path):
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(str(socket_path)) not in (errno.ENOENT, errno.ECONNREFUSED)


@contextlib.contextmanager
def serving(command, socket_path, log, env, client=Engine):
    # The forked processes of the last engine here hold its socket until they too have died.
    eventually(lambda: not _is_listening(socket_path), timeout=120)
    with running(command, log, env) as process:
        engine = client(socket_path, log, process)
        eventually(engine.healthy, timeout=600, interval=0.2)
        yield engine


# Its worker is then not a process apart, as on a single GPU.
ONE_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
STOCK_ROUTES = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ENABLE_RESPONSES_API_STORE": "1"}
TOOL_PARSER = ("--enable-auto-tool-choice", "--tool-call-parser=hermes")
VLLM = Flavour(
    blocks=8,
    env=engine_env,
    inspectable=inspectable,
    first=lambda path, log, env: serving(launcher(path), path, log, env),
    second=lambda path, log, env: serving(
        launcher(path, "--enable-prompt-embeds"), path, log, env | ONE_PROCESS
    ),
    stock=lambda path, log, env: serving(
        stock(path, *TOOL_PARSER), path, log, env | ONE_PROCESS | STOCK_ROUTES
    ),
    flush="/reset_prefix_cache",
    stop_field="stop_reason",
)
