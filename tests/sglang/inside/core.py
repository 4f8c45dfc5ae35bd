"""SGLang's real scheduler and event loops, a step at a time, round a stand-in for a model.

A process can hold only one.
"""

import array
import contextlib
import dataclasses
import itertools
import json
import os
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import zmq
from sglang.srt import server_args
from sglang.srt.managers import io_struct as messages
from sglang.srt.managers import scheduler as stock
from sglang.srt.managers.scheduler_components.output_sender import SenderWrapper
from sglang.srt.plugins import load_plugins
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import PortArgs, prepare_server_args

from kvseal.core.pod import Pod
from kvseal.engines.sglang import process
from kvseal.engines.sglang.control import TimedCall
from kvseal.engines.sglang.environment import RENDEZVOUS
from kvseal.state.snapshot import PolicySnapshot
from tests.sglang.inside.stand_in import RIGHT, Draft, Hybrid, Model, values_in
from tests.vllm import mounts

ENV = os.environ
VOCABULARY = 1 << 16
MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    **{"num_hidden_layers": 2, "num_attention_heads": 1, "hidden_size": 2, "intermediate_size": 2},
    **{"vocab_size": VOCABULARY, "max_position_embeddings": 1 << 14},
}
_start_loop = stock.Scheduler.run_event_loop
_unused = itertools.cycle(range(100, VOCABULARY))


def tokens(count):
    """They are in no other prompt."""
    return list(itertools.islice(_unused, count))


class _Pause(BaseException):
    """Both loops keep their state on the scheduler, so they can be left and entered again."""


def saved(config):
    folder = Path(tempfile.mkdtemp())
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def settings(*args, model=MODEL):
    usual = [*json.loads(ENV["DEVICE_ARGS"]), f"--model-path={saved(model)}", "--load-format=dummy"]
    load_plugins()
    made = prepare_server_args([*usual, "--skip-tokenizer-init", "--log-level=warning", *args])
    made.resolve_once()
    return made


def _ports(chosen):
    """Unix sockets alone, as kvseal's server has it."""
    with mock.patch.object(server_args, "attn_dp_enabled_of", return_value=False):
        return PortArgs.init_new(chosen)


def _scheduler(args, sealed, model):
    """With two data-parallel groups it forks, and returns in the process of each."""
    chosen = settings(*args, *["--radix-cache-backend=kvseal"] * sealed, model=model)
    made, ports, rank = [], _ports(chosen), 0
    if "--attn-dp-size=2" in args:
        ENV[RENDEZVOUS] = f"file://{tempfile.mkdtemp()}/group"
        ENV["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(
            [",".join(map(str, os.sched_getaffinity(0)))] * 2
        )
        if rank := int(os.fork() == 0):
            ports = dataclasses.replace(_ports(chosen), nccl_port=ports.nccl_port)
    # If the start fails, the half-made scheduler's sockets would wait for their peers for ever.
    zmq.Context.term = lambda _: None

    def stop_once_made(scheduler):
        made.append(scheduler)
        raise _Pause

    run = process.run if sealed else stock.run_scheduler_process
    with (
        mock.patch.object(stock.Scheduler, "get_init_info", stop_once_made),
        # If it fails, it sends its parent SIGQUIT.
        mock.patch.object(stock.psutil.Process, "send_signal"),
        contextlib.suppress(_Pause),
    ):
        group = rank if RENDEZVOUS in ENV else None
        run(chosen, ports, rank, rank, 0, group, SimpleNamespace(send=None))
    return made[0]


