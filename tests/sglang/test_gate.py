"""Clients, through `kvseal serve --engine sglang`, against SGLang.

test_stock.py has the control: the hit that a stock SGLang gives one tenant from another's prompt.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from devcluster.setup.sglang import CPU_ARGS, chosen_sglang
from devcluster.setup.tiny import LAYERS, VOCABULARY, WIDTH
from kvseal import Keyring
from kvseal.core.binder import Binder
from kvseal.provenance.fingerprint import fingerprint
from tests.conformance.flavour import declare_plugin
from tests.gate import engines
from tests.gate.clients import (
    OfficialClients,
    engine_client,
    said,
    sigterm_lets_a_stream_finish_and_leaves_nothing_behind,
)
from tests.gate.counting import CountedTokens
from tests.gate.engines import BLOCK, MODEL, secret
from tests.gate.rig import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Client
from tests.gate.streaming import RESUMABLE, after, read_events
from tests.sglang import pod
from tests.support.processes import eventually, free_port, running

pytestmark = [
    pytest.mark.engine,
    pytest.mark.xdist_group("sglang-gate"),
    # OpenAI's client says so of /v1/completions.
    pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning"),
    # And this of a list that SGLang puts in a reply's metadata.
    pytest.mark.filterwarnings("ignore:Pydantic serializer warnings"),
]

GENERATE, ADAPTER = "/generate", "legal"
ENGINE_ARGS = [*([] if chosen_sglang() else [*CPU_ARGS, "--lora-backend=torch_native"])]
ENGINE_ARGS += [f"--page-size={BLOCK}", "--context-length=1024", "--tool-call-parser=hermes"]
ONE_TOKEN = {"max_new_tokens": 1}
# `kvseal serve` has no flag for an adapter, so this Python gives the launcher one, as a pod does.
PYTHON = """#!/bin/sh
env > {home}/env
[ "$1" = -P ] && shift 3 && set -- -P -m kvseal.engines.sglang --adapter={adapter} "$@"
exec {python} "$@"
"""


def write_adapter(folder):
    folder.mkdir()
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    random = torch.Generator().manual_seed(0)
    name = "base_model.model.model.layers.{}.self_attn.o_proj.lora_{}.weight"
    weights = {
        name.format(layer, side): torch.randn(shape, generator=random)
        for layer in range(LAYERS)
        for side, shape in {"A": (8, WIDTH), "B": (WIDTH, 8)}.items()
    }
    save_file(weights, folder / "adapter_model.safetensors")
    return json.dumps({ADAPTER: fingerprint(folder).weights})


def install_unpinned(folder):
    declare_plugin(folder, "sglang.srt.plugins", "unpinned")
    shutil.copy(Path(__file__).with_name("unpinned.py"), folder)


@pytest.fixture(scope="module")
def served():
    """Not in tmp_path: a socket's path must be short."""
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        env = pod.engine_env(home, KVSEAL_ADAPTERS=write_adapter(home / ADAPTER))
        env |= pod.inspectable(home / "plugins", home / "inspector")
        install_unpinned(home / "plugins")
        python = home / "python"
        adapter = f"{ADAPTER}={home / ADAPTER}"
        python.write_text(PYTHON.format(python=pod.python(), adapter=adapter, home=home))
        python.chmod(0o700)
        flags = ["--engine=sglang", f"--engine-python={python}", "--", *ENGINE_ARGS]
        with engines.serving_with(home, env, *flags) as served:
            yield served


@pytest.fixture(scope="module")
def adapted(served):
    """A pod's gate, in front of the same engine. It lets tenant-b use the adapter."""
    home, gate = served.log.parent, Client(served.log.with_name("gate.log"))
    (home / "adapters.json").write_text(json.dumps({ADAPTER: ["tenant-b"]}))
    command = [Path(sys.executable).with_name("kvseal"), "gate", "--engine=sglang"]
    command += [f"--engine-socket={served.engine_socket()}", f"--api-keys={served.state}/api-keys"]
    command += [f"--port={gate.port}", f"--admin-port={gate.admin_port}"]
    command += [f"--replica-port={free_port()}", f"--adapter-tenants={home}/adapters.json"]
    stamps = dict(re.findall(r"(?m)^(KVSEAL_\w+)=(.*)$", (home / "env").read_text()))
    with running(command, gate.log, stamps):
        eventually(lambda: gate.admin("/readyz").status == 200, timeout=120)
        yield gate


