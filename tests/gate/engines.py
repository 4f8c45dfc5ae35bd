"""A real vLLM under `kvseal serve`, and a stock one beside it as the control."""

import contextlib
import random
import sys
from pathlib import Path

import anthropic
import httpx2
import openai

from devcluster.images import MODEL_INFOS
from devcluster.setup.engine import ENGINE_ENV, engine_prefix
from devcluster.setup.models import model_folder
from devcluster.setup.tiny import WORDS
from kvseal.core.policy import Policy
from tests.gate.rig import ONE_BUCKET, Client
from tests.support.processes import eventually, running

MODEL = "smol"
BLOCK = 32
# Few CPUs compute in bfloat16, and the rest are several times faster in float32.
ENGINE_ARGS = [
    *("--enforce-eager", "--dtype=float32", f"--block-size={BLOCK}", "--max-model-len=1024"),
    *("--num-gpu-blocks-override=64", "--enable-auto-tool-choice", "--tool-call-parser=hermes"),
]


def secret():
    """A little over a block of text that no test has sent before."""
    return " ".join(random.choices(WORDS, k=BLOCK + 2))


def _env(home):
    path = f"{engine_prefix() / 'bin'}:/usr/bin:/bin"
    # Threads that spin while they wait make an engine crawl when the cores are shared.
    calm = {"OMP_WAIT_POLICY": "PASSIVE", "TORCHDYNAMO_DISABLE": "1"}
    warm = {"VLLM_CACHE_ROOT": str(MODEL_INFOS.ensure())}
    return {"PATH": path, "HOME": str(home), **ENGINE_ENV, **calm, **warm}


class Clients:
    def __init__(self, url, key, socket=None):
        def options():
            http = httpx2.Client(transport=httpx2.HTTPTransport(uds=socket))
            return {"api_key": key, "max_retries": 0, "timeout": 300, "http_client": http}

        self.openai = openai.OpenAI(base_url=f"{url}/v1", **options())
        self.anthropic = anthropic.Anthropic(base_url=url, **options())


class Served(Client):
    def __init__(self, home):
        super().__init__(home / "serve.log")
        self.state, self.temporary = home / ".local" / "state" / "kvseal", home / "tmp"
        self.temporary.mkdir()

    def key(self, tenant):
        return (self.state / "api-keys" / tenant).read_text().strip()

    def clients(self, tenant):
        return Clients(f"http://127.0.0.1:{self.port}", self.key(tenant))

    def stop_epochs(self):
        """A half-written policy would make the engine unhealthy."""
        (draft := self.state / "policy.draft").write_bytes(Policy(epoch=ONE_BUCKET).dumps())
        draft.replace(self.state / "policy.json")

    def engine_socket(self):
        [path] = self.temporary.glob("kvseal-*/engine.sock")
        return path

    def wait(self):
        _wait(lambda: f"kvseal: serving {MODEL}" in self.log_text(), self.process, self.log)
        return self


@contextlib.contextmanager
def serving(home):
    env = _env(home)
    # Keeping the engine on loopback is for the launcher to do.
    del env["VLLM_HOST_IP"], env["GLOO_SOCKET_IFNAME"]
    with serving_with(home, env, "--", *ENGINE_ARGS) as served:
        yield served


@contextlib.contextmanager
def serving_with(home, env, *arguments):
    served = Served(home)
    command = [Path(sys.executable).with_name("kvseal"), "serve", model_folder(), "--name", MODEL]
    command += ["--port", served.port, "--admin-port", served.admin_port, *arguments]
    with running(command, served.log, env | {"TMPDIR": str(served.temporary)}) as served.process:
        try:
            yield served
        finally:
            served.process.terminate()
            served.process.wait(120)


@contextlib.contextmanager
def stock(home):
    """Gives a function that waits for it, and returns clients."""
    socket, log = str(home / "stock.sock"), home / "stock.log"
    command = [engine_prefix() / "bin" / "vllm", "serve", model_folder(), *ENGINE_ARGS]
    command += ["--uds", socket, "--served-model-name", MODEL, "--enable-prompt-tokens-details"]
    command += ["--api-key", "tenant-a", "tenant-b"]
    env = _env(home) | {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}

    def clients(tenant):
        made = Clients("http://engine", tenant, socket)
        # The stock engine looks for a key only where OpenAI's client puts it.
        bearer = {"Authorization": f"Bearer {tenant}"}
        made.anthropic = made.anthropic.with_options(default_headers=bearer)
        _wait(lambda: "Application startup complete" in log.read_text(), process, log)
        return made

    with running(command, log, env) as process:
        yield clients


def _wait(ready, process, log):
    eventually(lambda: process.poll() is not None or ready(), timeout=800, interval=0.5)
    assert process.poll() is None, log.read_text()[-8000:]