class Core:
    def __init__(self, *args, sealed=True, model=MODEL):
        self.scheduler = scheduler = _scheduler(args, sealed, model)
        self.sealed, self.page, self.now = sealed, scheduler.page_size, 0.0
        model = Hybrid if scheduler.req_to_token_pool.mamba_pool else Model
        self.models = [model(self, scheduler.tp_worker.model_runner)]
        if speculator := scheduler.draft_worker:
            self.models.append(Draft(self, speculator.draft_worker.draft_runner, "draft "))
        self.tensors = {name: its for one in self.models for name, its in one.buffers.items()}
        self.tensors |= self.models[0].states
        self.kv = [layer.flatten(0, 1) for layer in self.models[0].layers[:1]]
        self.table = scheduler.req_to_token_pool.req_to_token
        self._inbox, self._turns = [], 0
        self.forget()
        # On a busy machine, one pass of the garbage collector outlasts the usual second.
        scheduler.tree_cache.prefetch_timeout_base = 60
        receiver = type(scheduler.request_receiver)
        receiver.recv_requests = lambda *_, **__: self._receive()
        scheduler.maybe_sleep_on_idle = receiver.wait_for_progress = lambda *_: None
        SenderWrapper.send_output = lambda _, *args: self._take(args[0])
        with contextlib.suppress(_Pause):
            _start_loop(scheduler)
        self.is_first = scheduler.world_group.rank_in_group == 0
        if sealed and self.is_first:
            self.follow()

    def forget(self):
        self.prompts, self.requests, self.endings = {}, {}, {}
        self.sent, self.read, self.steps = defaultdict(list), defaultdict(set), []
        self.found, self.misled = {}, set()

    # The API process's part

    def add(self, name, prompt, tenant="acme", max_tokens=1, salt=..., priority=0, **sampling):
        media = sampling.pop("media", None)
        params = SamplingParams(
            max_new_tokens=max_tokens, temperature=0, ignore_eos=True, **sampling
        )
        params.normalize(None)
        unused = "input_text input_embeds token_type_ids token_ids_logprob"
        self.prompts[name] = list(prompt)
        self._inbox.append(
            messages.TokenizedGenerateReqInput(
                rid=name,
                input_ids=array.array("q", prompt),
                cache_salt=mounts.signed(ENV, tenant) if salt is ... else salt,
                sampling_params=params,
                **{"return_logprob": False, "logprob_start_len": -1, "top_logprobs_num": 0},
                **dict.fromkeys(unused.split()),
                mm_inputs=media,
                stream=True,
                priority=priority if self.scheduler.enable_priority_scheduling else None,
            )
        )

    def abort(self, name):
        self._inbox.append(messages.AbortReq(rid=name))

    def follow(self, **changes):
        mounts.set_policy(ENV, **changes)
        self.read_policy()

    def read_policy(self):
        snapshot = PolicySnapshot.read(Pod.from_env(), time.time())
        self._inbox.append(messages.SetInternalStateReq(server_args=snapshot))

    def tick(self, seconds=0):
        """One turn of the loop, which begins with the heartbeat."""
        self.now += seconds
        return self.ask("tick")

    def ask(self, call):
        self._inbox.append(messages.SetInternalStateReq(server_args=TimedCall(call, self.now, [])))
        self.step()
        return self._status

    def _receive(self):
        if (turns := self._turns) == 0:
            raise _Pause
        inbox, self._inbox, self._turns = self._inbox, [], turns - 1
        return inbox

    def _take(self, message):
        match message:
            case messages.SetInternalStateReqOutput(updated=(_, status)):
                self._status = status
            case messages.AbortReq(rid=name):
                self.endings[name] = (message.finished_reason or {}).get("message", "abort")
            case messages.BatchTokenIDOutput():
                for at, name in enumerate(message.rids):
                    self.sent[name] += messages.row_output_ids(message, at)
                    if reason := message.finished_reasons[at]:
                        self.endings[name] = reason.get("message", reason["type"])

    # For the tests

    def step(self, count=1):
        self._turns = count
        with contextlib.suppress(_Pause):
            stock.dispatch_event_loop(self.scheduler)

    def drain(self):
        self.step()
        self.step_until(self.scheduler.is_fully_idle)
        self.step(2)

    def step_until(self, done):
        deadline = time.monotonic() + 60
        while not done():
            assert time.monotonic() < deadline, "it never came to that"
            self.step()

    def run(self, name, *args, **kwargs):
        """Returns how many of its tokens were a hit."""
        self.add(name, *args, **kwargs)
        self.drain()
        assert self.is_sound(name)
        return self.requests[name].cached_tokens

    def is_sound(self, name):
        return self.endings[name] == "length" and set(self.sent[name]) == {RIGHT}

    def slots(self, name):
        return self.table[self.requests[name].kv.req_pool_idx]

    def slot_of(self, token):
        return int((self.kv[0][:, 0] == token).nonzero()[0])

    def held(self):
        """Every value in the pool but zero."""
        return values_in(itertools.chain(*self.tensors.values(), self.models[0].scratch))