class TestOfficialClients(OfficialClients):
    pass


class TestCountedTokens(CountedTokens):
    pass


def ask(served, path, body, tenant="tenant-a"):
    reply = served.ask(body, path=path, key=served.key(tenant))
    assert reply.status == 200, reply.body
    return json.loads(reply.body)


def generation(path, prompt, tokens, model=MODEL):
    """The same request, on each route that runs the model."""
    if path == GENERATE:
        sampling = {"max_new_tokens": tokens, "temperature": 0}
        adapter = None if model == MODEL else model
        return {"text": prompt, "sampling_params": sampling, "lora_path": adapter}
    return {"model": model, "temperature": 0} | {
        COMPLETIONS: {"prompt": prompt, "max_tokens": tokens},
        CHAT: {"messages": said(prompt), "max_tokens": tokens},
        MESSAGES: {"messages": said(prompt), "max_tokens": tokens},
        RESPONSES: {"input": prompt, "max_output_tokens": tokens},
    }[path]


EACH_ROUTE = pytest.mark.parametrize("path", [GENERATE, COMPLETIONS, CHAT, MESSAGES, RESPONSES])


@pytest.mark.parametrize("field", ["text", "input_ids"])
def test_generate_gives_each_prompt_of_a_batch_its_tenants_hit_and_never_anothers(served, field):
    prompts = [secret(), secret()]
    if field == "input_ids":
        prompts = ask(served, "/v1/tokenize", {"prompt": prompts})["tokens"]

    def cached(tenant, prompt):
        answers = ask(served, GENERATE, {field: prompt, "sampling_params": ONE_TOKEN}, tenant)
        answers = answers if isinstance(answers, list) else [answers]
        return [answer["meta_info"]["cached_tokens"] for answer in answers]

    assert cached("tenant-a", prompts) == [0, 0]
    assert cached("tenant-b", prompts[1]) == [0]
    assert cached("tenant-a", prompts[1]) == [BLOCK]
    assert cached("tenant-b", prompts) == [0, BLOCK]


def test_generate_takes_a_grammar_samples_and_logprobs(served):
    sampling = {"regex": "red|blue", "n": 2}
    body = {"text": "Pick:", "sampling_params": sampling, "return_logprob": True}
    first, second = ask(served, GENERATE, body | {"top_logprobs_num": 2})
    assert {first["text"], second["text"]} <= {"red", "blue"}
    assert len(first["meta_info"]["output_top_logprobs"][0]) == 2


def test_a_stream_from_generate_is_resumed_with_no_event_lost_or_repeated(served):
    body = generation(GENERATE, "Once upon a time", 8)

    def send(headers):
        streamed = body | {"stream": True}
        return served.send(streamed, path=GENERATE, key=served.key("tenant-a"), headers=headers)

    with served.slowly():
        seen = read_events(send(RESUMABLE), 1)
    *events, done = seen + read_events(send(after(seen[-1])))
    ring = Keyring.load(served.state / "keyring.json")
    steps = [Binder.verify(event.id, ring, time.time()).step for event in events]
    assert steps == [*range(1, len(events) + 1)]
    # Not one event a token: each has the whole answer so far, and a busy SGLang sends the newest.
    answers = [json.loads(event.data) for event in events]
    tokens = [answer["meta_info"]["completion_tokens"] for answer in answers]
    assert (tokens, tokens[-1]) == (sorted(set(tokens)), 8)
    assert (answers[-1]["text"], done.data) == (ask(served, GENERATE, body)["text"], "[DONE]")


