"""How the API process reaches vLLM's engine cores, and how a core answers."""

import secrets
from typing import Any

from vllm import PoolingParams, SamplingParams

from kvseal.engines.contract import Call, Failed
from kvseal.engines.launch import fatal

# The second takes a step of decoding, which has kernels and a way through the tables of its own.
ANSWER_TOKENS = 2


def answer(core: Any, call: Call) -> Any:
    """A core's end. vLLM looks a utility call up by its name, and runs it between two steps."""
    supervisor = core.scheduler.supervisor
    if call == "attach":
        with fatal.recording():
            try:
                core.collective_rpc("kvseal_attach", args=(supervisor.acks, supervisor.pools))
            finally:
                supervisor.acks.joined()
    return core.scheduler.answer(call)


class Control:
    """The API process's end: an `EngineControl`."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    @property
    def longest_prompt(self) -> int:
        return int(self._engine.model_config.max_model_len - ANSWER_TOKENS)

    async def ask(self, call: Call) -> list[Any]:
        return list(await self._engine.engine_core.call_utility_all_async("kvseal_call", call))

    async def send(self, scheduler: int, tokens: list[int], salt: str) -> int | None:
        prompt = {"type": "token", "prompt_token_ids": list(tokens), "cache_salt": salt}
        params = await self._params()
        name = f"kvseal-self-test-{secrets.token_hex(4)}"
        answers = await self._engine.add_request(name, prompt, params, data_parallel_rank=scheduler)
        try:
            while not (last := await answers.get()).finished:
                pass
        except BaseException:
            await self._engine.abort(name)
            raise
        if getattr(last, "error", None) or (
            isinstance(params, SamplingParams) and last.outputs[0].finish_reason == "error"
        ):
            raise Failed("its own request ended in an error")
        return None if params.skip_reading_prefix_cache else last.num_cached_tokens or 0

    def is_stopping(self, error: Exception) -> bool:
        return bool(self._engine.errored or "shutting down" in str(error).lower())

    async def _params(self) -> Any:
        model = self._engine.model_config
        if model.runner_type == "generate":
            return SamplingParams(
                max_tokens=ANSWER_TOKENS, ignore_eos=True, temperature=0, detokenize=False
            )
        tasks = await self._engine.get_supported_tasks()
        params = PoolingParams(task=model.get_pooling_task(tasks))
        params.verify(model)
        return params
