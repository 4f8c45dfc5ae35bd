"""How the watch, in the API process, reaches SGLang's schedulers."""

import secrets
import time
from typing import Any, NamedTuple

from sglang.srt.managers.io_struct import GenerateReqInput, SetInternalStateReq

from kvseal.core.pod import Pod
from kvseal.engines.launch.self_test import Core, Failed
from kvseal.state.snapshot import PolicySnapshot


class Call(NamedTuple):
    name: str
    now: float


class Link:
    """Calls and terms travel as the value of a message that SGLang gives to every rank."""

    def __init__(self, manager: Any, pod: Pod) -> None:
        self._manager = manager
        self._pod = pod
        self._sent: PolicySnapshot | None = None
        self._dispatch = manager._dispatch_to_scheduler
        manager._dispatch_to_scheduler = self._dispatch_after_terms

    async def attach(self) -> list[Core]:
        return [self._core(number, **pool) for number, pool in enumerate(await self.ask("attach"))]

    async def ask(self, call: str) -> list[Any]:
        self._send_snapshot()
        message = SetInternalStateReq(server_args=Call(call, time.monotonic()))
        by_core = dict(await self._manager.set_internal_state(message))
        return [by_core[number] for number in sorted(by_core)]

    async def send(self, core: Core, tokens: list[int], salt: str) -> int:
        request = GenerateReqInput(
            rid=f"kvseal-self-test-{secrets.token_hex(4)}",
            input_ids=list(tokens),
            cache_salt=salt,
            sampling_params={"max_new_tokens": 1, "temperature": 0},
            routed_dp_rank=core.number,
            log_metrics=False,
        )
        try:
            (answer,) = [one async for one in self._manager.generate_request(request)]
        except Exception as error:
            if getattr(error, "status_code", None) == 500:
                raise Failed("its own request ended in an error") from None
            raise
        return int(answer["meta_info"]["cached_tokens"])

    def is_stopping(self, error: Exception) -> bool:
        return bool(self._manager.gracefully_exit)

    def _core(self, number: int, page: int, caching: bool) -> Core:
        room = self._manager.max_req_input_len - 1
        caches = caching and page < room
        return Core(number, page + 1 if caches else min(8, room), True, caches)

    def _dispatch_after_terms(self, message: Any) -> Any:
        """So no request is judged by older terms than those under which it was let in."""
        self._send_snapshot()
        return self._dispatch(message)

    def _send_snapshot(self) -> None:
        snapshot = PolicySnapshot.read(self._pod, time.time())
        if not (self._sent and snapshot.same_as(self._sent)):
            self._sent = snapshot
            self._dispatch(SetInternalStateReq(server_args=snapshot))