@EACH_ROUTE
def test_an_adapter_answers_by_its_name_and_has_a_cache_of_its_own(served, adapted, path):
    text = secret()

    def cached(model):
        body = generation(path, text, 1, model)
        reply = adapted.ask(body, path=path, key=served.key("tenant-b"))
        assert reply.status == 200, reply.body
        [line] = eventually(lambda: adapted.access_lines(reply.headers["X-Request-Id"]))
        return bool(line["cachedTokens"])

    assert [cached(model) for model in (MODEL, ADAPTER, ADAPTER)] == [False, False, True]
    body = generation(path, text, 1, f"{MODEL}:{ADAPTER}")
    assert adapted.ask(body, path=path, key=served.key("tenant-b")).status == 404


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (GENERATE, {"input_ids": [-1]}),
        (GENERATE, {"input_ids": [[1], [VOCABULARY]], "sampling_params": ONE_TOKEN}),
        (GENERATE, {"text": "a", "sampling_params": {"stop_token_ids": [VOCABULARY]}}),
        (COMPLETIONS, {"prompt": [1, VOCABULARY]}),
        (CHAT, {"messages": said("hi"), "input_ids": [-1]}),
    ],
)
def test_a_token_that_the_model_lacks_is_refused_and_the_engine_lives_on(served, path, body):
    reply = served.ask(body, path=path, key=served.key("tenant-a"))
    assert (reply.status, b"not in the vocabulary" in reply.body) == (400, True)
    assert ask(served, GENERATE, {"input_ids": [0, VOCABULARY - 1], "sampling_params": ONE_TOKEN})


def test_an_empty_prompt_is_refused(served):
    reply = served.ask({"text": ""}, path=GENERATE, key=served.key("tenant-a"))
    assert reply.error["message"] == "the prompt is empty"


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "thinking", "text": "Zq"}]}]}),
        (GENERATE, {"text": "a", "sampling_params": {"logit_bias": {"Zq": 1}}}),
        (GENERATE, {"text": "a", "sampling_params": {"logit_bias": {"Zq": 1}}, "stream": True}),
    ],
)
def test_an_error_that_quotes_a_request_reaches_its_client_and_not_the_log(served, path, body):
    before = len(served.log_text())
    assert b"Zq" in served.ask(body, path=path, key=served.key("tenant-a")).body
    assert "could quote a request" in served.log_text()[before:]
    assert "Zq" not in served.log_text()[before:]


def test_the_tokenizer_answers_under_v1_too(served):
    tokens = ask(served, "/v1/tokenize", {"messages": said("Hello")})["tokens"]
    assert "Hello" in ask(served, "/v1/detokenize", {"tokens": tokens})["text"]


def test_the_engine_closes_its_other_routes_even_to_the_gate(served):
    with engine_client(served) as engine:
        assert engine.get("/flush_cache").status_code == 404


@pytest.mark.parametrize(("path", "stream"), [(GENERATE, True), (CHAT, True), (CHAT, False)])
def test_a_disconnect_aborts_the_request_in_the_engine(served, path, stream):
    def total(name):
        text = served.admin("/metrics").body.decode()
        return sum(map(float, re.findall(rf"(?m)^sglang:{name}\{{.*\}} (\S+)$", text)))

    before, body = total("num_aborted_requests_total"), generation(path, "Once", 900)
    body.get("sampling_params", body)["ignore_eos"] = True
    started = served.log_text().count("Prefill batch")
    with served.slowly():
        connection = served.send(body | {"stream": stream}, path=path, key=served.key("tenant-a"))
        eventually(lambda: served.log_text().count("Prefill batch") > started)
        connection.close()
        eventually(lambda: total("num_aborted_requests_total") > before, timeout=120)


def test_the_probe_counts_a_tenants_own_hits_and_none_from_another(served):
    """Too few rounds for a verdict, which goes by time too."""
    url = f"http://127.0.0.1:{served.port}/v1"
    command = [Path(sys.executable).with_name("kvseal"), "probe", url, "--json", f"--model={MODEL}"]
    # A hit leaves up to 31 tokens of a page and 36 of the ending, which is spelt letter by letter.
    # The probe counts it if that is at least 16 fewer than the words.
    command += ["--api=completions", "--words=90", "--rounds=5", "--alpha=0.05"]
    keys = {f"KVSEAL_PROBE_KEY_{one.upper()}": served.key(f"tenant-{one}") for one in "ab"}
    findings = json.loads(subprocess.run(command, env=keys, stdout=subprocess.PIPE).stdout)[
        "findings"
    ]
    assert (findings["own"]["hits"], findings["cross"]["hits"]) == (5, 0)


def test_sigterm_lets_a_stream_finish_and_then_leaves_nothing_behind(served):
    sigterm_lets_a_stream_finish_and_leaves_nothing_behind(served)
