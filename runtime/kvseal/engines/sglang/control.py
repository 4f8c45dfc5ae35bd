"""How the API process reaches SGLang's schedulers."""

import secrets
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from sglang.srt.managers.io_struct import GenerateReqInput, SetInternalStateReq

from kvseal.core.pod import Pod
from kvseal.engines.contract import Call, Failed, PolicySnapshot
from kvseal.engines.launch import nodes
from kvseal.engines.launch.keyrings import LeaderKeyrings
from kvseal.engines.launch.self_test import Inconclusive
from kvseal.engines.sglang.patches import API_SERVER

# The first comes from the prompt's own step. The second takes a step of decoding.
ANSWER_TOKENS = 2


class TimedCall(NamedTuple):
    call: Call
    now: float
    slow: list[str]
    """A pipeline's first stage fills it in for the others: see `Ranks.agree`."""


class Control:
    """An `EngineControl`. Calls and the policy travel in a message that every rank is given."""

    def __init__(self, manager: Any, pod: Pod) -> None:
        self._manager, self._pod = manager, pod
        self._sent: PolicySnapshot | None = None
        self._keyrings = LeaderKeyrings(several) if (several := nodes.from_env()) else None
        self._awaited = False
        self._times_awaited = 0
        self._dispatch = API_SERVER.wrap(manager, "_dispatch_to_scheduler", self._after_policy)

    @property
    def longest_prompt(self) -> int:
        return int(self._manager.max_req_input_len - 1)

    async def ask(self, call: Call) -> list[Any]:
        self._send_policy()
        message = SetInternalStateReq(server_args=TimedCall(call, time.monotonic(), []))
        answers = dict(await self._manager.set_internal_state(message))
        return [answers[number] for number in sorted(answers)]

    async def send(self, scheduler: int, tokens: list[int], salt: str) -> int:
        request = GenerateReqInput(
            rid=f"kvseal-self-test-{secrets.token_hex(4)}",
            input_ids=list(tokens),
            cache_salt=salt,
            sampling_params={"max_new_tokens": ANSWER_TOKENS, "temperature": 0, "ignore_eos": True},
            routed_dp_rank=scheduler,
            log_metrics=False,
        )
        before = self._times_awaited
        try:
            (answer,) = [one async for one in self._manager.generate_request(request)]
        except Exception as error:
            if getattr(error, "status_code", None) == 500:
                raise Failed("its own request ended in an error") from None
            if self._times_awaited > before:
                raise Inconclusive("a node does not have the new keyring yet") from None
            raise
        if answer["meta_info"]["completion_tokens"] < ANSWER_TOKENS:
            raise Failed("its own request ended before a step of decoding")
        return int(answer["meta_info"]["cached_tokens"])

    def is_stopping(self, error: Exception) -> bool:
        return bool(self._manager.gracefully_exit)

    def _after_policy(self, dispatch: Callable[[Any], Any], obj: Any) -> Any:
        """Send a new policy first, so that no request is judged by one older than its admission."""
        self._send_policy()
        return dispatch(obj)

    def _send_policy(self) -> None:
        snapshot = PolicySnapshot.read(self._pod, time.time())
        is_sent = self._sent and snapshot.same_as(self._sent)
        if is_sent and not self._awaited:
            return
        named = self._keyrings.name(snapshot) if self._keyrings else None
        self._sent, self._awaited = snapshot, bool(named and named.awaited)
        self._times_awaited += self._awaited
        if not (is_sent and self._awaited):
            self._dispatch(SetInternalStateReq(server_args=named or snapshot))
