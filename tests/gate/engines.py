"""A real engine under `kvseal serve`, with the tiny model, and the official clients for it."""

import contextlib
import random
import sys
from pathlib import Path

import httpx2
import openai

from devcluster.setup.engine import engine_prefix
from devcluster.setup.models import tiny_model
from devcluster.setup.tiny import WORDS
from kvseal.core.policy import Policy
from tests.conformance.flavour import FORKING
from tests.gate.rig import ONE_BUCKET, Client
from tests.support.processes import eventually, running
from tests.vllm import pod

MODEL = pod.NAME
BLOCK = 32
# Few CPUs compute in bfloat16, and the rest are several times faster in float32.
ENGINE_ARGS = [
    *("--enforce-eager", "--dtype=float32", f"--block-size={BLOCK}", "--max-model-len=1024"),
    *("--num-gpu-blocks-override=64", "--enable-auto-tool-choice", "--tool-call-parser=hermes"),
]

_chance = random.Random(0)


def secret():
    """A little over a block of text that no test has sent before."""
    return " ".join(_chance.choices(WORDS, k=BLOCK + 2))


class Clients:
    def __init__(self, url, key, socket=None):
        import anthropic  # slow, so only the worker that needs it pays

        def options():
            http = httpx2.Client(transport=httpx2.HTTPTransport(uds=socket))
            return {"api_key": key, "max_retries": 0, "timeout": 300, "http_client": http}

        self.openai = openai.OpenAI(base_url=f"{url}/v1", **options())
        self.anthropic = anthropic.Anthropic(base_url=url, **options())


class Served(Client, pod.Inspected):
    def __init__(self, home):
        super().__init__(home / "serve.log")
        self.state, self.temporary = home / ".local" / "state" / "kvseal", home / "tmp"
        self.temporary.mkdir()
        self.socket_path = home / "inspector"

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
        def settled():
            return self.process.poll() is not None or f"kvseal: serving {MODEL}" in self.log_text()

        eventually(settled, timeout=800, interval=0.2)
        assert self.process.poll() is None, self.log_text()[-8000:]
        self.stop_epochs()
        return self


@contextlib.contextmanager
def serving(home):
    env = pod.engine_env(home) | pod.inspectable(home / "plugins", home / "inspector")
    env["PATH"] = f"{engine_prefix() / 'bin'}:/usr/bin:/bin"
    # Keeping the engine on loopback is for the launcher to do.
    del env["VLLM_HOST_IP"], env["GLOO_SOCKET_IFNAME"]
    with serving_with(home, env, "--", *ENGINE_ARGS) as served:
        yield served


@contextlib.contextmanager
def serving_with(home, env, *arguments):
    served = Served(home)
    command = [Path(sys.executable).with_name("kvseal"), "serve", tiny_model(), "--name", MODEL]
    command += ["--port", served.port, "--admin-port", served.admin_port, *arguments]
    env = env | FORKING | {"TMPDIR": str(served.temporary)}
    with running(command, served.log, env) as served.process:
        try:
            yield served.wait()
        finally:
            served.process.terminate()
            served.process.wait(120)
